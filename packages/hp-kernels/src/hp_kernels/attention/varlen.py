"""The backend that gives many ranges to CUDA's variable-length flash kernel at once.

It has never run on a GPU. The kernel takes the ranges' queries end to end, and their keys likewise.
It measures causality and windows as if each range's last query and last key stood at one position.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_kernels import _compat
from hp_kernels.attention import efficient, reference
from hp_kernels.attention.backend import AttentionOptions, QKVGrads, Saved
from hp_kernels.attention.ranges import AttentionRange
from hp_kernels.self_check import SelfCheck, random_tensors, require_close
from hp_mesh import to_device

# Ranges that share keys each get a copy. A launch has at most so many times the call's keys.
_COPIES = 2


class Launch(NamedTuple):
    """One call of the kernel, on ranges that share no query."""

    spans: tuple[AttentionRange, ...]
    queries: slice | Tensor
    keys: slice | Tensor
    cu_seqlens: tuple[Tensor, Tensor]  # int32 [ranges + 1], of the queries and of the keys
    max_seqlens: tuple[int, int]
    causal: bool
    window_left: int  # how far back a query sees, by the kernel's measure; -1: no limit

    @property
    def lengths(self) -> tuple[Tensor, Tensor, int, int]:
        return *self.cu_seqlens, *self.max_seqlens


@dataclass
class _Draft:
    """A launch that may still take more ranges."""

    causal: bool
    window_left: int
    spans: list[AttentionRange] = field(default_factory=list)
    keys: int = 0


def is_supported(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Return whether the kernel takes this call, and has passed its self-check."""
    if not takes(query.device, query.dtype, query.shape[2]) or options.softcap is not None or options.dropout:
        return False
    return value.shape[2] <= query.shape[2] and CHECKS[options.window is not None].passes(
        query.device, query.dtype, query.shape[1] // key.shape[1], query.shape[2], value.shape[2]
    )


def takes(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether the device has the kernel for this type and width."""
    return device.type == "cuda" and dtype.itemsize == 2 and not efficient.takes(device, dtype, head_dim)


def arrange(
    spans: Sequence[AttentionRange], keys: int, window: int | None, device: torch.device
) -> tuple[list[Launch], list[AttentionRange]]:
    """Return as many launches as ranges nest, and the ranges that the kernel cannot express."""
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
        window_left = window - 1 - gap if window is not None and (span.causal or window < span.reach) else -1
        for draft in drafts:
            fits = draft.spans[-1].query_end <= span.query_start and draft.keys + count <= _COPIES * keys
            if fits and (draft.causal, draft.window_left) == (span.causal, window_left):
                break
        else:
            drafts.append(draft := _Draft(bool(span.causal), window_left))
        draft.spans.append(span)
        draft.keys += count
    return [_launch(draft, device) for draft in sorted(drafts, key=lambda draft: not draft.causal)], left


def _inside_window(span: AttentionRange, window: int) -> AttentionRange:
    """Drop the keys that no query sees, and the queries that see no key, whose log-sum-exp would be +inf."""
    ahead = span.query_position - span.key_position
    hidden = max(ahead - window + 1, 0)
    seeing = window + span.key_end - span.key_start - 1 - ahead
    return span._replace(
        query_end=min(span.query_end, span.query_start + seeing),
        key_start=span.key_start + hidden,
        key_position=span.key_position + hidden,
    )


def _launch(draft: _Draft, device: torch.device) -> Launch:
    sent = partial(to_device, device=device)

    def rows(runs: list[slice]) -> slice | Tensor:
        if all(a.stop == b.start for a, b in pairwise(runs)):
            return slice(runs[0].start, runs[-1].stop)
        return sent(torch.cat([torch.arange(run.start, run.stop) for run in runs]))

    sides = [span.queries for span in draft.spans], [span.keys for span in draft.spans]
    queries, keys = ([run.stop - run.start for run in runs] for runs in sides)
    cu_query, cu_key = (sent(torch.tensor([0, *accumulate(n)], dtype=torch.int32)) for n in (queries, keys))
    # Both are upper bounds. At 1 the kernel takes a path for decoding, and it closes a window's open
    # side at the longest keys.
    max_seqlens = max(2, *queries), max(keys + queries if draft.window_left >= 0 else keys)
    lengths = (cu_query, cu_key), max_seqlens
    query_rows, key_rows = map(rows, sides)
    return Launch(tuple(draft.spans), query_rows, key_rows, *lengths, draft.causal, draft.window_left)


def forward(
    query: Tensor, key: Tensor, value: Tensor, launch: Launch, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    inputs = (_padded_like(tensor, query) for tensor in (query, key, value))
    out, lse, *_ = _compat.cuda_flash_forward(
        *inputs, *launch.lengths, 0.0, launch.causal, False, **_keywords(launch, options)
    )
    return out[..., : value.shape[-1]], lse.T


def backward(grad_out: Tensor, saved: Saved, launch: Launch, options: AttentionOptions) -> QKVGrads:
    query, key, value, out, lse = saved
    inputs = [_padded_like(tensor, query) for tensor in (grad_out, query, key, value, out)]
    no_dropout = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)
    dq, dk, dv = _compat.cuda_flash_backward(
        *inputs,
        lse.T.contiguous(),
        *launch.lengths,
        0.0,
        launch.causal,
        *no_dropout,
        **_keywords(launch, options),
    )
    return dq[..., : query.shape[-1]], dk[..., : key.shape[-1]], dv[..., : value.shape[-1]]


def _padded_like(tensor: Tensor, query: Tensor) -> Tensor:
    """Pad to the kernel's one head_dim, a multiple of 8. Latent attention's values are narrower."""
    missing = query.shape[-1] + -query.shape[-1] % 8 - tensor.shape[-1]
    return (F.pad(tensor, (0, missing)) if missing else tensor).to(query.dtype).contiguous()


def _keywords(launch: Launch, options: AttentionOptions) -> dict[str, Any]:
    right = 0 if launch.causal else -1
    return {"scale": options.scale, "window_size_left": launch.window_left, "window_size_right": right}


# The trial has documents of 1 token and of more than a kernel's block, a later part of one, and shared keys.
_TRIAL_RANGES = (
    AttentionRange(0, 1, 0, 1, 1, 0, 0),
    AttentionRange(1, 151, 1, 151, 1, 0, 0),
    AttentionRange(151, 170, 140, 170, 1, 11, 0),
    AttentionRange(20, 90, 0, 3, 0, 3, 0),
    AttentionRange(100, 101, 0, 40, 0, 40, 0),
    AttentionRange(110, 170, 10, 60, 0, 52, 0),
)


def _trial(
    window: int | None,
    device: torch.device,
    dtype: torch.dtype,
    group_size: int,
    head_dim: int,
    value_dim: int,
) -> None:
    options, heads = AttentionOptions(0.7 * head_dim**-0.5, window), 2 * group_size
    shapes = (170, heads, head_dim), (170, 2, head_dim), (170, 2, value_dim), (170, heads, value_dim)
    q, k, v, grad_output = random_tensors(shapes, device, dtype)

    def results(run_forward: Any, run_backward: Any, part: Launch | AttentionRange) -> tuple[Tensor, ...]:
        inputs = q[part.queries], k[part.keys], v[part.keys]
        out, lse = run_forward(*inputs, part, options)
        return out, lse, *run_backward(grad_output[part.queries], Saved(*inputs, out, lse), part, options)

    for launch in arrange(_TRIAL_RANGES, len(k), window, device)[0]:
        each = [results(reference.forward, reference.backward, span) for span in launch.spans]
        require_close("it", results(forward, backward, launch), map(torch.cat, zip(*each, strict=True)), 2e-2)


_OFF = "variable-length flash attention is off on {0}"
# The key says whether there is a sliding window. A fault in windows leaves the other layers on.
CHECKS = {
    False: SelfCheck(f"{_OFF}, which is slower", partial(_trial, None)),
    True: SelfCheck(f"{_OFF} for sliding windows, which is slower", partial(_trial, 9)),
}
