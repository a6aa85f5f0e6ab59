"""Attention from matmuls, a block of queries at a time. It does everything, on any device."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels.attention.ranges import AttentionRange, Settings

# A CPU's block of scores stays in its cache, and small blocks skip most of what a causal mask hides.
_QUERIES_AT_ONCE = {True: 96, False: 256}
# Scores are in bits, since a CPU's exp2 takes half the time of its exp.
_BITS = 1 / math.log(2)


class _Block(NamedTuple):
    rows: slice
    columns: slice
    scores: Tensor  # masked, in bits
    slope: Tensor | None  # of the soft cap
    kept: Tensor | None  # dropout's factors


def forward(
    query: Tensor, key: Tensor, value: Tensor, span: AttentionRange, settings: Settings
) -> tuple[Tensor, Tensor]:
    """One range's output [queries, heads, width] and log-sum-exp [queries, heads], in fp32."""
    q, k, v = _grouped(key, query, key, value)
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    peaks, totals = q.new_zeros(2, *q.shape[:-1], 1)
    for rows, columns, scores, _, kept in _blocks(q, k, span, settings):
        peaks[:, rows] = peak = _finite(scores.amax(-1, keepdim=True))
        totals[:, rows] = scores.sub_(peak).exp2_().sum(-1, keepdim=True)
        out[:, rows] = torch.bmm(scores if kept is None else scores.mul_(kept), v[:, columns])
    # Only a query that sees no key has a total below 1.
    out, lse = _by_token(query, out.div_(totals.clamp_min(1)), peaks / _BITS + totals.log())
    return out, lse[..., 0]


def backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    span: AttentionRange,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor]:
    """One range's gradients. `out` and `lse` are those over all the keys that its queries see."""
    baseline = (d_out.float() * out).sum(-1, keepdim=True)
    q, k, v, d_out, baseline, lse = _grouped(
        key, query, key, value, d_out, baseline, _finite(lse * _BITS)[..., None]
    )
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (q, k, v))
    for rows, columns, scores, slope, kept in _blocks(q, k, span, settings):
        p, d_p = scores.sub_(lse[:, rows]).exp2_(), torch.bmm(d_out[:, rows], v[:, columns].mT)
        dv[:, columns].add_(torch.bmm((p if kept is None else p * kept).mT, d_out[:, rows]))
        d_scores = (d_p if kept is None else d_p.mul_(kept)).sub_(baseline[:, rows]).mul_(p)
        d_scores = d_scores if slope is None else d_scores.mul_(slope)
        torch.mul(torch.bmm(d_scores, k[:, columns]), settings.scale, out=dq[:, rows])
        dk[:, columns].add_(torch.bmm(d_scores.mT, q[:, rows]), alpha=settings.scale)
    return *_by_token(query, dq), dk.transpose(0, 1), dv.transpose(0, 1)  # type: ignore[return-value]


def probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    """exp(scores - lse), which is 0 and not NaN for a query that sees no key."""
    return (scores - _finite(lse)).exp()


def _finite(peaks: Tensor) -> Tensor:
    return peaks.clamp_min(torch.finfo(peaks.dtype).min)


def _grouped(key: Tensor, *tensors: Tensor) -> list[Tensor]:
    """[tokens, heads, width] as fp32 [key heads, tokens x the heads that share one, width]."""
    return [t.unflatten(1, (key.shape[1], -1)).transpose(0, 1).flatten(1, 2).float() for t in tensors]


def _by_token(query: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [t.unflatten(1, (len(query), -1)).transpose(0, 1).flatten(1, 2) for t in tensors]


def _blocks(q: Tensor, k: Tensor, span: AttentionRange, settings: Settings) -> Iterator[_Block]:
    ahead, queries, window = (
        span.query_position - span.key_position,
        span.query_end - span.query_start,
        settings.window,
    )
    heads, most = q.shape[1] // queries, _QUERIES_AT_ONCE[q.is_cpu]
    generator, nothing = None, q.new_empty(())
    if settings.dropout:
        seed = hash((settings.seed, span.query_start, span.key_start)) % 2**63
        generator = torch.Generator(q.device).manual_seed(seed)
    size = math.ceil(queries / math.ceil(queries / most))
    for start in range(0, queries, size):
        end = min(start + size, queries)
        first = 0 if window is None else max(0, start + ahead - window + 1)
        last = min(k.shape[1], end + ahead) if span.causal else k.shape[1]
        if first >= last:
            continue
        rows, slope, kept = slice(start * heads, end * heads), None, None
        factor = settings.scale / settings.softcap if settings.softcap else settings.scale * _BITS
        scores = torch.baddbmm(nothing, q[:, rows], k[:, first:last].mT, beta=0, alpha=factor)
        if settings.softcap:
            slope = 1 - scores.tanh_().square()
            scores *= settings.softcap * _BITS
        own = start + ahead - first  # the column at the first query's position
        if span.causal:
            _hide(scores, own, _triangle(most, heads, q.device, later=True))
        if window is not None:
            _hide(scores, own - window, _triangle(most, heads, q.device, later=False))
        if generator is not None:
            keep = 1 - settings.dropout
            kept = torch.empty_like(scores).bernoulli_(keep, generator=generator) / (keep or 1)
        yield _Block(rows, slice(first, last), scores, slope, kept)


def _hide(scores: Tensor, column: int, triangle: Tensor) -> None:
    """Add `triangle` from `column` on, as far as it meets the scores."""
    first, last = max(column, 0), min(column + triangle.shape[1], scores.shape[2])
    if first < last:
        scores[:, :, first:last].add_(triangle[: scores.shape[1], first - column : last - column])


@functools.cache
def _triangle(size: int, heads: int, device: torch.device, *, later: bool) -> Tensor:
    """[size x heads, size]: -inf in the columns after each query's own, or else in all the others."""
    hidden = torch.full((size, size), -torch.inf, device=device)
    return (hidden.triu(1) if later else hidden.tril()).repeat_interleave(heads, 0)
