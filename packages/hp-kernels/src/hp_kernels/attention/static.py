"""Documents whose bounds lie on the device, so that one CUDA graph attends over any lengths."""

from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from hp_kernels.attention.launches import Launch
from hp_kernels.attention.ranges import AttentionRange, RangeTable
from hp_kernels.attention.schedule import Schedule, Writes


class StaticDocuments:
    """Causal documents end to end, which fill `tokens` and of which none is longer than `longest`.

    Attributes:
        bounds: Where each document starts, then the length, in int32 on the device. Some may be empty.
        ranges: What `attend` takes for them while this object lives. Only flash attention on CUDA can.
    """

    def __init__(self, bounds: Tensor, tokens: int, longest: int) -> None:
        self.bounds, self._longest = bounds, longest
        self._whole = AttentionRange(0, tokens, 0, tokens, 1, 0, 0)
        # A number in the table reaches compiled blocks, and autograd's thread, without a new argument.
        _ALIVE[number := -next(_NUMBERS)] = self
        self.ranges = torch.tensor([self._whole._replace(causal=number)], device="cpu")

    @staticmethod
    def named_in(table: RangeTable) -> "StaticDocuments | None":
        """Return those that a table of ranges stands for, if any."""
        number = AttentionRange(*table[0]).causal if table else 0
        return _ALIVE[number] if number < 0 else None

    def schedule(self, window: int | None) -> Schedule:
        rows, longest, once = self._whole.queries, self._longest, Writes((True,), True)
        lengths, window = (
            (self.bounds, self.bounds, longest, longest),
            window if (window or 0) < longest else None,
        )
        return Schedule((Launch((self._whole,), rows, rows, lengths, True, window, None),), once, once)


_ALIVE, _NUMBERS = WeakValueDictionary[int, StaticDocuments](), count(1)
