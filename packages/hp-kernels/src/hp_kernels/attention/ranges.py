"""Ranges, which say which queries attend to which keys."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch


class AttentionRange(NamedTuple):
    """One row of a ranges tensor: a run of queries, and a run of keys that they see.

    Positions count up by one inside each run.
    """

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
    def sizes(self) -> tuple[int, int]:
        """Return the number of queries, and of keys."""
        return self.query_end - self.query_start, self.key_end - self.key_start

    @property
    def is_diagonal(self) -> bool:
        """Return whether the queries and the keys are the same tokens."""
        return self.sizes[0] == self.sizes[1] and self.query_position == self.key_position

    @property
    def reach(self) -> int:
        """Return the smallest window that hides no key."""
        return self.query_position + self.query_end - self.query_start - self.key_position


RangeTable = tuple[tuple[int, ...], ...]  # a ranges tensor's rows, in a form that can key a cache


def nonempty_ranges(table: RangeTable, queries: int, keys: int) -> list[AttentionRange]:
    """Return the ranges that have queries and keys, and refuse any that lies outside the tensors."""
    spans = [AttentionRange(*row) for row in table]
    for span in spans:
        if not (
            0 <= span.query_start <= span.query_end <= queries and 0 <= span.key_start <= span.key_end <= keys
        ):
            raise ValueError(f"{span} does not lie within {queries} queries and {keys} keys")
    return [span for span in spans if span.query_start < span.query_end and span.key_start < span.key_end]


def merge_siblings(spans: Sequence[AttentionRange], least_keys: int = 0) -> list[AttentionRange]:
    """Merge neighbouring queries that see all of the same run of keys. No window may hide any of those."""
    found, latest = list[AttentionRange](), dict[tuple[int, int], int]()
    for span in spans:
        if not span.causal and span.sizes[1] >= least_keys:
            index = latest.get(keys := (span.key_start, span.key_end))
            if index is not None and found[index].query_end == span.query_start:
                found[index] = found[index]._replace(query_end=span.query_end)
                continue
            latest[keys] = len(found)
        found.append(span)
    return found


def document_ranges(
    bounds: torch.Tensor,
    *,
    shared: torch.Tensor | None = None,
    chunk: int | None = None,
    two_way: Sequence[tuple[int, int]] = (),
) -> torch.Tensor:
    """Return ranges in which each document attends causally to itself, or each `chunk` tokens of it do.

    `bounds` is cu_seqlens, [documents + 1] on the host: where each document starts, then the total length.
    A document begins with the first `shared` [documents] tokens of the one before it, which are stored once.
    Inside each run of `two_way`, given by its start and end, attention is bidirectional.
    """
    rows, edges, blocks = [], sorted({at for run in two_way for at in run}), set(two_way)
    runs: list[tuple[int, int, int]] = []  # the last document's: first row, end row, first position
    offsets = [0] * (len(bounds) - 1) if shared is None else shared.tolist()
    for (first, last), offset in zip(pairwise(bounds.tolist()), offsets, strict=True):
        runs = [(start, min(end, start + offset - at), at) for start, end, at in runs if at < offset]
        if sum(end - start for start, end, _ in runs) != offset:
            raise ValueError(f"a document shares {offset} tokens, and the one before it has fewer")
        chunk_starts = range(first + -offset % chunk, last, chunk) if chunk else ()
        for a, b in pairwise(sorted({first, last, *chunk_starts, *(e for e in edges if first < e < last)})):
            position = offset + a - first
            lowest = position - position % chunk if chunk else 0
            rows.append(AttentionRange(a, b, a, b, (a, b) not in blocks, position, position))
            for start, end, at in (*runs, (first, a, offset)):
                if start + (hidden := max(lowest - at, 0)) < end:
                    rows.append(AttentionRange(a, b, start + hidden, end, 0, position, at + hidden))
        if runs and runs[-1][1] == first:
            first, _, offset = runs.pop()
        runs.append((first, last, offset))
    return torch.tensor(rows, dtype=torch.int64).view(-1, len(AttentionRange._fields))
