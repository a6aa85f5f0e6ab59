"""Who attends to whom."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch


class Range(NamedTuple):
    """One row of a ranges tensor. Positions count up by one inside a range."""

    query_start: int
    query_end: int
    key_start: int
    key_end: int
    causal: int  # 1: a query sees no key at a later position
    query_position: int  # of the first query
    key_position: int  # of the first key

    @property
    def queries(self) -> slice:
        return slice(self.query_start, self.query_end)

    @property
    def keys(self) -> slice:
        return slice(self.key_start, self.key_end)

    @property
    def is_diagonal(self) -> bool:
        """Whether queries and keys are the same tokens."""
        lengths = self.query_end - self.query_start, self.key_end - self.key_start
        return lengths[0] == lengths[1] and self.query_position == self.key_position

    @property
    def reach(self) -> int:
        """The smallest window that hides no key."""
        return self.query_position + self.query_end - self.query_start - self.key_position


@dataclass(frozen=True)
class Settings:
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0


def document_ranges(
    bounds: torch.Tensor, *, chunk: int | None = None, two_way: Sequence[tuple[int, int]] = ()
) -> torch.Tensor:
    """Ranges in which each document attends causally to itself, or each `chunk` tokens of it do.

    `bounds` is [documents + 1], on the host: where each document starts, then the total length.
    Inside each run of `two_way`, given by its start and end, tokens see later ones too.
    """
    rows, edges, blocks = [], sorted({at for run in two_way for at in run}), set(two_way)
    for first, last in pairwise(bounds.tolist()):
        for start in range(first, last, chunk or max(last - first, 1)):
            end = min(start + chunk, last) if chunk else last
            for a, b in pairwise([start, *(at for at in edges if start < at < end), end]):
                rows.append(Range(a, b, a, b, (a, b) not in blocks, a - first, a - first))
                rows += [Range(a, b, start, a, 0, a - first, start - first)] if a > start else []
    return torch.tensor(rows, dtype=torch.int64).view(-1, len(Range._fields))
