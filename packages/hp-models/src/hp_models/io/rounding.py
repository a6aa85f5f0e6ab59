"""Rounding to bf16 that keeps updates smaller than bf16's spacing."""

import torch
from torch import Tensor

from hp_models.architecture.random_init import seed_of

_DROPPED = 1 << 16  # bf16 is the upper half of fp32


def to_bf16_on_average(tensor: Tensor, name: str) -> Tensor:
    """Up or down, with the chances that keep the mean; the same on every call. bf16's own values stay.

    To the nearest, a weight that began as one of those would go back to it unless it had moved half a gap.
    """
    generator = torch.Generator().manual_seed(seed_of(0, name))
    bits = torch.randint(_DROPPED, tensor.shape, dtype=torch.int32, generator=generator).to(tensor.device)
    return bits.add_(tensor.view(torch.int32)).bitwise_and_(-_DROPPED).view(torch.float32).bfloat16()
