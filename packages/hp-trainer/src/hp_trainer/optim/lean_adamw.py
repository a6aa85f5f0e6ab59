"""AdamW with 8-bit moments, with master weights in bf16, or with both.

It updates a few rows at a time in fp32, so that no copy of a whole parameter is made.
"""

import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from hp_base import seed_of
from hp_kernels import bitsandbytes
from hp_kernels.quantized.moments import BLOCK, Moments8Bit, code_maps
from hp_mesh import local_part
from hp_parallel import LocalShard, Weights
from hp_trainer._compat import FakeTensor
from hp_trainer.config.sections import training
from hp_trainer.optim.adamw import adamw_update
from hp_trainer.optim.groups import ParamGroup

_CHUNK = 1 << 20
_ACCELERATOR_CHUNK = 1 << 24
_BF16_STEP = 1 << 16  # bf16 is the upper half of fp32.


class LeanAdamW:
    """It updates the parameters that have 8-bit moments, and those that are `rounded` to bf16.

    Attributes:
        moments: The fp32 moments of a parameter, or the packed ones of each of this rank's shards of it.
        packed: The latter, with their shapes.
    """

    def __init__(
        self,
        parameters: Weights,
        in_8_bits: Collection[str],
        rounded: Collection[str],
        config: training.Optimizer,
        seed: int,
    ) -> None:
        self._parameters, self._rounded, self._config, self._seed = parameters, rounded, config, seed
        self.moments: dict[str, list[Tensor]] = {}
        self.packed: dict[str, list[Moments8Bit]] = {}
        for name, parameter in parameters.trainable.items():
            if name in in_8_bits:
                self.packed[name] = [Moments8Bit.zeros(shard.values) for shard in parameters.pieces(name)]
                self.moments[name] = [own.packed for own in self.packed[name]]
            elif name in rounded:
                values = local_part(parameter)
                self.moments[name] = [torch.zeros_like(values, dtype=torch.float32) for _ in range(2)]

    @torch.no_grad()
    def step(self, group: ParamGroup, lr: float, number: int, divide_gradients_by: float) -> None:
        """Make one group's update `number`, counted from 1."""
        pieces = self._parameters.pieces
        for name in filter(self.moments.__contains__, group.names):
            gradients = pieces(name, self._parameters.trainable[name].grad)
            for index, shard in enumerate(pieces(name)):
                values, gradient = torch.atleast_1d(shard.values, gradients[index].values)
                noise = self._noise(name, number, shard) if name in self._rounded else None
                for rows in _row_chunks(values):
                    exact = values[rows].float().contiguous()
                    own = (gradient[rows] / divide_gradients_by).contiguous()
                    if name in self.packed:
                        state = self.packed[name][index].parts(rows.start * values[0].numel(), exact.numel())
                        self._update_in_8_bits(exact, own, *state, number, lr, group.weight_decay)
                    else:
                        whole = [torch.atleast_1d(pieces(name, m)[index].values) for m in self.moments[name]]
                        self._update(exact, own, [m[rows] for m in whole], number, lr, group.weight_decay)
                    values[rows] = round_to_bf16(exact, noise[0][rows] + noise[1]) if noise else exact

    def _update(
        self, values: Tensor, gradient: Tensor, moments: list[Tensor], number: int, lr: float, decay: float
    ) -> None:
        # The fused kernel needs equal strides, and a shard of a fused projection may be a slice of columns.
        first, second = copies = [moment.contiguous() for moment in moments]
        adamw_update([values], [gradient], [first], [second], self._config, number, lr, decay)
        for moment, copy in zip(moments, copies, strict=True):
            moment.copy_(copy)

    def _update_in_8_bits(
        self,
        values: Tensor,
        gradient: Tensor,
        codes: Tensor,
        scales: Tensor,
        number: int,
        lr: float,
        decay: float,
    ) -> None:
        config = self._config
        settings = (*config.betas, 0.0, 0.0, config.eps, number, lr, *code_maps(values.device))
        bitsandbytes().optimizer_update_8bit_blockwise(
            "adam", gradient.view(-1), values.view(-1), *codes, *settings, *scales, weight_decay=decay
        )

    def _noise(self, name: str, number: int, shard: LocalShard) -> tuple[Tensor, Tensor]:
        """Return a random number for each of the shard's rows, and one for each element of a row.

        Their sum is uniform, and depends on an element's place in the whole parameter, never on a rank.
        """
        generator = torch.Generator().manual_seed(seed_of(self._seed, number, name))
        sizes, own = self._parameters.shapes[name] or (1,), torch.atleast_1d(shard.values)
        along = [
            torch.randint(_BF16_STEP, (size,), generator=generator, dtype=torch.int32)[at : at + count]
            .view(-1, *[1] * (own.ndim - 1 - dim))
            .to(own.device, non_blocking=True)
            for dim, (size, at, count) in enumerate(zip(sizes, shard.offsets or (0,), own.shape, strict=True))
        ]
        return along[0], sum(along[1:], along[0].new_zeros(()))


def round_to_bf16(values: Tensor, noise: Tensor) -> Tensor:
    """Round fp32 to values that bf16 holds, without bias if the low 16 bits of `noise` are uniform."""
    bits = noise.bitwise_and(_BF16_STEP - 1) + values.view(torch.int32)
    return bits.bitwise_and_(-_BF16_STEP).view(torch.float32)


def _row_chunks(values: Tensor) -> Iterator[slice]:
    """Yield runs of rows that each begin at a block of 8-bit moments."""
    width = values[0].numel()
    unit = BLOCK // math.gcd(width, BLOCK)
    step = unit * max((_CHUNK if values.is_cpu else _ACCELERATOR_CHUNK) // (unit * width), 1)
    # A dry run learns nothing more from the later ones.
    starts: Sequence[int] = [0] if isinstance(values, FakeTensor) else range(0, len(values), step)
    return (slice(start, start + step) for start in starts)
