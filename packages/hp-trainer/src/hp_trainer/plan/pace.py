"""A step's traffic and its rough time, by arithmetic."""

from dataclasses import dataclass

from hp_mesh import Layout
from hp_models import ModelWithLoss
from hp_parallel import ParallelConfig
from hp_trainer.memory.estimate import Footprint
from hp_trainer.plan.machines import NODE, Machines

_SHARE_OF_PEAK = 0.4
# Bytes a second that a rank sends.
_IN_A_NODE, _BETWEEN_NODES, _BETWEEN_CPUS = 200e9, 40e9, 1e9
_RECOMPUTED = {"none": 1.0, "selective": 1.1, "full": 4 / 3, "offload": 4 / 3}
_SLICED = 0.2  # MLPs in slices run forward once more.
# An accelerator spends about as long on starting a micro-batch's kernels as on so many tokens.
_START_IN_TOKENS = 256


@dataclass(frozen=True)
class Pace:
    """A step's estimated traffic and time."""

    sent: float  # bytes, by a rank in a step
    seconds: float


def assumptions(machines: Machines, tflops: float) -> str:
    """Return the rates that the estimate assumes, in words."""
    rate = f"{_SHARE_OF_PEAK:.0%} of {round(tflops, 3):g} TFLOPS a rank (metrics.peak_tflops)"
    if machines.on_cpu:
        return f"{rate}, and {_BETWEEN_CPUS / 1e9:.0f} GB/s between ranks"
    return (
        f"{rate}, {_IN_A_NODE / 1e9:.0f} GB/s inside a node of {NODE} and {_BETWEEN_NODES / 1e9:.0f} between "
        "nodes, and that FSDP's traffic hides behind compute"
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

    def seconds(traffic: list[tuple[float, int]]) -> float:
        if machines.on_cpu:
            return sum(sent for sent, _ in traffic) / _BETWEEN_CPUS
        return sum(sent / (_IN_A_NODE if span <= NODE else _BETWEEN_NODES) for sent, span in traffic)

    sharding, at_the_end = _of_weights(size, parallel, count)
    inline = [at_the_end, *_of_activations(model, layout, parallel, sum(lengths))]
    hidden = seconds([sharding])
    overlapped = compute + hidden if machines.on_cpu or layout.pp > 1 else max(compute, hidden)
    return Pace(sum(sent for sent, _ in (sharding, *inline)), overlapped + seconds(inline))


def _others(ranks: int) -> float:
    """Return the share of a tensor that a rank sends in a ring's gather or scatter."""
    return (ranks - 1) / ranks


def _of_weights(size: Footprint, parallel: ParallelConfig, count: int) -> list[tuple[float, int]]:
    """Return the bytes sent, and the ranks that they span: among FSDP's shards, then among replicas."""
    layout, once = size.layout, size.layout.pp > 1
    gathers = 2 * count if parallel.reshard_after_forward and not once else 1
    reductions = 1 if parallel.reduce_once or once else count
    theirs = size.trainable - size.own_trainable
    sharding = gathers * size.element * (theirs + size.frozen - size.own_frozen) + reductions * 4 * theirs
    copies = 2 * 4 * size.own_trainable * _others(layout.dp_replicate)
    return [(sharding, layout.dp_shard * layout.tp), (copies, layout.world_size // layout.pp)]


def _of_activations(
    model: ModelWithLoss, layout: Layout, parallel: ParallelConfig, tokens: int
) -> list[tuple[float, int]]:
    text = model.model.config.get_text_config(decoder=True)
    heads = vars(text).get("num_attention_heads") or 1
    hidden = tokens / layout.cp * text.hidden_size * parallel.compute_dtype.itemsize
    keys = hidden * layout.cp * (vars(text).get("num_key_value_heads") or heads) / heads / layout.tp
    passes = (2 if parallel.activation_checkpointing == "none" else 3) / layout.pp
    layers, routed = passes * len(model.blocks), passes * len(model.routers.names)
    return [
        (layers * 2 * 2 * hidden * _others(layout.tp), layout.tp),
        (layers * 2 * keys * _others(layout.cp), layout.tp * layout.cp),
        (routed * 2 * hidden / layout.tp * model.family.active_experts * _others(layout.ep), layout.ep),
        (2 * hidden * _others(layout.pp), layout.world_size),
    ]
