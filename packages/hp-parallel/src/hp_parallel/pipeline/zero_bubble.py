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

Owed = list[tuple[nn.Linear, Tensor, Tensor]]  # a layer, its input and its output's gradient


class DeferredGradients:
    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._owed: Owed = []
        for module in (module for block in blocks for module in block.modules()):
            if type(module) is nn.Linear and module.weight.requires_grad and not is_forward_replaced(module):
                replace_forward(module, self._forward)

    def take(self, then: Callable[[], None]) -> Callable[[], None]:
        """The work that the backward just run has put off."""
        owed = self._owed.copy()
        self._owed.clear()

        def work() -> None:
            while owed:
                layer, x, d_out = owed.pop()
                layer.weight.backward(d_out.flatten(0, -2).T @ x.flatten(0, -2))
            then()

        return work

    def _forward(self, layer: nn.Linear, x: Tensor) -> Tensor:
        out: Tensor = _InputGradientOnly.apply(x, layer.weight, layer, self._owed)
        return out if layer.bias is None else out + layer.bias


class _InputGradientOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: nn.Linear, owed: Owed) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.owed = layer, owed
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        ctx.owed.append((ctx.layer, x.detach(), d_out))
        return d_out @ weight if ctx.needs_input_grad[0] else None, None, None, None
