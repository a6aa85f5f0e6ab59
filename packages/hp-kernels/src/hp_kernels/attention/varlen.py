"""Many ranges in one launch of CUDA's variable-length flash kernel. This has never run on a GPU.

The kernel takes the ranges' queries end to end, and their keys likewise. It measures causality and
windows as if each range's last query and last key stood at one position.
"""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_kernels.attention import reference
from hp_kernels.attention.ranges import AttentionRange, Settings

aten = torch.ops.aten
# Ranges that share keys each get a copy. A launch has at most so many times the call's keys.
_COPIES = 2


class Launch(NamedTuple):
    """Ranges that share no query."""

    spans: tuple[AttentionRange, ...]
    queries: slice | Tensor
    keys: slice | Tensor
    bounds: tuple[Tensor, Tensor]  # int32 [ranges + 1], of the queries and of the keys
    longest: tuple[int, int]
    causal: bool
    back: int  # how far back a query sees, by the kernel's measure; -1: no limit


@dataclass
class _Draft:
    causal: bool
    back: int
    spans: list[AttentionRange] = field(default_factory=list)
    keys: int = 0


def serves(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> bool:
    if not _has_kernel(query) or settings.softcap is not None or settings.dropout:
        return False
    sizes = query.shape[1], key.shape[1], query.shape[2], value.shape[2]
    return value.shape[2] <= query.shape[2] and _agrees_with_plain(
        query.device, query.dtype, *sizes, settings.window is not None
    )


def _has_kernel(query: Tensor) -> bool:
    return query.is_cuda and query.dtype.itemsize == 2


def arrange(
    spans: Sequence[AttentionRange], keys: int, window: int | None, device: torch.device
) -> tuple[list[Launch], list[AttentionRange]]:
    """As many launches as ranges nest, and the ranges that the kernel cannot express."""
    drafts, left = list[_Draft](), list[AttentionRange]()
    for whole in sorted(spans):
        span = whole if whole.causal or window is None else _inside_window(whole, window)
        queries, count = span.query_end - span.query_start, span.key_end - span.key_start
        if min(queries, count) <= 0:
            continue
        gap = span.reach - count  # from the last key's position to the last query's
        if span.causal and (gap or queries > count):
            left.append(span)
            continue
        back = window - 1 - gap if window is not None and (span.causal or window < span.reach) else -1
        for draft in drafts:
            fits = draft.spans[-1].query_end <= span.query_start and draft.keys + count <= _COPIES * keys
            if fits and (draft.causal, draft.back) == (span.causal, back):
                break
        else:
            drafts.append(draft := _Draft(bool(span.causal), back))
        draft.spans.append(span)
        draft.keys += count
    return [_launch(draft, device) for draft in sorted(drafts, key=lambda draft: not draft.causal)], left


def _inside_window(span: AttentionRange, window: int) -> AttentionRange:
    """Less the keys that no query sees, and the queries that see no key, whose log-sum-exp would be +inf."""
    ahead = span.query_position - span.key_position
    hidden = max(ahead - window + 1, 0)
    seeing = window + span.key_end - span.key_start - 1 - ahead
    return span._replace(
        query_end=min(span.query_end, span.query_start + seeing),
        key_start=span.key_start + hidden,
        key_position=span.key_position + hidden,
    )


def _launch(draft: _Draft, device: torch.device) -> Launch:
    def sent(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    def rows(runs: list[slice]) -> slice | Tensor:
        if all(a.stop == b.start for a, b in pairwise(runs)):
            return slice(runs[0].start, runs[-1].stop)
        return sent(torch.cat([torch.arange(run.start, run.stop) for run in runs]))

    sides = [span.queries for span in draft.spans], [span.keys for span in draft.spans]
    queries, keys = ([run.stop - run.start for run in runs] for runs in sides)
    bounds = [sent(torch.tensor([0, *accumulate(sizes)], dtype=torch.int32)) for sizes in (queries, keys)]
    # Both are upper bounds. At 1 the kernel takes a path for decoding, and it closes a window's open
    # side at the longest keys.
    longest = max(2, *queries), max(keys + queries if draft.back >= 0 else keys)
    return Launch(
        tuple(draft.spans),
        rows(sides[0]),
        rows(sides[1]),
        (bounds[0], bounds[1]),
        longest,
        draft.causal,
        draft.back,
    )


def forward(
    query: Tensor, key: Tensor, value: Tensor, launch: Launch, settings: Settings
) -> tuple[Tensor, Tensor]:
    """As the plain kernel's, for the launch's queries and keys."""
    inputs = (_as_wide(tensor, query) for tensor in (query, key, value))
    out, lse, *_ = aten._flash_attention_forward(
        *inputs, *launch.bounds, *launch.longest, 0.0, launch.causal, False, **_options(launch, settings)
    )
    return out[..., : value.shape[-1]], lse.T


def backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    launch: Launch,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = [*(_as_wide(tensor, query) for tensor in (d_out, query, key, value, out)), lse.T.contiguous()]
    no_dropout = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)
    dq, dk, dv = aten._flash_attention_backward(
        *inputs,
        *launch.bounds,
        *launch.longest,
        0.0,
        launch.causal,
        *no_dropout,
        **_options(launch, settings),
    )
    return dq, dk, dv[..., : value.shape[-1]]


def _as_wide(tensor: Tensor, query: Tensor) -> Tensor:
    """Latent attention's values are narrower than its queries, and the kernel has one width."""
    missing = query.shape[-1] - tensor.shape[-1]
    return (F.pad(tensor, (0, missing)) if missing else tensor).to(query.dtype).contiguous()


def _options(launch: Launch, settings: Settings) -> dict[str, Any]:
    right = 0 if launch.causal else -1
    return {"scale": settings.scale, "window_size_left": launch.back, "window_size_right": right}


# Documents of 1 token and of more than a kernel's block, a later part of one, and shared earlier keys.
_CHECKED = (
    AttentionRange(0, 1, 0, 1, 1, 0, 0),
    AttentionRange(1, 151, 1, 151, 1, 0, 0),
    AttentionRange(151, 170, 140, 170, 1, 11, 0),
    AttentionRange(20, 90, 0, 3, 0, 3, 0),
    AttentionRange(100, 101, 0, 40, 0, 40, 0),
    AttentionRange(110, 170, 10, 60, 0, 52, 0),
)


@functools.cache
def _agrees_with_plain(
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    width: int,
    value_width: int,
    windowed: bool,
) -> bool:
    generator, settings = (
        torch.Generator().manual_seed(0),
        Settings(0.7 * width**-0.5, 9 if windowed else None),
    )
    shapes = (heads, width), (key_heads, width), (key_heads, value_width), (heads, value_width)
    q, k, v, d_out = (torch.randn(170, *shape, generator=generator).to(device, dtype) for shape in shapes)

    def results(kernel: Any, piece: Launch | AttentionRange) -> tuple[Tensor, ...]:
        inputs = q[piece.queries], k[piece.keys], v[piece.keys]
        out, lse = kernel[0](*inputs, piece, settings)
        return out, lse, *kernel[1](d_out[piece.queries], *inputs, out, lse, piece, settings)

    def agrees(launch: Launch) -> bool:
        each = [results((reference.forward, reference.backward), span) for span in launch.spans]
        pairs = zip(
            results((forward, backward), launch), map(torch.cat, zip(*each, strict=True)), strict=True
        )
        return all((found - expected).norm() <= 2e-2 * expected.norm() for found, expected in pairs)

    try:
        if all(map(agrees, arrange(_CHECKED, len(k), settings.window, device)[0])):
            return True
        problem = "it gives other results than plain attention"
    except (RuntimeError, TypeError) as error:
        problem = str(error).partition("\n")[0]
    where = f"on {device}{' for sliding windows' if windowed else ''}"
    warnings.warn(f"variable-length flash attention is off {where}, which is slower: {problem}", stacklevel=1)
    return False
