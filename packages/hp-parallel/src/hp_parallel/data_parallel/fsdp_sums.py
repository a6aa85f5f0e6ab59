"""Gradient accumulation fusion under FSDP: backwards add straight to the sums that it reduces."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hp_kernels import set_gradient_sum
from hp_parallel._compat import gathered_parameters


class UnshardedSums:
    """Offers each gathered parameter's fp32 sum as its `gradient_sum`, from `open` to `close`.

    FSDP would make each micro-batch's gradient whole, and then add it in a pass of its own.
    """

    def __init__(self, units: Sequence[nn.Module]) -> None:
        self._open, self._holders = False, dict[nn.Parameter, Any]()
        self._keeps, self._kept = False, dict[nn.Parameter, Tensor]()
        for unit in units:
            unit.register_forward_pre_hook(self._offer)

    def open(self, *, keep: bool) -> None:
        """With `keep`, the sums outlive their reduction."""
        self._open, self._keeps = True, keep

    def close(self) -> dict[nn.Parameter, Tensor]:
        """Withdraw the sums, drop any that a failed round has left, and return those that were to be kept."""
        self._open, kept, self._kept = False, self._kept, {}
        for parameter, holder in self._holders.items():
            set_gradient_sum(parameter, None)
            holder.unsharded_accumulated_grad = None
        return kept

    def _offer(self, unit: nn.Module, _: object) -> None:
        for parameter, holder in gathered_parameters(unit) if self._open else ():
            if parameter.requires_grad:
                if parameter not in self._holders:
                    self._holders[parameter] = holder
                    parameter.register_post_accumulate_grad_hook(self._add)
                set_gradient_sum(parameter, partial(self._sum, parameter), partial(self._claim, parameter))

    def _claim(self, parameter: nn.Parameter) -> tuple[Tensor, bool]:
        holder = self._holders[parameter]
        if is_new := holder.unsharded_accumulated_grad is None:
            holder.unsharded_accumulated_grad = parameter.new_empty(parameter.shape, dtype=torch.float32)
        if self._keeps:
            self._kept[parameter] = holder.unsharded_accumulated_grad
        return holder.unsharded_accumulated_grad, is_new

    def _sum(self, parameter: nn.Parameter) -> Tensor:
        total, is_new = self._claim(parameter)
        return total.zero_() if is_new else total

    def _add(self, parameter: nn.Parameter) -> None:
        """Take autograd's gradients too, since FSDP reduces a unit's in one type."""
        if self._open and (gradient := parameter.grad) is not None:
            total, is_new = self._claim(parameter)
            (total.copy_ if is_new else total.add_)(gradient)
            parameter.grad = None
