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
    return whole.chunk(axis.size, dim)[axis.rank]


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


def _sum(axis: Axis, part: Tensor) -> Tensor:
    total = part.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=axis.group)
    return total


def _gather(axis: Axis, dim: int, part: Tensor) -> Tensor:
    parts = [part.new_empty(part.shape) for _ in range(axis.size)]
    dist.all_gather(parts, part.contiguous(), axis.group)
    return torch.cat(parts, dim)


def _scatter(axis: Axis, dim: int, whole: Tensor) -> Tensor:
    parts = [part.contiguous() for part in whole.chunk(axis.size, dim)]
    mine = torch.empty_like(parts[0])
    dist.reduce_scatter(mine, parts, group=axis.group)
    return mine


def _exchange(axis: Axis, sent: Sequence[int], received: Sequence[int], rows: Tensor) -> Tensor:
    theirs = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(theirs, rows.contiguous(), list(received), list(sent), axis.group)
    return theirs
