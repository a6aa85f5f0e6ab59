"""The schedule of backend calls for a ranges tensor. Every layer has the same, so it is worked out once."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from hp_kernels.attention import varlen
from hp_kernels.attention.joined import JoinedRanges, join, merge_siblings
from hp_kernels.attention.ranges import AttentionRange, RangeTable, nonempty_ranges
from hp_kernels.attention.varlen import Launch


class Writes(NamedTuple):
    """How the parts' results reach the rows of one tensor."""

    first: tuple[bool, ...]  # for each part, whether its rows are still unwritten
    complete: bool  # whether those first writes reach every row

    @property
    def once(self) -> bool:
        """Return whether no row is written twice, so that nothing has to be summed."""
        return all(self.first)


class Schedule(NamedTuple):
    """The parts of an attention call in their order, and how their results are put together."""

    parts: tuple[Launch | JoinedRanges | AttentionRange, ...]
    queries: Writes
    keys: Writes


# A pipeline has many micro-batches under way.
@functools.lru_cache(256)
def schedule(
    table: RangeTable,
    queries: int,
    keys: int,
    window: int | None,
    launch_on: torch.device | None,
    joining: bool = False,
) -> Schedule:
    """Divide the ranges into parts. `launch_on` is the device, if it has a variable-length kernel."""
    spans = nonempty_ranges(table, queries, keys)
    launches, spans = varlen.arrange(spans, keys, window, launch_on) if launch_on else ([], spans)
    # The diagonal ranges tile the tokens, so with them first nothing needs zeroing.
    parts: list[Launch | JoinedRanges | AttentionRange] = [*launches]
    spans = merge_siblings(spans) if joining and window is None else spans
    single: Iterable[JoinedRanges | AttentionRange] = join(spans) if joining else spans
    parts += sorted(single, key=lambda part: isinstance(part, AttentionRange) and not part.is_diagonal)
    each = [(part,) if isinstance(part, AttentionRange) else part.spans for part in parts]
    return Schedule(
        tuple(parts),
        # Joined ranges have the same queries.
        _writes([[slice(*rows) for rows in {span[:2] for span in spans}] for spans in each], queries),
        _writes([[span.keys for span in spans] for spans in each], keys),
    )


def _writes(parts: Sequence[Sequence[slice]], length: int) -> Writes:
    written, first, reached = bytearray(length), [], 0
    for runs in parts:
        fresh = True
        for run in runs:
            fresh &= written.find(1, run.start, run.stop) < 0
            written[run] = b"\1" * (run.stop - run.start)
        first.append(fresh)
        if fresh:
            reached += sum(run.stop - run.start for run in runs)
    return Writes(tuple(first), reached == length)
