"""The experts' linear layers on a CPU, whose weights' gradients go straight to their sums.

torch's grouped matmul generates code for each expert's number of rows, and makes a whole stack's gradient.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hp_kernels.cpu.allocation import new_output
from hp_kernels.cpu.matmul import add_product, multiply_into
from hp_kernels.gradient_sums import gradient_claim


def fused_grouped_linear(x: Tensor, weights: Tensor, ends: Tensor, *, transposed: bool) -> Tensor:
    """Do what `grouped_matmul` does. `weights` is [experts, out, in], unless it is `transposed`."""
    runs = [slice(*edges) for edges in pairwise([0, *ends.tolist()])]
    out: Tensor = _GroupedLinear.apply(x.contiguous(), weights, runs, transposed)
    return out


def _products(x: Tensor, stack: Tensor, runs: list[slice]) -> Tensor:
    out = new_output(x, (len(x), stack.shape[2]))
    for run, matrix in zip(runs, stack, strict=True):
        multiply_into(out[run], x[run], matrix)
    return out


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, runs: list[slice], transposed: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights)
        ctx.settings = runs, transposed, gradient_claim(weights)
        return _products(x, weights if transposed else weights.mT, runs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), (runs, transposed, claim) = ctx.saved_tensors, ctx.settings
        rows, grad_x, grad_weights = grad_output.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            grad_x = _products(rows, weights.mT if transposed else weights, runs)
        if ctx.needs_input_grad[1]:
            left, right = (x, rows) if transposed else (rows, x)
            total, first = claim() if claim else (grad_weights := weights.new_empty(weights.shape), True)
            for run, matrix in zip(runs, total, strict=True):
                if not claim:
                    multiply_into(matrix, left[run].T, right[run])
                elif run.stop > run.start:
                    add_product(matrix, left[run].T, right[run], overwrite=first)
                elif first:
                    matrix.zero_()
        return grad_x, grad_weights, None, None
