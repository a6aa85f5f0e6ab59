"""The backward in two halves, as a zero-bubble pipeline needs: first for inputs, later for weights.

torch can split any graph itself, but recomputes checkpointed blocks for each half and passes by the
hooks that collect gradients. Putting off only the linear layers' weight gradients does neither.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hp_parallel.wrapping import is_forward_replaced, replace_forward

Pending = list[tuple[nn.Linear, Tensor, Tensor]]  # Each has a layer, its input and its output's gradient.


class DeferredWeightGradients:
    """Makes the backward of the blocks' linear layers put off their weight gradients."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._pending: Pending = []
        for module in (module for block in blocks for module in block.modules()):
            if type(module) is nn.Linear and module.weight.requires_grad and not is_forward_replaced(module):
                replace_forward(module, self._forward)

    def take_pending(self, then: Callable[[], None]) -> Callable[[], None]:
        """Return a function that computes what the last backward has put off, and then calls `then`."""
        pending = self._pending.copy()
        self._pending.clear()

        def work() -> None:
            while pending:
                layer, x, grad_output = pending.pop()
                layer.weight.backward(grad_output.flatten(0, -2).T @ x.flatten(0, -2))
            then()

        return work

    def _forward(self, layer: nn.Linear, x: Tensor) -> Tensor:
        out: Tensor = _InputGradientOnly.apply(x, layer.weight, layer, self._pending)
        return out if layer.bias is None else out + layer.bias


class _InputGradientOnly(torch.autograd.Function):
    """A linear layer whose backward notes what the weight's gradient needs, and computes only the input's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: nn.Linear, pending: Pending) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.pending = layer, pending
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        ctx.pending.append((ctx.layer, x.detach(), grad_output))
        return grad_output @ weight if ctx.needs_input_grad[0] else None, None, None, None
