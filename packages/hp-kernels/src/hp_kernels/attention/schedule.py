"""The kernel calls for a ranges tensor. Every layer has the same ones, so they are worked out once."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from hp_kernels.attention import varlen
from hp_kernels.attention.joined import Joined, join, with_siblings
from hp_kernels.attention.ranges import AttentionRange, Table, spans_of
from hp_kernels.attention.varlen import Launch


class Writes(NamedTuple):
    """How the pieces' results reach the rows of one tensor."""

    first: tuple[bool, ...]  # for each piece, whether its rows are still unwritten
    complete: bool  # whether those first writes reach every row

    @property
    def once(self) -> bool:
        return all(self.first)


class Schedule(NamedTuple):
    pieces: tuple[Launch | Joined | AttentionRange, ...]
    queries: Writes
    keys: Writes


# A pipeline has many micro-batches under way.
@functools.lru_cache(256)
def schedule(
    table: Table,
    queries: int,
    keys: int,
    window: int | None,
    launch_on: torch.device | None,
    joining: bool = False,
) -> Schedule:
    """`launch_on` is the device, if its variable-length kernel is to be used."""
    spans = spans_of(table, queries, keys)
    launches, spans = varlen.arrange(spans, keys, window, launch_on) if launch_on else ([], spans)
    # The diagonal ranges tile the tokens, so with them first nothing needs zeroing.
    pieces: list[Launch | Joined | AttentionRange] = [*launches]
    spans = with_siblings(spans) if joining and window is None else spans
    single: Iterable[Joined | AttentionRange] = join(spans) if joining else spans
    pieces += sorted(single, key=lambda piece: isinstance(piece, AttentionRange) and not piece.is_diagonal)
    each = [(piece,) if isinstance(piece, AttentionRange) else piece.spans for piece in pieces]
    return Schedule(
        tuple(pieces),
        # Joined ranges have the same queries.
        _writes([[slice(*rows) for rows in {span[:2] for span in spans}] for spans in each], queries),
        _writes([[span.keys for span in spans] for spans in each], keys),
    )


def _writes(pieces: Sequence[Sequence[slice]], length: int) -> Writes:
    written, first, reached = bytearray(length), [], 0
    for runs in pieces:
        fresh = True
        for run in runs:
            fresh &= written.find(1, run.start, run.stop) < 0
            written[run] = b"\1" * (run.stop - run.start)
        first.append(fresh)
        reached += fresh * sum(run.stop - run.start for run in runs)
    return Writes(tuple(first), reached == length)
