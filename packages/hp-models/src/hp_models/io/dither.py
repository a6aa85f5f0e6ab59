"""Dithering and stochastic rounding, by which small updates reach a 16-bit model and its export.

A weight from a bf16 file lies in the middle of the range that rounds to it, and the copy that computes would
not change until updates had moved it by half of bf16's spacing. From a uniform place in that range, it
changes with a chance in proportion to the update. That is stochastic rounding with no cost in a step, and the
same in every layout.
"""

import hashlib
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from hp_base import seed_of

_PERIOD = 65521  # a prime, so that rows of any width get different offsets
_HALF_SPACING = 1 << 15  # in fp32's bits, of which bf16 is the upper half
SPACING = {torch.bfloat16: 1 << 16, torch.float16: 1 << 13}  # in fp32's bits


def dither(name: str, value: Tensor, offsets: Sequence[int] = (), whole: Sequence[int] = ()) -> Tensor:
    """Return a parameter in fp32, with values that round to the same bf16 ones as before.

    `value` may be the part at `offsets` of a parameter of the shape `whole`. Checkpoints hold the result, and
    exports subtract what was added, so that must never change.
    """
    random = bytearray(hashlib.shake_128(name.encode()).digest(2 * _PERIOD))
    table = torch.frombuffer(random, dtype=torch.int16).clamp(min=1 - _HALF_SPACING).to(value.device)
    # The table repeats along the flattened parameter.
    strides = [math.prod((whole or value.shape)[dim + 1 :]) % _PERIOD for dim in range(value.ndim)]
    first = sum(map(operator.mul, offsets, strides)) % _PERIOD
    last = first + sum(map(operator.mul, value.shape, strides))
    noise = table.repeat(last // _PERIOD + 1).as_strided(value.shape, strides, first)
    stays = (value == 0) | value.isinf() | (value.bfloat16() != value)
    bits = value.detach().to(torch.float32, copy=True).view(torch.int32)
    return bits.add_(noise.masked_fill(stays, 0)).view(torch.float32)


def stochastic_round(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round fp32 to bf16 or fp16 without bias, seeded by `name`. A value that fits stays as it is.

    Rounding to the nearest value would undo every update of less than half of the type's spacing.
    """
    generator, spacing = torch.Generator().manual_seed(seed_of(0, name)), SPACING[dtype]
    noise = torch.randint(spacing, tensor.shape, dtype=torch.int32, generator=generator).to(tensor.device)
    return noise.add_(tensor.view(torch.int32)).bitwise_and_(-spacing).view(torch.float32).to(dtype)
