"""Tensor and sequence parallelism: modules compute as they always do, on their rank's shards."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hp_mesh import Axis, MeshContext
from hp_parallel.collectives import all_gather, all_reduce, own_part, reduce_scatter, shared_gradient
from hp_parallel.plan.module_kinds import base_layer
from hp_parallel.plan.plan import Plan, inside
from hp_parallel.plan.styles import LINEAR_STYLES, Custom
from hp_parallel.wrapping import (
    hidden_input,
    map_hidden_output,
    replace_forward,
    with_hidden_input,
    wrap_forward,
)

_TOKENS = -2  # of [..., tokens, width]

Forward = Callable[..., Any]


def split_computation(model: nn.Module, blocks: Sequence[str], plan: Plan, mesh: MeshContext) -> None:
    """Call before the parameters are cut."""
    tp, modules = mesh.tp, dict(model.named_modules())
    regions = _regions(modules, blocks, plan) if plan.sequence_parallel else []
    for name, style in plan.styles.items():
        module = modules.get(name)
        if module is None:
            continue
        if "nf" in vars(core := base_layer(module)) and "colwise" in str(style):
            vars(core)["nf"] //= tp.size  # Conv1D shapes its output by it
        if isinstance(style, Custom):
            replace_forward(module, style.compute, mesh)
        elif style == "colwise_gather_output":
            wrap_forward(module, _gathered, tp)
        elif style in ("rowwise", "rowwise_split_input"):
            ends_region = name in regions or (name.rpartition(".")[0] in regions and _is_last(name, plan))
            wrap_forward(
                module, _summed, _without_bias(base_layer(module)), tp, style != "rowwise", ends_region
            )
        elif style == "vocab" and isinstance(module, nn.Embedding):
            rows, padding = tp.share(module.num_embeddings), module.padding_idx
            module.padding_idx = padding - rows.start if padding is not None and padding in rows else None
            wrap_forward(module, _own_words, rows, tp)
        elif style == "vocab" and plan.same_output:
            wrap_forward(module, _all_words, len(module.get_parameter("weight")), tp)
    for name in regions:
        if plan.styles.get(name) != "rowwise":
            wrap_forward(
                modules[name], _whole_sequence, tp, plan.styles.get(name) not in ("colwise", "packed_colwise")
            )
    for _, names in groupby(
        blocks if plan.sequence_parallel else (), key=lambda name: name.rpartition(".")[0]
    ):
        run = [modules[name] for name in names]
        wrap_forward(run[0], _own_tokens, tp)
        wrap_forward(run[-1], _all_tokens, tp)
    if plan.same_output and tp.size > 1:
        wrap_forward(model, _shared, tp)


def _regions(modules: dict[str, nn.Module], blocks: Sequence[str], plan: Plan) -> list[str]:
    """The modules that need every token. Norms, routers and experts work on any token alone."""

    def within(name: str) -> list[str]:
        found = []
        for key, child in modules[name].named_children():
            inner = f"{name}.{key}"
            holds_experts = any(s == "experts" and inside(n, inner) for n, s in plan.styles.items())
            styled = any(inside(other, inner) for other in plan.styles)
            # In a block itself, a module with matrices may be attention, whether it is cut or not.
            mixes = name in blocks and any(parameter.ndim > 1 for parameter in child.parameters())
            if holds_experts or isinstance(child, nn.ModuleList | nn.ModuleDict):
                found += within(inner) if plan.styles.get(inner) != "experts" else []
            elif styled or mixes:
                found.append(inner)
        return found

    return [region for block in blocks for region in within(block)]


def _is_last(name: str, plan: Plan) -> bool:
    """Whether it is its parent's one summing layer, after which only work on single tokens can follow."""
    beside = [n for n, s in plan.styles.items() if inside(n, name.rpartition(".")[0]) and s in LINEAR_STYLES]
    return [n for n in beside if "rowwise" in str(plan.styles[n])] == [name]


def _without_bias(core: nn.Module) -> nn.Module | None:
    """Leave the bias out of a layer's forward, and return the layer if it has one."""
    if dict(core.named_parameters()).get("bias") is None:
        return None
    replace_forward(core, _matmul)
    return core


def _matmul(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight) if isinstance(layer, nn.Linear) else x @ layer.weight


def _gathered(forward: Forward, tp: Axis, x: Tensor) -> Tensor:
    return all_gather(forward(x), tp, -1)


def _summed(forward: Forward, biased: Any, tp: Axis, split_input: bool, scatter: bool, x: Tensor) -> Tensor:
    part = forward(own_part(x, tp, -1) if split_input else x)
    total = reduce_scatter(part, tp, _TOKENS) if scatter else all_reduce(part, tp)
    return total if biased is None else total + biased.bias


def _own_words(forward: Forward, rows: range, tp: Axis, ids: Tensor) -> Tensor:
    owned = (ids >= rows.start) & (ids < rows.stop)
    return all_reduce(forward((ids - rows.start) * owned) * owned[..., None], tp)


def _all_words(forward: Forward, words: int, tp: Axis, x: Tensor) -> Tensor:
    columns = tp.share(words)
    return all_reduce(F.pad(forward(x), (columns.start, words - columns.stop)), tp)


def _whole_sequence(forward: Forward, tp: Axis, cut_after: bool, *args: Any, **kwargs: Any) -> Any:
    whole = all_gather(hidden_input(args, kwargs), tp, _TOKENS)
    args, kwargs = with_hidden_input(args, kwargs, whole)

    def cut(output: Tensor) -> Tensor:
        # A rowwise layer inside has cut it already.
        return (
            own_part(output, tp, _TOKENS)
            if cut_after and output.shape[_TOKENS] == whole.shape[_TOKENS]
            else output
        )

    return map_hidden_output(forward(*args, **kwargs), cut)


def _own_tokens(forward: Forward, tp: Axis, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = with_hidden_input(args, kwargs, own_part(hidden_input(args, kwargs), tp, _TOKENS))
    return forward(*args, **kwargs)


def _all_tokens(forward: Forward, tp: Axis, *args: Any, **kwargs: Any) -> Any:
    return map_hidden_output(forward(*args, **kwargs), lambda output: all_gather(output, tp, _TOKENS))


def _shared(forward: Forward, tp: Axis, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if not torch.is_grad_enabled():
        return output
    return tree_map_only(
        Tensor, lambda tensor: shared_gradient(tensor, tp) if tensor.requires_grad else tensor, output
    )
