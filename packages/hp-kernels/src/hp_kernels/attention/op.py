"""The attention primitive: one custom op, so that a graph captures it whole."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hp_kernels.attention import flash, joined, reference, tiled, varlen
from hp_kernels.attention.joined import Joined
from hp_kernels.attention.ranges import AttentionRange, Settings, Table
from hp_kernels.attention.schedule import Schedule, Writes, schedule
from hp_kernels.attention.varlen import Launch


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
    if not (
        query.ndim == key.ndim == value.ndim == 3
        and key.shape[:2] == value.shape[:2]
        and query.shape[2] == key.shape[2]
        and query.shape[1] % key.shape[1] == 0
        and query.device == key.device == value.device
    ):
        given = ", ".join(f"{tuple(tensor.shape)} on {tensor.device}" for tensor in (query, key, value))
        raise ValueError(
            f"expected [tokens, heads, width] on one device, and key heads that divide the heads; got {given}"
        )
    # Drawn outside the op, so that backward and recomputation see the same mask.
    seed = torch.randint(2**62, ()) if dropout else None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    out: Tensor = _forward(query, key, value, sinks, ranges, seed, scale, window, softcap, dropout)[0]
    return out


def _schedule(query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, settings: Settings) -> Schedule:
    launch_on = query.device if varlen.serves(query, key, value, settings) else None
    return schedule(_table(ranges), len(query), len(key), settings.window, launch_on, query.is_cpu)


def _table(ranges: Tensor) -> Table:
    return tuple(map(tuple, ranges.tolist()))


def _kernel(
    query: Tensor, key: Tensor, value: Tensor, piece: Launch | Joined | AttentionRange, settings: Settings
) -> ModuleType:
    if isinstance(piece, Launch):
        return varlen
    if isinstance(piece, Joined):
        return joined
    return flash if flash.serves(query, key, value, piece, settings) else reference


def _total(like: Tensor, shape: tuple[int, ...], writes: Writes) -> Tensor:
    """Room for the pieces' results: in fp32 where they are summed, and zeroed only if some row needs it."""
    dtype = like.dtype if writes.once else torch.promote_types(like.dtype, torch.float32)
    return (like.new_empty if writes.complete else like.new_zeros)(shape, dtype=dtype)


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
    if tiled.serves(query, key, value, settings):
        out, lse = tiled.forward(query, key, value, _table(ranges), settings)
    else:
        out, lse = _in_pieces(query, key, value, ranges, settings)
    if sinks is not None:
        both = torch.logaddexp(lse, sinks.float())
        out, lse = out.mul_(reference.probabilities(lse, both)[..., None]), both
    return out.to(query.dtype), lse


def _in_pieces(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    pieces, writes, _ = _schedule(query, key, value, ranges, settings)
    out = _total(query, (*query.shape[:2], value.shape[-1]), writes)
    lse = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)
    for piece, first in zip(pieces, writes.first, strict=True):
        rows, kernel = piece.queries, _kernel(query, key, value, piece, settings)
        part, part_lse = kernel.forward(query[rows], key[piece.keys], value[piece.keys], piece, settings)
        if not first:
            both = torch.logaddexp(lse[rows], part_lse)
            share = reference.probabilities(part_lse, both)[..., None]
            # With a slice this is in place, and the assignment below finds nothing to copy.
            part, part_lse = out[rows].lerp_(part.to(out.dtype), share.to(out.dtype)), both
        if len(pieces) == 1 and _is_all(rows, writes):
            out = part.contiguous()
        else:
            _put(out, rows, part)
        lse[rows] = part_lse
    return out, lse


def _is_all(rows: slice | Tensor, writes: Writes) -> bool:
    return isinstance(rows, slice) and writes.complete


def _put(total: Tensor, rows: slice | Tensor, part: Tensor) -> None:
    total[rows] = part if isinstance(rows, slice) else part.to(total.dtype)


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
    if tiled.serves(query, key, value, settings):
        return tiled.backward(d_out, query, key, value, out, lse, _table(ranges), settings)
    pieces, by_query, by_key = _schedule(query, key, value, ranges, settings)
    inputs, writes = (query, key, value), (by_query, by_key, by_key)
    totals = [_total(tensor, tensor.shape, how) for tensor, how in zip(inputs, writes, strict=True)]
    for index, piece in enumerate(pieces):
        rows, keys, kernel = piece.queries, piece.keys, _kernel(query, key, value, piece, settings)
        parts = kernel.backward(
            d_out[rows], query[rows], key[keys], value[keys], out[rows], lse[rows], piece, settings
        )
        for which, (at, part, how) in enumerate(zip((rows, keys, keys), parts, writes, strict=True)):
            if len(pieces) == 1 and _is_all(at, how):
                totals[which] = part.contiguous()
            elif how.first[index]:
                _put(totals[which], at, part)
            elif isinstance(at, slice):
                totals[which][at].add_(part)
            else:
                totals[which].index_add_(0, at, part.to(totals[which].dtype))
    dq, dk, dv = (total.to(tensor.dtype) for total, tensor in zip(totals, inputs, strict=True))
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
