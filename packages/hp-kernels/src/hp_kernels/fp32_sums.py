"""Sums over tokens in fp32, in the backward of any model that computes in 16 bits.

Some of torch's backward kernels add one term after the other to a 16-bit total, which stops growing after a
few hundred. Whatever module or function calls such an operator leaves its node in the autograd graph, so
that is where they are found. Only those nodes run under a dispatch mode; all others cost nothing.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hp_kernels._compat import TorchDispatchMode, pop_dispatch_mode, push_dispatch_mode
from hp_mesh import traits_of

aten = torch.ops.aten
Gradients = tuple[Tensor | None, ...]

# These operators read an element many times, so their backward scatters with accumulation.
_GATHERS = re.compile(
    r"(Index|IndexSelect|Gather|Take|Unfold|EmbeddingBag|GridSampler.D|Upsample\w+|AdaptiveAvgPool.D"
    r"|Re(flection|plication)Pad.D)Backward\d"
)
# CUDA's kernels for these sum in fp32 already.
_LAYERS = re.compile(
    r"(Native(Layer|Group|Batch)Norm|Convolution|Embedding|ScaledDotProductFlashAttentionForCpu)Backward\d"
)
_SCATTERS = (aten.index_put, aten.index_add, aten.scatter_add, aten.put)
# Adding up so many gradients in bf16 rounds less than computing one does.
_FEW_USES = 8
_HOOKED = "hp_fp32_sums"


def sum_gradients_in_fp32(*outputs: Tensor) -> None:
    """Make the coming backward from `outputs` take its sums over tokens in fp32. Call it after the forward.

    Gradients keep their types, and those in fp32 keep their bits. It also works while a graph is traced.
    """
    pending = list({output.grad_fn for output in outputs if output.grad_fn})
    seen, uses = set(pending), defaultdict[Node, list[tuple[Node, int]]](list)
    while pending:
        node = pending.pop()
        kind = type(node).__name__
        # torch declares `metadata` as a method, and it is a dict.
        if (hooks := _hooks_for(kind)) and _HOOKED not in (marks := cast(dict[str, bool], node.metadata)):
            marks[_HOOKED] = True
            node.register_prehook(hooks[0])
            node.register_hook(hooks[1])
        for index, (child, _) in enumerate(node.next_functions):
            if type(child).__name__ == "AccumulateGrad":
                # A loop over stacked experts selects each once, so their gradients do not overlap.
                if child and kind != "SelectBackward0":
                    uses[child].append((node, index))
            elif child and child not in seen:
                seen.add(child)
                pending.append(child)
    for edges in uses.values():
        if len(edges) > _FEW_USES:
            total = _KahanSum(len(edges))
            for node, index in edges:
                node.register_hook(partial(total.add, index))


@cache
def _hooks_for(kind: str) -> tuple[Callable[..., None], Callable[..., None]] | None:
    """Return the hooks for before and after a node of this kind, or None if it needs none."""
    is_gather = bool(_GATHERS.fullmatch(kind))
    if not (is_gather or _LAYERS.fullmatch(kind)):
        return None

    def applies(grad_outputs: Gradients) -> bool:
        first = grad_outputs[0]
        if first is None or not _is_16_bit(first):
            return False
        return is_gather or not traits_of(first.device).layers_sum_in_fp32

    def before(grad_outputs: Gradients) -> None:
        # If the node raises, autograd restores the thread's modes itself.
        if applies(grad_outputs):
            push_dispatch_mode(_SumsInFp32())  # type: ignore[no-untyped-call]

    def after(_: Gradients, grad_outputs: Gradients) -> None:
        if applies(grad_outputs):
            pop_dispatch_mode()

    return before, after


class _SumsInFp32(TorchDispatchMode):
    """Runs a node's backward kernel in fp32. Autograd rounds the result to each input's type."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Gradients are on in a checkpoint's recomputation, which any node may set off and none may change.
        if torch.is_grad_enabled():
            return func(*args, **kwargs)
        if func is aten.embedding_dense_backward.default:
            return func(_summed_by_id(*args[:3]), *args[1:], **kwargs)
        if func.overloadpacket in _SCATTERS and _is_16_bit(args[0]):
            scatter = _index_put if func is aten.index_put.default else func
            return scatter(*map(_in_fp32, args), **kwargs).to(args[0].dtype)
        if "_backward" in func.name():
            return func(*map(_in_fp32, args), **kwargs)
        return func(*args, **kwargs)


def _summed_by_id(grad_output: Tensor, ids: Tensor, count: int) -> Tensor:
    """Move the sum of each id's rows into one of them, which needs no fp32 copy of the whole embedding."""
    ids, rows = ids.flatten().long(), grad_output.reshape(-1, grad_output.shape[-1]).float()
    chosen = ids.new_zeros(count).scatter(0, ids, torch.arange(ids.shape[0], device=ids.device))[ids]
    return torch.zeros_like(rows).index_add(0, chosen, rows).to(grad_output.dtype).view(grad_output.shape)


def _index_put(
    total: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """In fp32, a CPU's threads add in any order under `index_put`, and in a fixed one under `index_add`."""
    rows, *others = indices
    if accumulate and total.is_cpu and not others and rows is not None and rows.dtype == torch.long:
        values = values.expand(*rows.shape, *total.shape[1:]).reshape(rows.numel(), *total.shape[1:])
        return total.index_add(0, rows.flatten() % total.shape[0], values)
    out: Tensor = aten.index_put(total, indices, values, accumulate)
    return out


class _KahanSum:
    """Corrects the gradients of a parameter with many uses, such as a vision tower's, which runs per image.

    Autograd adds them up in the parameter's type. Each is given what the last addition has rounded away.
    """

    def __init__(self, uses: int) -> None:
        self._uses_left = uses
        self._total_and_lost: tuple[Tensor, Tensor] | None = None

    def add(self, index: int, grad_inputs: Gradients, _: Gradients) -> Gradients:
        gradient = grad_inputs[index]
        if gradient is not None and _is_16_bit(gradient):
            total, lost = self._total_and_lost or (torch.zeros_like(gradient),) * 2
            exact = gradient.float() + lost
            gradient = exact.to(gradient.dtype)
            new = total + gradient
            self._total_and_lost = new, (exact - (new.float() - total)).to(gradient.dtype)
        self._uses_left -= 1
        if self._uses_left <= 0:
            self._total_and_lost = None
        return *grad_inputs[:index], gradient, *grad_inputs[index + 1 :]


def _is_16_bit(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _in_fp32(value: Any) -> Any:
    return value.float() if _is_16_bit(value) else value
