"""A CPU backend that copies runs of keys with consecutive positions into one, which beats merging results."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels.attention import reference
from hp_kernels.attention.backend import AttentionOptions
from hp_kernels.attention.ranges import AttentionRange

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


def merge_siblings(spans: Sequence[AttentionRange]) -> list[AttentionRange]:
    """Merge neighbouring queries that see all of the same long run of keys. The layer must have no window."""
    found, latest = list[AttentionRange](), dict[tuple[int, int], int]()
    for span in spans:
        if not span.causal and span.key_end - span.key_start >= _LONG_RUN:
            index = latest.get(keys := (span.key_start, span.key_end))
            if index is not None and found[index].query_end == span.query_start:
                found[index] = found[index]._replace(query_end=span.query_end)
                continue
            latest[keys] = len(found)
        found.append(span)
    return found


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


def forward(
    query: Tensor, key: Tensor, value: Tensor, part: JoinedRanges, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    return reference.forward(query, key, value, part.whole, options)


def backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    part: JoinedRanges,
    options: AttentionOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    return reference.backward(grad_output, query, key, value, out, lse, part.whole, options)
