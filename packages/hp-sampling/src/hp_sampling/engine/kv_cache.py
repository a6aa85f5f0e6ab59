"""The memory of the keys and values: one tensor, in which a page has its tokens' for every layer."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels import PAGE, Pages
from hp_mesh import traits_of

_ALIGNMENT = 128


class LayerShape(NamedTuple):
    """What one call of attention stores for a token. A module may attend more than once."""

    heads: int
    width: int
    value_width: int
    dtype: torch.dtype


class KeyValueCache:
    """It begins with no pages.

    Attributes:
        memory: Bytes, [pages, page_bytes]. What was never written is undefined.
    """

    def __init__(self, shapes: Sequence[LayerShape], device: torch.device) -> None:
        self._parts = [
            (shape, one.dtype)
            for one in shapes
            for shape in ((one.heads, one.width, PAGE), (one.heads, PAGE, one.value_width))
        ]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._parts]
        *self._starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        self.page_bytes = max(end, _ALIGNMENT)
        self.memory = torch.empty(0, self.page_bytes, dtype=torch.uint8, device=device)
        self.layers: list[Pages] = []

    def resize(self, pages: int, kept: int) -> None:
        """Make room for so many pages, and carry the first `kept` over."""
        device, old, self.layers = self.memory.device, self.memory[:kept], []
        self.memory = _allocate(pages * self.page_bytes, device).view(pages, self.page_bytes)
        self.memory[:kept] = old
        views = [
            self.memory[:, start : start + math.prod(shape) * dtype.itemsize].view(dtype).unflatten(1, shape)
            for start, (shape, dtype) in zip(self._starts, self._parts if pages else (), strict=False)
        ]
        self.layers = [Pages(*views[at : at + 2]) for at in range(0, len(views), 2)]

    def copy(self, source: int, target: int) -> None:
        self.memory[target].copy_(self.memory[source])


def _allocate(size: int, device: torch.device) -> Tensor:
    if not (size and traits_of(device).is_host):
        return torch.empty(size, dtype=torch.uint8, device=device)
    # Unlike the heap's, this memory counts only once it is written, and returns to the system when freed.
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Only some builds of Linux have huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
