"""The schedule of backend calls for a ranges tensor. Every layer has the same, so it is worked out once.

On a CPU, runs of keys with consecutive positions are copied into one, which beats merging their results.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels.attention.launches import Launch, arrange
from hp_kernels.attention.ranges import AttentionRange, RangeTable, merge_siblings, nonempty_ranges

# With more queries, the flash kernel gains more than the merge costs.
_MOST_QUERIES = 1024
# So many keys are better read once for all their queries than copied for each document.
_LONG_RUN = 128


class JoinedRanges(NamedTuple):
    """Ranges with the same queries, whose keys together are one causal range."""

    spans: tuple[AttentionRange, ...]
    keys: Tensor  # the indices to gather
    whole: AttentionRange  # over the gathered keys

    @property
    def queries(self) -> slice:
        return self.whole.queries


def join(spans: Sequence[AttentionRange]) -> Iterator[JoinedRanges | AttentionRange]:
    """Join each causal range on the diagonal to the earlier runs that its queries see, and yield the rest."""
    for _, group in groupby(spans, key=lambda span: span[:2]):
        runs = sorted(group, key=lambda span: span.key_position)
        follow = all(
            not a.causal
            and a.key_position + a.key_end - a.key_start == b.key_position
            and a.query_position == b.query_position
            for a, b in pairwise(runs)
        )
        short = runs[0].query_end - runs[0].query_start <= _MOST_QUERIES
        if len(runs) > 1 and short and follow and runs[-1].causal and runs[-1].is_diagonal:
            keys = torch.cat([torch.arange(span.key_start, span.key_end) for span in runs])
            yield JoinedRanges(tuple(runs), keys, runs[0]._replace(key_start=0, key_end=len(keys), causal=1))
        else:
            yield from runs


Part = Launch | JoinedRanges | AttentionRange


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

    parts: tuple[Part, ...]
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
    pads: bool,
    joining: bool,
) -> Schedule:
    """Divide the ranges into parts. `launch_on` has a variable-length kernel, which perhaps `pads`."""
    spans = nonempty_ranges(table, queries, keys)
    launches, spans = arrange(spans, keys, window, launch_on, pads=pads) if launch_on else ([], spans)
    # The diagonal ranges tile the tokens, so with them first nothing needs zeroing.
    parts: list[Part] = [*launches]
    spans = merge_siblings(spans, _LONG_RUN) if joining and window is None else spans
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
