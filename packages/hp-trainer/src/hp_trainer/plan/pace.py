"""A step's traffic and its rough time, by arithmetic."""

from dataclasses import dataclass
from typing import NamedTuple

from hp_mesh import Layout
from hp_models import ModelWithLoss
from hp_parallel import ParallelConfig
from hp_trainer.memory.estimate import Footprint
from hp_trainer.plan.machines import NODE, Machines

_SHARE_OF_PEAK = 0.4
# Bytes a second that a rank sends.
_IN_A_NODE, _BETWEEN_CPUS = 200e9, 1e9
_HOP_SECONDS = 5e-6  # for each rank that a ring over several nodes passes
_RECOMPUTED = {"none": 1.0, "selective": 1.1, "full": 4 / 3, "offload": 4 / 3}
_SLICED = 0.2  # MLPs in slices run forward once more.
# An accelerator spends about as long on starting a micro-batch's kernels as on so many tokens.
_START_IN_TOKENS = 256


@dataclass(frozen=True)
class Pace:
    """A step's estimated traffic and time."""

    sent: float  # bytes, by a rank in a step
    seconds: float


class _Traffic(NamedTuple):
    """One kind of a step's collectives."""

    sent: float  # bytes, by a rank
    span: int  # the consecutive ranks that its groups reach over
    hops: float = 0  # from rank to rank, in all of its rings


def assumptions(machines: Machines, tflops: float) -> str:
    """Return the rates that the estimate assumes, in words."""
    rate = f"{_SHARE_OF_PEAK:.0%} of {round(tflops, 3):g} TFLOPS a rank (metrics.peak_tflops)"
    if machines.on_cpu:
        return f"{rate}, and {_BETWEEN_CPUS / 1e9:.0f} GB/s between ranks"
    return (
        f"{rate}, {_IN_A_NODE / 1e9:.0f} GB/s inside a node of {NODE}, {machines.network * 8 / 1e9:g} Gbit/s "
        f"(--network) and {_HOP_SECONDS * 1e6:g} microseconds a hop between nodes, and that FSDP's traffic "
        "hides behind compute"
    )


def pace(
    model: ModelWithLoss,
    size: Footprint,
    parallel: ParallelConfig,
    lengths: list[int],
    seconds_a_token: float,
    machines: Machines,
) -> Pace:
    """Estimate a step's traffic and time.

    `lengths` are the tokens of the busiest rank's micro-batches. `seconds_a_token` is for one device at its
    peak.
    """
    layout, count = size.layout, max(len(lengths), size.layout.pp)
    tokens = sum(lengths) / (layout.tp * layout.cp) + (0 if machines.on_cpu else count * _START_IN_TOKENS)
    compute = tokens / layout.pp * seconds_a_token / _SHARE_OF_PEAK
    compute *= _RECOMPUTED[parallel.activation_checkpointing] + _SLICED * bool(parallel.mlp_chunk_tokens)
    compute *= (count + layout.pp - 1) / count

    def seconds(traffic: _Traffic) -> float:
        if machines.on_cpu or traffic.span <= NODE:
            return traffic.sent / (_BETWEEN_CPUS if machines.on_cpu else _IN_A_NODE)
        return traffic.sent / machines.network + traffic.hops * _HOP_SECONDS

    sharding, at_the_end = _of_weights(model, size, parallel, count)
    inline = [at_the_end, *_of_activations(model, layout, parallel, sum(lengths))]
    hidden = seconds(sharding)
    overlapped = compute + hidden if machines.on_cpu or layout.pp > 1 else max(compute, hidden)
    return Pace(sum(one.sent for one in (sharding, *inline)), overlapped + sum(map(seconds, inline)))


def _others(ranks: int) -> float:
    """Return the share of a tensor that a rank sends in a ring's gather or scatter."""
    return (ranks - 1) / ranks


def _of_weights(
    model: ModelWithLoss, size: Footprint, parallel: ParallelConfig, count: int
) -> list[_Traffic]:
    """Return the traffic among FSDP's shards, and that among replicas."""
    layout, once = size.layout, size.layout.pp > 1
    gathers = 2 * count if parallel.reshard_after_forward and not once else 1
    reductions = 1 if parallel.reduce_once or once else count
    theirs = size.trainable - size.own_trainable
    sharding = gathers * size.element * (theirs + size.frozen - size.own_frozen) + reductions * 4 * theirs
    copies = 2 * 4 * size.own_trainable * _others(layout.dp_replicate)
    # Each block has a collective, and so have the root and a block's experts.
    dense, experts = size.blocks / layout.pp + 1, len(model.routers.names) / layout.pp if layout.ep > 1 else 0
    hops = dense * (layout.dp_shard - 1) + experts * (layout.edp_shard - 1)
    return [
        _Traffic(sharding, layout.dp_shard * layout.tp, (gathers + reductions) * hops),
        _Traffic(copies, layout.world_size // layout.pp, 2 * (dense + experts) * (layout.dp_replicate - 1)),
    ]


def _of_activations(
    model: ModelWithLoss, layout: Layout, parallel: ParallelConfig, tokens: int
) -> list[_Traffic]:
    text = model.model.config.get_text_config(decoder=True)
    heads = vars(text).get("num_attention_heads") or 1
    hidden = tokens / layout.cp * text.hidden_size * parallel.compute_dtype.itemsize
    keys = hidden * layout.cp * (vars(text).get("num_key_value_heads") or heads) / heads / layout.tp
    passes = (2 if parallel.activation_checkpointing == "none" else 3) / layout.pp
    layers, routed = passes * len(model.blocks), passes * len(model.routers.names)
    reached = layout.ep * (1 - _others(layout.ep) ** model.family.active_experts)  # ranks, by a token
    return [
        _Traffic(layers * 2 * 2 * hidden * _others(layout.tp), layout.tp),
        _Traffic(layers * 2 * keys * _others(layout.cp), layout.tp * layout.cp),
        _Traffic(routed * 2 * hidden / layout.tp * reached * _others(layout.ep), layout.ep),
        _Traffic(2 * hidden * _others(layout.pp), layout.world_size),
    ]
