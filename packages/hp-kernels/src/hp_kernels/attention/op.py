"""Attention as one custom operator, so that a graph captures it whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hp_kernels.attention import efficient, flash, reference, tiled, varlen
from hp_kernels.attention.backend import AttentionBackend, AttentionOptions, Saved
from hp_kernels.attention.launches import Launch
from hp_kernels.attention.ranges import AttentionRange, RangeTable
from hp_kernels.attention.schedule import JoinedRanges, Part, Schedule, Writes, schedule
from hp_kernels.attention.static import StaticDocuments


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
    """Compute attention in which each range of queries sees the ranges of keys listed for it.

    `query` is [queries, heads, head_dim]; `key` and `value` [keys, key heads, head_dim]; nothing is sharded.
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
    # The seed is drawn outside the operator, so that backward and recomputation see the same mask.
    seed = torch.randint(2**62, ()) if dropout else None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    out: Tensor = _forward(query, key, value, sinks, ranges, seed, scale, window, softcap, dropout)[0]
    return out


def attention_workspace(arguments: Mapping[str, Any], *, backward: bool, on_cpu: bool) -> list[int]:
    """Return the size in bytes of each temporary buffer in one call of the attention operator.

    `arguments` maps the argument names of `hp::attention`, or with `backward` of `hp::attention_backward`,
    to their values. The tensors may be fake, so `on_cpu` says which kind of device is meant.
    """
    tensors = [arguments[name] for name in ("query", "key", "value", "query")]
    sizes = [tensor.numel() * (4 if on_cpu else tensor.element_size()) for tensor in tensors]
    # Each of a CPU's threads has its own sum for the gradients of one key-value head.
    copies = torch.get_num_threads() if on_cpu and backward else 0
    return [*sizes, copies * (sizes[1] + sizes[2]) // arguments["key"].shape[1]]


def _launcher(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Any:
    """Return the fastest backend that takes many ranges at once and has passed its self-check, or None."""
    if options.softcap is not None or options.dropout:
        return None
    widths = query.shape[2], value.shape[2]
    case = query.device, query.dtype, query.shape[1] // key.shape[1], *widths
    for backend in (varlen, efficient):
        check = backend.CHECKS[options.window is not None]
        if backend.takes(query.device, query.dtype, *widths) and check.passes(*case):
            return backend
    return None


def _schedule(
    query: Tensor, key: Tensor, ranges: Tensor, options: AttentionOptions, launcher: Any
) -> Schedule:
    if static := StaticDocuments.named_in(table := _table(ranges)):
        if launcher is not varlen:
            raise NotImplementedError("only flash attention reads the documents' bounds on the device")
        return static.schedule(options.window)
    launching = (query.device, launcher.PADS) if launcher else (None, False)
    return schedule(table, len(query), len(key), options.window, *launching, query.is_cpu)


def _table(ranges: Tensor) -> RangeTable:
    return tuple(map(tuple, ranges.tolist()))


def _choose_backend(
    query: Tensor, key: Tensor, value: Tensor, part: Part, options: AttentionOptions, launcher: Any
) -> tuple[AttentionBackend[Any], Launch | AttentionRange]:
    """Return the fastest backend that computes exactly this part, and the part as that one takes it."""
    if isinstance(part, Launch):
        return launcher, part
    if isinstance(part, JoinedRanges):
        return reference, part.whole
    if reference.is_plain(query, value, part, options) and flash.takes(query.device, query.dtype):
        case = query.device, query.dtype, query.shape[1] // key.shape[1], query.shape[2]
        if flash.CHECKS[bool(part.causal)].passes(*case):
            return flash, part
    return reference, part


def _new_total(like: Tensor, shape: tuple[int, ...], writes: Writes) -> Tensor:
    """Allocate the parts' total, in fp32 if they are summed, and zeroed only if some row needs it."""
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
    options = AttentionOptions(scale, window, softcap, dropout, 0 if seed is None else int(seed))
    if tiled.is_supported(query, key, value, options):
        out, lse = tiled.forward(query, key, value, _table(ranges), options)
    else:
        out, lse = _forward_in_parts(query, key, value, ranges, options)
    if sinks is not None:
        both = torch.logaddexp(lse, sinks.float())
        out, lse = out.mul_(reference.probabilities(lse, both)[..., None]), both
    return out.to(query.dtype), lse


def _forward_in_parts(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    launcher = _launcher(query, key, value, options)
    parts, writes, _ = _schedule(query, key, ranges, options, launcher)
    out = _new_total(query, (*query.shape[:2], value.shape[-1]), writes)
    lse = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)
    for part, first in zip(parts, writes.first, strict=True):
        rows, keys = part.queries, part.keys
        backend, work = _choose_backend(query, key, value, part, options, launcher)
        result, result_lse = backend.forward(query[rows], key[keys], value[keys], work, options)
        if not first:
            both = torch.logaddexp(lse[rows], result_lse)
            share = reference.probabilities(result_lse, both)[..., None]
            # With a slice this is in place, and the assignment below finds nothing to copy.
            result, result_lse = out[rows].lerp_(result.to(out.dtype), share.to(out.dtype)), both
        if len(parts) == 1 and _covers_all(rows, writes):
            out = result.contiguous()
        else:
            _put(out, rows, result)
        lse[rows] = result_lse
    return out, lse


def _covers_all(rows: slice | Tensor, writes: Writes) -> bool:
    return isinstance(rows, slice) and writes.complete


def _put(total: Tensor, rows: slice | Tensor, result: Tensor) -> None:
    total[rows] = result if isinstance(rows, slice) else result.to(total.dtype)


@_forward.register_fake
def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    out = query.new_empty(*query.shape[:2], value.shape[-1])
    return out, query.new_empty(query.shape[:2], dtype=torch.float32)


@torch.library.custom_op("hp::attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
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
    options = AttentionOptions(scale, window, softcap, dropout, 0 if seed is None else int(seed))
    if tiled.is_supported(query, key, value, options):
        return tiled.backward(grad_output, Saved(query, key, value, out, lse), _table(ranges), options)
    launcher = _launcher(query, key, value, options)
    parts, by_query, by_key = _schedule(query, key, ranges, options, launcher)
    inputs, writes = (query, key, value), (by_query, by_key, by_key)
    totals = [_new_total(tensor, tensor.shape, how) for tensor, how in zip(inputs, writes, strict=True)]
    for index, part in enumerate(parts):
        rows, keys = part.queries, part.keys
        backend, work = _choose_backend(query, key, value, part, options, launcher)
        saved = Saved(query[rows], key[keys], value[keys], out[rows], lse[rows])
        gradients = backend.backward(grad_output[rows], saved, work, options)
        for which, (at, result, how) in enumerate(zip((rows, keys, keys), gradients, writes, strict=True)):
            if len(parts) == 1 and _covers_all(at, how):
                totals[which] = result.contiguous()
            elif how.first[index]:
                _put(totals[which], at, result)
            elif isinstance(at, slice):
                totals[which][at].add_(result)
            else:
                totals[which].index_add_(0, at, result.to(totals[which].dtype))
    dq, dk, dv = (total.to(tensor.dtype) for total, tensor in zip(totals, inputs, strict=True))
    return dq, dk, dv


@_backward.register_fake
def _fake_backward(
    grad_output: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, query, key, value, sinks, ranges, seed = ctx.saved_tensors
    gradients = _backward(grad_output, out, lse, query, key, value, ranges, seed, *ctx.options)
    grad_sinks = None
    if sinks is not None:
        grad_sinks = -((sinks - lse).exp() * (grad_output.float() * out).sum(-1)).sum(0).to(sinks.dtype)
    return *gradients, grad_sinks, *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
