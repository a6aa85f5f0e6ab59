"""Attention in plain torch, on a block of queries at a time. It takes every option, on any device."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels.attention.backend import AttentionOptions, QKVGrads, Saved
from hp_kernels.attention.ranges import AttentionRange
from hp_kernels.self_check import random_tensors, require_close

# A CPU's block of scores stays in its cache, and small blocks skip most of what a causal mask hides.
_CPU_BLOCK_QUERIES, _BLOCK_QUERIES = 96, 256
# Scores are multiplied by this, since a CPU's exp2 takes half the time of its exp.
_LOG2_E = 1 / math.log(2)
# From here on, a log-sum-exp in fp32 is too coarse to give the probabilities back.
_LARGE_LSE = 128


class _Block(NamedTuple):
    """The scores of a block of queries (rows) for the keys that any of them sees (columns)."""

    rows: slice
    columns: slice
    scores: Tensor  # masked, and times log2(e)
    cap_derivative: Tensor | None
    dropout_mask: Tensor | None  # already divided by the probability of keeping


def is_plain(query: Tensor, value: Tensor, span: AttentionRange, options: AttentionOptions) -> bool:
    """Return whether a range is full or causal attention and nothing more, as torch's own kernels take it."""
    if options.softcap is not None or options.dropout or query.shape[-1] != value.shape[-1]:
        return False
    return not (span.causal and not span.is_diagonal) and (options.window or span.reach) >= span.reach


def try_backend(
    its_forward: Callable[..., tuple[Tensor, ...]],
    its_backward: Callable[..., tuple[Tensor, ...]],
    causal: bool,
    device: torch.device,
    dtype: torch.dtype,
    group_size: int,
    head_dim: int,
) -> None:
    """Run a backend on one plain range, and raise if its results differ from this module's."""
    queries, keys = 37, 37 if causal else 53
    of_queries, of_keys = (queries, 2 * group_size, head_dim), (keys, 2, head_dim)
    q, k, v, grad_output = random_tensors((of_queries, of_keys, of_keys, of_queries), device, dtype)
    case = AttentionRange(0, queries, 0, keys, causal, 0, 0), AttentionOptions(scale=0.7 * head_dim**-0.5)
    out, lse = forward(q, k, v, *case)
    saved = Saved(q, k, v, out, lse)
    expected = (out, lse, *backward(grad_output, saved, *case))
    found = (*its_forward(q, k, v, *case), *its_backward(grad_output, saved, *case))
    require_close("it", found, expected, 1e-4 if q.is_cpu else 2e-2)


def forward(
    query: Tensor, key: Tensor, value: Tensor, span: AttentionRange, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Return one range's output [queries, heads, head_dim] and log-sum-exp [queries, heads], in fp32."""
    q, k, v = _grouped(key, query, key, value)
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    maxima, totals = q.new_zeros(2, *q.shape[:-1], 1)
    for rows, columns, scores, _, dropout_mask in _blocks(q, k, span, options):
        maxima[:, rows] = maximum = _finite(scores.amax(-1, keepdim=True))
        totals[:, rows] = scores.sub_(maximum).exp2_().sum(-1, keepdim=True)
        out[:, rows] = torch.bmm(scores if dropout_mask is None else scores.mul_(dropout_mask), v[:, columns])
    # Only a query that sees no key has a total below 1.
    out, lse = _by_token(query, out.div_(totals.clamp_min(1)), maxima / _LOG2_E + totals.log())
    return out, lse[..., 0]


def backward(grad_out: Tensor, saved: Saved, span: AttentionRange, options: AttentionOptions) -> QKVGrads:
    """Return one range's gradients of query, key and value."""
    query, key, value, out, lse = saved
    delta = (grad_out.float() * out).sum(-1, keepdim=True)
    q, k, v, grad_out, delta, lse = _grouped(key, query, key, value, grad_out, delta, lse[..., None])
    # Looking would make the host wait for an accelerator.
    large = not lse.is_cpu or bool((lse.nan_to_num(neginf=0).abs() > _LARGE_LSE).any())
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (q, k, v))
    for rows, columns, scores, cap_derivative, dropout_mask in _blocks(q, k, span, options):
        own = lse[:, rows]
        p = _renormalized(scores, own) if large else scores.sub_(_finite(own * _LOG2_E)).exp2_()
        d_p = torch.bmm(grad_out[:, rows], v[:, columns].mT)
        dv[:, columns].add_(
            torch.bmm((p if dropout_mask is None else p * dropout_mask).mT, grad_out[:, rows])
        )
        d_scores = (d_p if dropout_mask is None else d_p.mul_(dropout_mask)).sub_(delta[:, rows]).mul_(p)
        d_scores = d_scores if cap_derivative is None else d_scores.mul_(cap_derivative)
        torch.mul(torch.bmm(d_scores, k[:, columns]), options.scale, out=dq[:, rows])
        dk[:, columns].add_(torch.bmm(d_scores.mT, q[:, rows]), alpha=options.scale)
    return *_by_token(query, dq), dk.transpose(0, 1), dv.transpose(0, 1)  # type: ignore[return-value]


def probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    """Return exp(scores - lse), which is 0 and not NaN for a query that sees no key."""
    return (scores - _finite(lse)).exp()


def _renormalized(scores: Tensor, lse: Tensor) -> Tensor:
    """Turn scores into probabilities by the forward's own steps, so that a large term's rounding cancels."""
    maximum = _finite(scores.amax(-1, keepdim=True))
    total = scores.sub_(maximum).exp2_().sum(-1, keepdim=True)
    return scores.mul_(probabilities(maximum / _LOG2_E + total.log(), lse) / total.clamp_min(1))


def _finite(maxima: Tensor) -> Tensor:
    return maxima.clamp_min(torch.finfo(maxima.dtype).min)


def _grouped(key: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Turn [tokens, heads, head_dim] into fp32 [key heads, tokens x the heads that share one, head_dim]."""
    return [t.unflatten(1, (key.shape[1], -1)).transpose(0, 1).flatten(1, 2).float() for t in tensors]


def _by_token(query: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [t.unflatten(1, (len(query), -1)).transpose(0, 1).flatten(1, 2) for t in tensors]


def _blocks(q: Tensor, k: Tensor, span: AttentionRange, options: AttentionOptions) -> Iterator[_Block]:
    ahead = span.query_position - span.key_position
    queries, window = span.query_end - span.query_start, options.window
    heads, most = q.shape[1] // queries, _CPU_BLOCK_QUERIES if q.is_cpu else _BLOCK_QUERIES
    generator, nothing = None, q.new_empty(())
    if options.dropout:
        seed = hash((options.seed, span.query_start, span.key_start)) % 2**63
        generator = torch.Generator(q.device).manual_seed(seed)
    size = math.ceil(queries / math.ceil(queries / most))
    for start in range(0, queries, size):
        end = min(start + size, queries)
        first = 0 if window is None else max(0, start + ahead - window + 1)
        last = min(k.shape[1], end + ahead) if span.causal else k.shape[1]
        if first >= last:
            continue
        rows, cap_derivative, dropout_mask = slice(start * heads, end * heads), None, None
        factor = options.scale / options.softcap if options.softcap else options.scale * _LOG2_E
        scores = torch.baddbmm(nothing, q[:, rows], k[:, first:last].mT, beta=0, alpha=factor)
        if options.softcap:
            cap_derivative = 1 - scores.tanh_().square()
            scores *= options.softcap * _LOG2_E
        own = start + ahead - first  # the column at the first query's position
        if span.causal:
            _hide(scores, own, _triangle(most, heads, q.device, later=True))
        if window is not None:
            _hide(scores, own - window, _triangle(most, heads, q.device, later=False))
        if generator is not None:
            keep = 1 - options.dropout
            dropout_mask = torch.empty_like(scores).bernoulli_(keep, generator=generator) / (keep or 1)
        yield _Block(rows, slice(first, last), scores, cap_derivative, dropout_mask)


def _hide(scores: Tensor, column: int, triangle: Tensor) -> None:
    """Add `triangle` from `column` on, as far as it meets the scores."""
    first, last = max(column, 0), min(column + triangle.shape[1], scores.shape[2])
    if first < last:
        scores[:, :, first:last].add_(triangle[: scores.shape[1], first - column : last - column])


@functools.cache
def _triangle(size: int, heads: int, device: torch.device, *, later: bool) -> Tensor:
    """Return a mask [size x heads, size] with -inf after each query's own column, or else in all others."""
    hidden = torch.full((size, size), -torch.inf, device=device)
    return (hidden.triu(1) if later else hidden.tril()).repeat_interleave(heads, 0)
