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
from hp_parallel._compat import functional_collectives

Operation = Callable[[Tensor], Tensor]


def all_reduce(part: Tensor, axis: Axis) -> Tensor:
    """Return the sum of the ranks' parts, on every rank."""
    return _differentiable(part, axis, partial(_sum, axis), partial(_sum, axis))


def all_gather(part: Tensor, axis: Axis, dim: int) -> Tensor:
    """Return the ranks' parts, which have one shape, concatenated along `dim`."""
    return _differentiable(part, axis, partial(_gather, axis, dim), partial(_scatter, axis, dim))


def reduce_scatter(whole: Tensor, axis: Axis, dim: int) -> Tensor:
    """Return this rank's chunk, along `dim`, of the sum of the ranks' tensors."""
    _check_divides(whole, axis, dim)
    return _differentiable(whole, axis, partial(_scatter, axis, dim), partial(_gather, axis, dim))


def all_to_all(rows: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    """Send `sent[r]` consecutive `rows` to each rank r, and return the `received[r]` rows from each."""
    return _differentiable(
        rows, axis, partial(_exchange, axis, sent, received), partial(_exchange, axis, received, sent)
    )


def local_chunk(whole: Tensor, axis: Axis, dim: int) -> Tensor:
    """Return this rank's chunk along `dim` of a replicated tensor, without communication."""
    _check_divides(whole, axis, dim)
    each = whole.shape[dim] // axis.size
    return whole.narrow(dim, axis.rank * each, each)


def share_gradient(replicated: Tensor, axis: Axis) -> Tensor:
    """Return a tensor that all ranks go on with alike, and give each an equal share of its gradient."""
    return _differentiable(replicated, axis, torch.clone, lambda gradient: gradient / axis.size)


def _check_divides(tensor: Tensor, axis: Axis, dim: int) -> None:
    if tensor.shape[dim] % axis.size:
        raise ValueError(f"{axis.size} ranks do not divide dimension {dim} of {tuple(tensor.shape)}; pad it")


def _differentiable(tensor: Tensor, axis: Axis, forward: Operation, adjoint: Operation) -> Tensor:
    return tensor if axis.size == 1 else _WithAdjoint.apply(tensor, forward, adjoint)


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Operation, adjoint: Operation) -> Tensor:
        ctx.adjoint = adjoint
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(gradient), None, None


def _run(collective: Callable[..., Tensor], axis: Axis, tensor: Tensor, *settings: object) -> Tensor:
    """Run a collective out of place, which a graph can capture."""
    assert axis.group
    result: Tensor = functional_collectives.wait_tensor(
        collective(tensor.contiguous(), *settings, axis.group.group_name)
    )
    return result


def _sum(axis: Axis, part: Tensor) -> Tensor:
    return _run(functional_collectives.all_reduce, axis, part, "sum")


def _gather(axis: Axis, dim: int, part: Tensor) -> Tensor:
    parts = _run(functional_collectives.all_gather_into_tensor, axis, part[None], axis.size)
    return torch.cat(parts.unbind(), dim % part.ndim)


def _scatter(axis: Axis, dim: int, whole: Tensor) -> Tensor:
    parts = whole.unflatten(dim := dim % whole.ndim, (axis.size, -1)).movedim(dim, 0)
    return _run(functional_collectives.reduce_scatter_tensor, axis, parts.flatten(0, 1), "sum", axis.size)


def _exchange(axis: Axis, sent: Sequence[int], received: Sequence[int], rows: Tensor) -> Tensor:
    theirs = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(theirs, rows.contiguous(), list(received), list(sent), axis.group)
    return theirs
