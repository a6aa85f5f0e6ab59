"""Ranges gathered into launches of a variable-length kernel, which takes their tokens end to end.

Such a kernel's causal mask hangs from each sequence's last query and last key, and so does its window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hp_kernels.attention import reference
from hp_kernels.attention.backend import AttentionOptions, Saved
from hp_kernels.attention.ranges import AttentionRange, merge_siblings
from hp_kernels.self_check import SelfCheck, random_tensors, require_close
from hp_mesh import to_device

# Ranges that share keys each get a copy. A launch has at most so many times the call's keys.
_COPIES = 2
# Where a kernel pads each sequence to the longest, that may make so many times the tokens, or so many rows.
_PADDING, _FREE_ROWS = 3, 1 << 14
_TOLERANCES = {2: 2e-2, 4: 1e-4}  # of the trial, by a number's bytes

# "reversed" is the far edge of a window over earlier keys: with the tokens backwards, that is a causal mask.
Mask = Literal["causal", "full", "reversed"]
_MASKS: tuple[Mask, ...] = ("causal", "full", "reversed")


class Launch(NamedTuple):
    """One call of a kernel, on ranges that share no query."""

    spans: tuple[AttentionRange, ...]
    queries: slice | Tensor
    keys: slice | Tensor
    lengths: tuple[Tensor, Tensor, int, int]  # int32 cu_seqlens of queries and keys, then the longest of each
    causal: bool
    window: int | None  # Only sequences with as many queries as keys have one.
    padded: Tensor | None  # [2, queries] each one's sequence and place in it, for a kernel that pads


@dataclass
class _Draft:
    """A launch that may still take more ranges."""

    mask: Mask
    spans: list[AttentionRange] = field(default_factory=list)
    keys: int = 0


def arrange(
    spans: Sequence[AttentionRange], keys: int, window: int | None, device: torch.device, *, pads: bool
) -> tuple[list[Launch], list[AttentionRange]]:
    """Return as many launches as ranges nest, and the ranges that no launch can express."""
    pieces: dict[Mask | None, list[AttentionRange]] = {mask: [] for mask in (*_MASKS, None)}
    for whole in sorted(spans):
        for own, span in _pieces(whole, window):
            pieces[own] += [span] if min(span.sizes) > 0 else []
    pieces["full"] = merge_siblings(sorted(pieces["full"]))
    drafts = list[_Draft]()
    for mask in _MASKS:
        for span in sorted(pieces[mask]):
            for draft in drafts:
                fits = draft.keys + span.sizes[1] <= _COPIES * keys
                if fits and draft.mask == mask and draft.spans[-1].query_end <= span.query_start:
                    break
            else:
                drafts.append(draft := _Draft(mask))
            draft.spans.append(span)
            draft.keys += span.sizes[1]
    launches = [
        _launch(some, draft.mask, window if draft.mask == "causal" else None, device, pads)
        for draft in drafts
        for some in (_by_length(draft.spans) if pads else [draft.spans])
    ]
    return launches, pieces[None]


def _pieces(span: AttentionRange, window: int | None) -> Iterator[tuple[Mask | None, AttentionRange]]:
    """Cut a range into pieces that each have one mask. Some may be empty."""
    (queries, keys), ahead = span.sizes, span.query_position - span.key_position
    if span.causal and (ahead != keys - queries or ahead < 0):
        yield None, span
    elif window is None or (span.reach <= window and not (span.causal and ahead)):
        yield "causal" if span.causal else "full", span
    elif span.causal:
        # The memory-efficient kernel's backward misplaces a window unless queries and keys are as many.
        own = span.key_start + ahead
        yield "causal", span._replace(key_start=own, key_position=span.query_position)
        yield from _pieces(span._replace(key_end=own, causal=0), window)
    else:
        # The first queries may see every key. From there on each sees one fewer, until none is left.
        edge = span.query_start + max(window - 1 - ahead, 0)
        start = span.key_start + max(ahead - window + 1, 0)
        end = min(span.query_end, edge + span.key_end - start)
        yield "full", span._replace(query_end=min(edge, span.query_end))
        yield "reversed", span._replace(query_start=edge, query_end=end, key_start=start)


def _by_length(spans: list[AttentionRange]) -> Iterator[list[AttentionRange]]:
    """Keep many short ranges from being padded to a long one's length."""
    most = max(_PADDING * sum(max(span.sizes) for span in spans), _FREE_ROWS)
    left = sorted(spans, key=lambda span: -max(span.sizes))
    while left:
        count = most // max(left[0].sizes)
        yield sorted(left[:count])
        left = left[count:]


def _launch(
    spans: list[AttentionRange], mask: Mask, window: int | None, device: torch.device, pads: bool
) -> Launch:
    def rows(runs: list[slice]) -> slice | Tensor:
        if mask != "reversed" and all(a.stop == b.start for a, b in pairwise(runs)):
            return slice(runs[0].start, runs[-1].stop)
        each = [torch.arange(run.start, run.stop) for run in runs]
        return to_device(torch.cat([own.flip(0) for own in each] if mask == "reversed" else each), device)

    queries, keys = zip(*(span.sizes for span in spans), strict=True)
    cu_query, cu_key = (torch.tensor([0, *accumulate(n)], dtype=torch.int32) for n in (queries, keys))
    padded = None
    if pads:
        sequences = torch.repeat_interleave(torch.tensor(queries))
        places = torch.arange(sum(queries)) - cu_query[sequences]
        padded = to_device(torch.stack([sequences, places]).int(), device)
    return Launch(
        tuple(spans),
        rows([span.queries for span in spans]),
        rows([span.keys for span in spans]),
        (to_device(cu_query, device), to_device(cu_key, device), max(queries), max(keys)),
        mask != "full",
        window if window and window < max(keys) else None,
        padded,
    )


TRIAL_WINDOW = 9
# The trial has documents of 1 token and of more than a kernel's block, a later part of one, and shared keys.
_TRIAL_RANGES = (
    AttentionRange(0, 1, 0, 1, 1, 0, 0),
    AttentionRange(1, 151, 1, 151, 1, 0, 0),
    AttentionRange(151, 170, 140, 170, 1, 11, 0),
    AttentionRange(20, 90, 0, 3, 0, 3, 0),
    AttentionRange(100, 101, 0, 40, 0, 40, 0),
    AttentionRange(110, 170, 10, 60, 0, 52, 0),
)


def checks_of(kernel: Any, name: str) -> dict[bool, SelfCheck]:
    """Return a backend's checks, by whether a layer has a window. A fault there leaves the others on."""
    return {
        bool(window): SelfCheck(
            f"{name} is off on {{0}}{where}, which is slower", partial(try_kernel, kernel, window)
        )
        for window, where in ((None, ""), (TRIAL_WINDOW, " for sliding windows"))
    }


def try_kernel(
    kernel: Any,
    window: int | None,
    device: torch.device,
    dtype: torch.dtype,
    group_size: int,
    head_dim: int,
    value_dim: int,
) -> None:
    """Run a backend on launches of every kind, and raise if its results differ from the reference's."""
    scale, heads = 0.7 * head_dim**-0.5, 2 * group_size
    shapes = (170, heads, head_dim), (170, 2, head_dim), (170, 2, value_dim), (170, heads, value_dim)
    q, k, v, grad_output = random_tensors(shapes, device, dtype)

    def results(backend: Any, part: object, window: int | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        (query, key, value, slope), options = tensors, AttentionOptions(scale, window)
        out, lse = backend.forward(query, key, value, part, options)
        return out, lse, *backend.backward(slope, Saved(query, key, value, out, lse), part, options)

    for launch in arrange(_TRIAL_RANGES, len(k), window, device, pads=kernel.PADS)[0]:
        tensors = q[launch.queries], k[launch.keys], v[launch.keys], grad_output[launch.queries]
        queries, keys = zip(*(span.sizes for span in launch.spans), strict=True)
        parts = (one.split(n) for one, n in zip(tensors, (queries, keys, keys, queries), strict=True))
        each = [
            results(reference, AttentionRange(0, n, 0, m, launch.causal, m - n, 0), launch.window, *own)
            for n, m, *own in zip(queries, keys, *parts, strict=True)
        ]
        expected = map(torch.cat, zip(*each, strict=True))
        require_close("it", results(kernel, launch, window, *tensors), expected, _TOLERANCES[dtype.itemsize])
