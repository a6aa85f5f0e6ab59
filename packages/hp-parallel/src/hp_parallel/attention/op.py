"""The attention primitive: one custom op, so that a graph captures it whole."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hp_parallel.attention import fast, plain
from hp_parallel.attention.ranges import Range, Settings


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention in which each range of queries sees the ranges of keys listed for it.

    `query` is [queries, heads, width]; `key` and `value` [keys, key heads, width]; nothing is sharded.
    `ranges` is int64 [n, 7], on the host, with the columns: query start and end, key start and end,
    causal (0 or 1), the first query's position, the first key's position. A query in several rows
    takes one softmax over all their keys; one in none gives zeros. A `window` hides keys that lie
    that many positions back or more. `sinks` [heads] are scores that join the softmax with no value.
    """
    if window is not None and window < 1:
        raise ValueError(f"a window of {window} hides every key; None is no window")
    # Drawn outside the op, so that backward and recomputation see the same mask.
    seed = torch.randint(2**62, ()) if dropout else None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    out: Tensor = _forward(query, key, value, sinks, ranges, seed, scale, window, softcap, dropout)[0]
    return out


def _pieces(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, settings: Settings
) -> Iterator[tuple[Range, ModuleType]]:
    for row in ranges.tolist():
        span = Range(*row)
        if not (0 <= span.query_start <= span.query_end <= len(query)) or not (
            0 <= span.key_start <= span.key_end <= len(key)
        ):
            raise ValueError(f"{span} does not lie within {len(query)} queries and {len(key)} keys")
        if span.query_start < span.query_end and span.key_start < span.key_end:
            yield span, fast if fast.serves(query, key, value, span, settings) else plain


@torch.library.custom_op("hp::attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    ranges: Tensor,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    settings = Settings(scale, window, softcap, dropout, 0 if seed is None else int(seed))
    out, lse = _results_like(query, key, value)
    out.zero_()
    lse[:] = -torch.inf if sinks is None else sinks
    touched = 0 if sinks is None else len(query)
    for span, kernel in _pieces(query, key, value, ranges, settings):
        rows = span.queries
        part, part_lse = kernel.forward(query[rows], key[span.keys], value[span.keys], span, settings)
        if span.query_start < touched:
            both = torch.logaddexp(lse[rows], part_lse)
            earlier = out[rows] * plain.probabilities(lse[rows], both)[..., None]
            part, part_lse = earlier + part * plain.probabilities(part_lse, both)[..., None], both
        out[rows], lse[rows] = part, part_lse
        touched = max(touched, span.query_end)
    return out, lse


@_forward.register_fake
def _results_like(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    out = query.new_empty(*query.shape[:2], value.shape[-1])
    return out, query.new_empty(query.shape[:2], dtype=torch.float32)


@torch.library.custom_op("hp::attention_backward", mutates_args=())
def _backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    seed: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    settings = Settings(scale, window, softcap, dropout, 0 if seed is None else int(seed))
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (query, key, value))
    for span, kernel in _pieces(query, key, value, ranges, settings):
        rows, keys = span.queries, span.keys
        parts = kernel.backward(
            d_out[rows], query[rows], key[keys], value[keys], out[rows], lse[rows], span, settings
        )
        for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
            total.add_(part.to(total.dtype))
    return dq, dk, dv


@_backward.register_fake
def _gradients_like(
    d_out: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, query, key, value, sinks, ranges, seed = ctx.saved_tensors
    gradients = _backward(d_out, out, lse, query, key, value, ranges, seed, *ctx.settings)
    d_sinks = None
    if sinks is not None:
        d_sinks = -((sinks - lse).exp() * (d_out.float() * out).sum(-1)).sum(0).to(sinks.dtype)
    return *gradients, d_sinks, *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
