"""Packed documents as a forest of segments, and the layouts in which the kernels walk it.

The layouts are made on the host, and cached, since every stateful layer of a micro-batch uses the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_kernels.attention.ranges import AttentionRange, RangeTable, nonempty_ranges

_CACHED = 16


class Segment(NamedTuple):
    """A run of tokens that no document enters or leaves midway."""

    start: int
    end: int
    parent: int  # the segment whose final state this one starts from, or -1 at a document's start


Segments = tuple[Segment, ...]  # in the order of their tokens, so a parent comes before its children


def segments_of(ranges: Tensor, tokens: int) -> Segments:
    """Return the segments of the causal `document_ranges` of so many tokens."""
    return _segments(tuple(map(tuple, ranges.tolist())), tokens)


@lru_cache(_CACHED)
def _segments(table: RangeTable, tokens: int) -> Segments:
    spans = nonempty_ranges(table, tokens, tokens)
    own = sorted(span for span in spans if span.queries == span.keys)
    before = {span.query_start: span.key_end for span in spans if _ends_just_before(span)}
    tiled = [0, *(span.query_end for span in own)] == [*(span.query_start for span in own), tokens]
    if not tiled or any(not s.causal or (s.query_position and s.query_start not in before) for s in own):
        raise ValueError(f"a recurrence needs the causal ranges of whole documents over all {tokens} tokens")
    starts = {span.query_start for span in own}
    edges = sorted({*starts, *before.values(), tokens})
    ending_at = {end: index for index, end in enumerate(edges[1:])}
    return tuple(
        Segment(start, end, ending_at.get(before.get(start, 0) if start in starts else start, -1))
        for start, end in pairwise(edges)
    )


def _ends_just_before(span: AttentionRange) -> bool:
    return span.key_position + span.key_end - span.key_start == span.query_position


@dataclass(frozen=True)
class Gather:
    """A rearrangement of the tokens, with copies and zeros among them, and its way back."""

    rows: Tensor  # [slots] each slot's token, or the number of tokens for a zero
    slots: Tensor  # [tokens] the slot that has each token's result

    @classmethod
    def of(cls, rows: Tensor, results: Tensor, tokens: int, device: torch.device) -> "Gather":
        """Make a gather. `results` [slots] marks the one slot of each token whose result counts."""
        slots = torch.empty(tokens, dtype=torch.long, device="cpu")
        slots[rows[results]] = results.nonzero()[:, 0]
        return cls(rows.to(device, non_blocking=True), slots.to(device, non_blocking=True))

    def forward(self, x: Tensor) -> Tensor:
        """Return [slots, ...] of `x` [tokens, ...]."""
        return F.pad(x, [0] * (2 * x.ndim - 1) + [1]).index_select(0, self.rows)

    def back(self, x: Tensor) -> Tensor:
        """Return [tokens, ...] of `x` [slots, ...]."""
        return x.index_select(0, self.slots)


class Wave(NamedTuple):
    """The chunks that have equally many chunks before them, and so can be computed together."""

    size: int
    continued: int  # The first so many have chunks after them, and the others need no final state.
    parents: Tensor | None  # each one's place in the wave before, or None if that is its own place
    lengths: tuple[int, ...]


@dataclass(frozen=True)
class Chunks:
    """The segments in chunks, sorted into waves."""

    gather: Gather
    waves: list[Wave]


@lru_cache(_CACHED)
def chunks_of(segments: Segments, size: int | None, device: torch.device) -> Chunks:
    """Split each segment into chunks that zeros fill up to `size`. With None, each segment is one chunk."""
    chunks: list[Segment] = []
    depths: list[int] = []
    last_chunk = {-1: -1}
    for index, (start, end, parent) in enumerate(segments):
        parent = last_chunk[parent]
        for first in range(start, end, size or end - start):
            chunks.append(Segment(first, min(first + size, end) if size else end, parent))
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
            parent = last_chunk[index] = len(chunks) - 1
    continued = {chunk.parent for chunk in chunks}
    order = sorted(range(len(chunks)), key=lambda index: (depths[index], index not in continued))
    waves, places = list[Wave](), dict[int, int]()
    for _, group in groupby(order, depths.__getitem__):
        members = list(group)
        parents = [places[chunks[index].parent] for index in members] if waves else []
        in_place = not waves or parents == list(range(waves[-1].continued))
        waves.append(
            Wave(
                len(members),
                len(continued.intersection(members)),
                None if in_place else torch.tensor(parents, device="cpu").to(device, non_blocking=True),
                tuple(chunks[index].end - chunks[index].start for index in members),
            )
        )
        places = {index: place for place, index in enumerate(members)}
    tokens = segments[-1].end
    rows = _joined([range(chunks[index].start, chunks[index].end) for index in order], size, tokens)
    return Chunks(Gather.of(rows, rows < tokens, tokens, device), waves)


@lru_cache(_CACHED)
def with_halos(segments: Segments, halo: int, device: torch.device) -> Gather:
    """Put before each segment the `halo` tokens that precede it in its document, or zeros."""
    tokens, tails, rows, results = segments[-1].end, list[list[int]](), list[int](), list[bool]()
    for start, end, parent in segments:
        extended = [*(tails[parent] if parent >= 0 else [tokens] * halo), *range(start, end)]
        tails.append(extended[len(extended) - halo :])
        rows += extended
        results += [False] * halo + [True] * (end - start)
    return Gather.of(torch.tensor(rows, device="cpu"), torch.tensor(results, device="cpu"), tokens, device)


@lru_cache(_CACHED)
def whole_documents(segments: Segments, device: torch.device) -> tuple[Gather, list[int]]:
    """Give each document a copy of its shared prefix, and also return the documents' lengths."""
    paths: list[list[int]] = []
    for index, segment in enumerate(segments):
        paths.append([*(paths[segment.parent] if segment.parent >= 0 else ()), index])
    continued = {segment.parent for segment in segments}
    paths = [path for path in paths if path[-1] not in continued]
    order = [index for path in paths for index in path]
    runs = [range(segments[index].start, segments[index].end) for index in order]
    last_copy = {index: place for place, index in enumerate(order)}
    results = [last_copy[index] == place for place, index in enumerate(order) for _ in runs[place]]
    tokens = segments[-1].end
    gather = Gather.of(_joined(runs, None, tokens), torch.tensor(results, device="cpu"), tokens, device)
    return gather, [sum(segments[index].end - segments[index].start for index in path) for path in paths]


def _joined(runs: Sequence[range], size: int | None, padding: int) -> Tensor:
    rows = [row for run in runs for row in (*run, *[padding] * (size - len(run) if size else 0))]
    return torch.tensor(rows, device="cpu")
