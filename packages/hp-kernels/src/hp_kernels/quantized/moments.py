"""AdamW's two moments in bitsandbytes' 8-bit blocks, for one rectangular shard of a parameter."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels.quantized.formats import bitsandbytes

BLOCK = 256  # The library's kernels fix this.
BYTES_PER_ELEMENT = 2 + 2 * 4 / BLOCK


class Moments8Bit(NamedTuple):
    """Both moments' scales and then both moments' codes, in one tensor of bytes. Zeros mean zero moments."""

    packed: Tensor
    shape: Sequence[int]

    @classmethod
    def zeros(cls, like: Tensor) -> "Moments8Bit":
        blocks = math.ceil(like.numel() / BLOCK)
        return cls(like.new_zeros(2 * blocks * (4 + BLOCK), dtype=torch.uint8), like.shape)

    def parts(self, start: int, count: int) -> tuple[Tensor, Tensor]:
        """Return views of the codes [2, count] and scales [2, blocks]. `start` must begin a block."""
        blocks = len(self.packed) // (2 * (4 + BLOCK))
        scales, codes = self.packed[: 8 * blocks].view(torch.float32), self.packed[8 * blocks :]
        return (
            codes.view(2, -1)[:, start : start + count],
            scales.view(2, -1)[:, start // BLOCK : math.ceil((start + count) / BLOCK)],
        )

    def decode(self) -> Tensor:
        """Return both moments in fp32, [2, *shape]."""
        parts = zip(*self.parts(0, math.prod(self.shape)), code_maps(self.packed.device), strict=True)
        decode = functools.partial(bitsandbytes().dequantize_blockwise, blocksize=BLOCK)
        both = torch.stack([decode(codes, absmax=scales, code=values) for codes, scales, values in parts])
        return both.view(2, *self.shape)

    def encode(self, moments: Tensor) -> None:
        """Hold these `moments`, [2, *shape]."""
        device = self.packed.device
        for moment, codes, scales, values in zip(
            moments, *self.parts(0, math.prod(self.shape)), code_maps(device), strict=True
        ):
            found, state = bitsandbytes().quantize_blockwise(
                moment.flatten().to(device), values, blocksize=BLOCK
            )
            codes.copy_(found)
            scales.copy_(state.absmax)


@functools.cache
def code_maps(device: torch.device) -> tuple[Tensor, ...]:
    """Return the value of each code, for the first moment and for the second."""
    return tuple(bitsandbytes().create_dynamic_map(signed=signed).to(device) for signed in (True, False))
