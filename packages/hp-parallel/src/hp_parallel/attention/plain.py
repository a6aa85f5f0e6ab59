"""Attention from matmuls, a block of queries at a time. It does everything, on any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hp_parallel.attention.ranges import Range, Settings

_QUERIES_AT_ONCE = 256


def forward(
    query: Tensor, key: Tensor, value: Tensor, span: Range, settings: Settings
) -> tuple[Tensor, Tensor]:
    """One range's output [queries, heads, width] and log-sum-exp [queries, heads], in fp32."""
    q, k, v = _grouped(key, query, key, value)
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = q.new_full(q.shape[:-1], -torch.inf)
    for rows, columns, scores, _, kept in _blocks(q, k, span, settings):
        lse[:, :, rows] = scores.logsumexp(-1)
        out[:, :, rows] = (probabilities(scores, lse[:, :, rows, None]) * kept) @ v[:, :, columns]
    return _by_token(out), _by_token(lse)


def backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    span: Range,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor]:
    """One range's gradients. `out` and `lse` are those over all the keys that its queries see."""
    q, k, v, d_out, out, lse = _grouped(key, query, key, value, d_out, out, lse[..., None])
    dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    baseline = (d_out * out).sum(-1, keepdim=True)
    for rows, columns, scores, slope, kept in _blocks(q, k, span, settings):
        p = probabilities(scores, lse[:, :, rows])
        dv[:, :, columns] += ((p * kept).mT @ d_out[:, :, rows]).sum(1, keepdim=True)
        d_scores = p * ((d_out[:, :, rows] @ v[:, :, columns].mT) * kept - baseline[:, :, rows]) * slope
        dq[:, :, rows] = d_scores @ k[:, :, columns]
        dk[:, :, columns] += (d_scores.mT @ q[:, :, rows]).sum(1, keepdim=True)
    return _by_token(dq), _by_token(dk), _by_token(dv)


def probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    """exp(scores - lse), which is 0 and not NaN for a query that sees no key."""
    return (scores - lse.clamp_min(torch.finfo(lse.dtype).min)).exp()


def _grouped(key: Tensor, *tensors: Tensor) -> list[Tensor]:
    """[tokens, heads, width] as fp32 [key heads, heads that share one, tokens, width]."""
    return [tensor.float().transpose(0, 1).unflatten(0, (key.shape[1], -1)) for tensor in tensors]


def _by_token(grouped: Tensor) -> Tensor:
    return grouped.flatten(0, 1).transpose(0, 1)


def _blocks(
    q: Tensor, k: Tensor, span: Range, settings: Settings
) -> Iterator[tuple[slice, slice, Tensor, Tensor | float, Tensor | float]]:
    """For each block: its queries and keys, masked scores, their slope in q.k, and dropout's factors."""
    ahead = span.query_position - span.key_position
    generator = None
    if settings.dropout:
        seed = hash((settings.seed, span.query_start, span.key_start)) % 2**63
        generator = torch.Generator(q.device).manual_seed(seed)
    for start in range(0, q.shape[2], _QUERIES_AT_ONCE):
        end = min(start + _QUERIES_AT_ONCE, q.shape[2])
        first = 0 if settings.window is None else max(0, start + ahead - settings.window + 1)
        last = min(k.shape[2], end + ahead) if span.causal else k.shape[2]
        if first >= last:
            continue
        scores = q[:, :, start:end] @ k[:, :, first:last].mT * settings.scale
        slope: Tensor | float = settings.scale
        if settings.softcap is not None:
            squashed = (scores / settings.softcap).tanh()
            scores, slope = squashed * settings.softcap, (1 - squashed.square()) * settings.scale
        distance = torch.arange(start + ahead, end + ahead, device=q.device)[:, None]
        distance = distance - torch.arange(first, last, device=q.device)
        if span.causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if settings.window is not None:
            scores.masked_fill_(distance >= settings.window, -torch.inf)
        kept: Tensor | float = 1.0
        if generator is not None:
            keep = 1 - settings.dropout
            kept = torch.empty_like(scores).bernoulli_(keep, generator=generator) / (keep or 1)
        yield slice(start, end), slice(first, last), scores, slope, kept
