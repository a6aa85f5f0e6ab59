"""Differentiable collectives. Each backward is the exact adjoint of its forward.

So where ranks hold the same activation, each holds a share of its gradient, and one rule gives every
parameter its true gradient: sum it over all ranks that hold a copy. If the forward is right, so is
the backward, whatever a module does between two collectives.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hp_mesh import Axis

Operation = Callable[[Tensor], Tensor]
_OPS = torch.ops._c10d_functional


def all_reduce(part: Tensor, axis: Axis) -> Tensor:
    """The sum of the ranks' parts, on every rank."""
    return _linear(part, axis, partial(_sum, axis), partial(_sum, axis))


def all_gather(part: Tensor, axis: Axis, dim: int) -> Tensor:
    """The ranks' equal parts, joined along `dim`."""
    return _linear(part, axis, partial(_gather, axis, dim), partial(_scatter, axis, dim))


def reduce_scatter(whole: Tensor, axis: Axis, dim: int) -> Tensor:
    """This rank's part, along `dim`, of the ranks' sum."""
    check_divides(whole, axis, dim)
    return _linear(whole, axis, partial(_scatter, axis, dim), partial(_gather, axis, dim))


def all_to_all(rows: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """Send each rank its number of `rows`, in order, and get theirs."""
    return _linear(
        rows, axis, partial(_exchange, axis, sent, received), partial(_exchange, axis, received, sent)
    )


def own_part(whole: Tensor, axis: Axis, dim: int) -> Tensor:
    check_divides(whole, axis, dim)
    each = whole.shape[dim] // axis.size
    return whole.narrow(dim, axis.rank * each, each)


def shared_gradient(same: Tensor, axis: Axis) -> Tensor:
    """A tensor that all ranks go on with alike. Each takes an equal share of its gradient."""
    return _linear(same, axis, torch.clone, lambda gradient: gradient / axis.size)


def check_divides(tensor: Tensor, axis: Axis, dim: int) -> None:
    if tensor.shape[dim] % axis.size:
        raise ValueError(f"{axis.size} ranks do not divide dimension {dim} of {tuple(tensor.shape)}; pad it")


def _linear(tensor: Tensor, axis: Axis, forward: Operation, adjoint: Operation) -> Tensor:
    return tensor if axis.size == 1 else _Linear.apply(tensor, forward, adjoint)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Operation, adjoint: Operation) -> Tensor:
        ctx.adjoint = adjoint
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(gradient), None, None


def _run(collective: Callable[..., Tensor], axis: Axis, tensor: Tensor, *settings: object) -> Tensor:
    """Out of place, which a graph can capture."""
    assert axis.group
    result: Tensor = _OPS.wait_tensor(collective(tensor.contiguous(), *settings, axis.group.group_name))
    return result


def _sum(axis: Axis, part: Tensor) -> Tensor:
    return _run(_OPS.all_reduce, axis, part, "sum")


def _gather(axis: Axis, dim: int, part: Tensor) -> Tensor:
    parts, dim = _run(_OPS.all_gather_into_tensor, axis, part[None], axis.size), dim % part.ndim
    return torch.cat(parts.unbind(), dim)


def _scatter(axis: Axis, dim: int, whole: Tensor) -> Tensor:
    parts = whole.unflatten(dim := dim % whole.ndim, (axis.size, -1)).movedim(dim, 0)
    return _run(_OPS.reduce_scatter_tensor, axis, parts.flatten(0, 1), "sum", axis.size)


def _exchange(axis: Axis, sent: Sequence[int], received: Sequence[int], rows: Tensor) -> Tensor:
    theirs = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(theirs, rows.contiguous(), list(received), list(sent), axis.group)
    return theirs
