"""Loss scaling for fp16, whose small gradients would otherwise become zero.

The scale is a power of two, so taking it out of the fp32 gradient sums is exact. All ranks see the same
norm and the same losses, and so choose the same scale.
"""

import math
from collections.abc import Iterable

import torch
from torch import nn

from hp_mesh import local_part

_FIRST, _MOST = 2.0**16, 2.0**24
LEAST = 1.0
# An overflow costs only a repeat, so a larger scale is tried often.
_UPDATES_TO_DOUBLE = 200

OVERFLOWS = "A model whose values overflow fp16 at any loss scale needs training.precision=fp32."


def first_scale(dtype: torch.dtype) -> float:
    """Return the scale that training in `dtype` begins with."""
    return _FIRST if dtype == torch.float16 else 1.0


def after_update(scale: float, updates: int, dtype: torch.dtype) -> float:
    """Return the scale that follows so many updates."""
    return min(2 * scale, _MOST) if dtype == torch.float16 and updates % _UPDATES_TO_DOUBLE == 0 else scale


def overflowed_in_backward(grad_norm: float, losses: torch.Tensor) -> bool:
    """Return whether a smaller scale could help. It cannot where the forward pass has overflowed."""
    return not math.isfinite(grad_norm) and bool(losses.isfinite().all())


def multiply_gradients(parameters: Iterable[nn.Parameter], factor: float) -> None:
    """Multiply this rank's gradient sums in place."""
    for parameter in parameters if factor != 1 else ():
        if parameter.grad is not None:
            local_part(parameter.grad).mul_(factor)
