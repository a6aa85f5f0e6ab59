"""All that a decoding step reads from the host, in one buffer at a fixed place, which one copy fills."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hp_kernels import PageTable, noise_size
from hp_mesh import traits_of

_PAGE_NUMBERS = 1 << 15  # room for the rows' pages, at first


class Row(NamedTuple):
    """A sequence's next token, which follows the `start` tokens in its `pages`."""

    token: int
    start: int
    shift: int  # as in `Chunk`
    pages: "array[int]"
    settings: np.ndarray | float  # for `choose_tokens`


class Views(NamedTuple):
    """The buffer's parts, for one size of batch."""

    embedded: Tensor  # the tokens' embeddings if the host looks them up, as bytes
    numbers: Tensor  # [4, rows]: the tokens, the model's positions, and the table's positions and starts
    settings: Tensor
    pages: Tensor

    def table(self, longest: int | None) -> PageTable:
        return PageTable(self.numbers[2], self.numbers[3], self.pages, longest)


_FILLER = Row(0, 0, 0, array("i", [0]), 0.0)


class StepInputs:
    """`embedding` is the model's, if its weight is kept on the host to spare an accelerator's memory."""

    def __init__(self, device: torch.device, vocabulary: int, embedding: nn.Embedding | None) -> None:
        self._device, self._traits, self._embedding = device, traits_of(device), embedding
        embedded = embedding.weight[0].nbytes // 4 if embedding else 0
        self._widths = embedded, 4, 2 + noise_size(vocabulary)
        self.buffer = self._staged = torch.empty(0, device=device)

    def make_room(self, most_rows: int, rows: Sequence[Row]) -> bool:
        """Return whether the buffer had to move, to hold these rows in a batch of any size."""
        fixed, pages = most_rows * sum(self._widths), most_rows + sum(len(row.pages) for row in rows)
        if fixed + pages <= len(self.buffer):
            return False
        length = fixed + max(2 * pages, _PAGE_NUMBERS)
        self._staged = torch.zeros(length, dtype=torch.int32, device="cpu")
        self.buffer = (
            self._staged if self._traits.is_host else torch.zeros_like(self._staged, device=self._device)
        )
        self._staged = self._staged.pin_memory() if self._traits.pins_memory else self._staged
        return True

    def views(self, size: int) -> Views:
        ends = list(accumulate(size * width for width in self._widths))
        embedded, numbers, settings, pages = self.buffer.tensor_split(ends)
        return Views(embedded, numbers.view(4, size), settings.view(torch.float32).view(size, -1), pages)

    def upload(self, size: int, rows: Sequence[Row]) -> None:
        """Fill the buffer for `size` rows. The last upload must have ended, as it has after a step."""
        tokens, starts, shifts, pages, settings = zip(*rows, *[_FILLER] * (size - len(rows)), strict=True)
        *firsts, count = accumulate(map(len, pages), initial=0)
        (first, second, third), staged = (
            accumulate(size * width for width in self._widths),
            self._staged.numpy(),
        )
        if self._embedding:
            self._staged[:first] = (
                self._embedding(torch.tensor(tokens, device="cpu")).flatten().view(torch.int32)
            )
        staged[first:second] = [*tokens, *map(sum, zip(starts, shifts, strict=True)), *starts, *firsts]
        for place, own in zip(staged[second:third].view(np.float32).reshape(size, -1), settings, strict=True):
            place[:] = own
        staged[third : third + count] = np.frombuffer(b"".join(pages), np.int32)
        if self._staged is not self.buffer:
            used = slice(third + count)
            self.buffer[used].copy_(self._staged[used], non_blocking=self._traits.pins_memory)

    def wait(self) -> None:
        """Wait for the last upload, so that another may follow within one step."""
        if self._traits.pins_memory:
            torch.cuda.current_stream(self._device).synchronize()
