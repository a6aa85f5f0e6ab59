"""8-bit moments in a checkpoint. Their blocks belong to a shard, so each shard is saved under its own key.

The same layout loads the same bytes. Another decodes the shards that overlap its own, and quantizes anew.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels.quantized.moments import Moments8Bit
from hp_parallel import LocalShard

PREFIX = "optimizer.adamw_8bit."


class SavedShard(NamedTuple):
    """Where one key's moments lie in their parameter."""

    key: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


def key_of(name: str, shard: LocalShard) -> str:
    """Return the key of one shard's moments, such as `optimizer.adamw_8bit.NAME@0,0@16,32`."""
    return "@".join(
        [PREFIX + name, *(",".join(map(str, one)) for one in (shard.offsets, shard.values.shape))]
    )


def saved_shards(keys: Iterable[str]) -> dict[str, list[SavedShard]]:
    """Return each parameter's shards among a checkpoint's keys."""
    found: dict[str, list[SavedShard]] = {}
    for key in (key for key in keys if key.startswith(PREFIX)):
        name, *places = key.removeprefix(PREFIX).split("@")
        offsets, shape = (tuple(map(int, place.split(","))) for place in places)
        found.setdefault(name, []).append(SavedShard(key, offsets, shape))
    return found


def covers(shards: Iterable[SavedShard], shape: Sequence[int]) -> bool:
    """Return whether the shards have as many elements as the whole parameter."""
    return sum(math.prod(shard.shape) for shard in shards) == math.prod(shape)


def requantize(
    own: Moments8Bit, offsets: Sequence[int], saved: Iterable[SavedShard], read: Callable[[str], Tensor]
) -> None:
    """Fill the moments of the shard at `offsets` from those that were saved in other shards."""
    moments = torch.zeros(2, *own.shape)
    for other in saved:
        spans = [
            (max(mine, theirs), min(mine + my_size, theirs + their_size))
            for mine, my_size, theirs, their_size in zip(
                offsets, own.shape, other.offsets, other.shape, strict=True
            )
        ]
        if all(start < end for start, end in spans):
            here, there = (
                (
                    slice(None),
                    *(slice(start - at, end - at) for (start, end), at in zip(spans, corner, strict=True)),
                )
                for corner in (offsets, other.offsets)
            )
            moments[here] = Moments8Bit(read(other.key), other.shape).decode()[there]
    own.encode(moments)
