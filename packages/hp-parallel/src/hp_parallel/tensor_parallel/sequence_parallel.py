"""Sequence parallelism: between its attention and MLP regions, a block holds one TP rank's tokens."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor, nn

from hp_mesh import Axis
from hp_parallel.collectives import all_gather, local_chunk
from hp_parallel.plan.plan import Plan, inside
from hp_parallel.plan.styles import COLWISE_STYLES, LINEAR_STYLES, ROWWISE_STYLES
from hp_parallel.wrapping import Forward, hidden_input, map_hidden_output, with_hidden_input, wrap_forward

TOKEN_DIM = -2  # Activations are [..., tokens, width].


def find_regions(modules: Mapping[str, nn.Module], blocks: Sequence[str], plan: Plan) -> list[str]:
    """Return the modules that need the whole sequence. Norms, routers and experts work on any token alone."""

    def within(name: str) -> list[str]:
        found = []
        for key, child in modules[name].named_children():
            inner = f"{name}.{key}"
            holds_experts = any(s == "experts" and inside(n, inner) for n, s in plan.styles.items())
            styled = any(inside(other, inner) for other in plan.styles)
            # In a block itself, a module with matrices may be attention, whether it is sharded or not.
            mixes_tokens = name in blocks and any(parameter.ndim > 1 for parameter in child.parameters())
            if holds_experts or isinstance(child, nn.ModuleList | nn.ModuleDict):
                found += within(inner) if plan.styles.get(inner) != "experts" else []
            elif styled or mixes_tokens:
                found.append(inner)
        return found

    return [region for block in blocks for region in within(block)] if plan.sequence_parallel else []


def ends_region(name: str, regions: Sequence[str], plan: Plan) -> bool:
    """Return whether a rowwise layer may scatter its sum by token, since only per-token work follows it."""
    parent = name.rpartition(".")[0]
    if name in regions or parent not in regions:
        return name in regions
    linears = [other for other, s in plan.styles.items() if inside(other, parent) and s in LINEAR_STYLES]
    return [other for other in linears if plan.styles[other] in ROWWISE_STYLES] == [name]


def apply_sequence_parallel(
    modules: Mapping[str, nn.Module], blocks: Sequence[str], regions: Sequence[str], plan: Plan, tp: Axis
) -> None:
    """Shard the tokens from the first block of each list to its last, and gather them for each region."""
    for name in regions:
        style = plan.styles.get(name)
        if style != "rowwise":
            wrap_forward(modules[name], _on_whole_sequence, tp, style not in COLWISE_STYLES)
    for _, names in groupby(blocks, key=lambda name: name.rpartition(".")[0]):
        layers = [modules[name] for name in names]
        wrap_forward(layers[0], _shard_input_tokens, tp)
        wrap_forward(layers[-1], _gather_output_tokens, tp)


def _on_whole_sequence(forward: Forward, tp: Axis, shard_output: bool, *args: Any, **kwargs: Any) -> Any:
    whole = all_gather(hidden_input(args, kwargs), tp, TOKEN_DIM)
    args, kwargs = with_hidden_input(args, kwargs, whole)

    def shard(output: Tensor) -> Tensor:
        # A rowwise layer inside may have scattered it already.
        is_whole = shard_output and output.shape[TOKEN_DIM] == whole.shape[TOKEN_DIM]
        return local_chunk(output, tp, TOKEN_DIM) if is_whole else output

    return map_hidden_output(forward(*args, **kwargs), shard)


def _shard_input_tokens(forward: Forward, tp: Axis, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = with_hidden_input(args, kwargs, local_chunk(hidden_input(args, kwargs), tp, TOKEN_DIM))
    return forward(*args, **kwargs)


def _gather_output_tokens(forward: Forward, tp: Axis, *args: Any, **kwargs: Any) -> Any:
    return map_hidden_output(forward(*args, **kwargs), lambda output: all_gather(output, tp, TOKEN_DIM))
