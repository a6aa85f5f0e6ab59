"""Triton kernels for the small operators of generation, whose cost on a GPU is their number of launches.

Each computes in fp32 and rounds once. As operators, they are seen by whatever follows torch's dispatcher.
"""

# mypy: allow-untyped-decorators

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hp_kernels.cpu.tokenwise import COEFFICIENTS

_TILE = 1024  # the elements that one program of a gate or of RoPE takes
_LOGITS_PER_SPLIT = 2048


@torch.library.custom_op("hp::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    out, width = x.new_empty(x.shape), len(weight)
    # Three strides reach the heads of a transposed or sliced projection without a copy.
    x = _dense_rows(x.reshape(-1, *(1, 1, *x.shape)[-3:]))
    given = out, weight.contiguous(), x, *x.stride()[:3], *x.shape[1:3], eps, offset
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 256, 1), 32)
    with torch.cuda.device_of(x):  # Triton launches on the current one.
        _normalize[(x.shape[:3].numel(),)](*given, WIDTH=width, PADDED=padded, num_warps=warps)
    return out


@torch.library.custom_op("hp::gated_activation", mutates_args=())
def _gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out, width = gate.new_empty(gate.shape), gate.shape[-1]
    gate, up = (_dense_rows(one.reshape(-1, width)) for one in (gate, up))
    given = out, gate, gate.stride(0), up, up.stride(0), width, *COEFFICIENTS[activation]  # type: ignore[index]
    with torch.cuda.device_of(gate):
        _activate[len(gate), triton.cdiv(width, _TILE)](*given, TILE=_TILE)
    return out


@torch.library.custom_op("hp::rope", mutates_args=())
def _rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    batch, tokens, _, width = query.shape
    outs, padded = (query.new_empty(query.shape), key.new_empty(key.shape)), triton.next_power_of_2(width)
    heads, given = max(_TILE // padded, 1), list[Tensor | int]()
    for out, x in zip(outs, map(_dense_rows, (query, key)), strict=True):
        given += [out, x, *x.stride()[:3], x.shape[2]]
    for table in map(_dense_rows, (cos, sin)):
        given += [table, *table.expand(batch, -1, -1).stride()[:2]]
    grid = batch * tokens, triton.cdiv(max(query.shape[2], key.shape[2]), heads)
    with torch.cuda.device_of(query):
        _rotate_both[grid](*given, tokens, WIDTH=width, PADDED=padded, HEADS=heads)
    return outs


@torch.library.custom_op("hp::log_softmax", mutates_args=())
def _log_softmax(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-softmax of fp32 [rows, vocabulary], and each row's maximum of it and its place."""
    (rows, size), logits = logits.shape, logits.contiguous()
    splits = triton.cdiv(size, _LOGITS_PER_SPLIT)
    outs = torch.empty_like(logits), logits.new_empty(rows, 1), logits.new_empty(rows, 1, dtype=torch.int64)
    parts = logits.new_empty(rows, splits, 3)
    shared = {"SIZE": size, "TILE": _LOGITS_PER_SPLIT, "num_warps": 8}
    with torch.cuda.device_of(logits):
        _reduce_split[rows, splits](logits, parts, **shared)
        _merge_splits[rows, splits](logits, parts, *outs, **shared, PADDED=triton.next_power_of_2(splits))
    return outs


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _jit_once(kernel: Callable[..., None]) -> Any:
    """Keep Triton from compiling anew for a number that is 1 or a multiple of 16, or another alignment."""
    variables = [name for name in inspect.signature(kernel).parameters if name.islower()]
    return triton.jit(kernel, do_not_specialize=variables, do_not_specialize_on_alignment=variables)


@_jit_once
def _normalize(
    out: tl.tensor,
    weight: tl.tensor,
    x: tl.tensor,
    outer_stride: tl.tensor,
    middle_stride: tl.tensor,
    inner_stride: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    x += row // inner // middle * outer_stride + row // inner % middle * middle_stride
    values = tl.load(x + row % inner * inner_stride + d, d < WIDTH, 0.0).to(tl.float32)
    weights = tl.load(weight + d, d < WIDTH, 0.0).to(tl.float32) + offset
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    tl.store(out + row * WIDTH + d, values * scale * weights, d < WIDTH)


@_jit_once
def _activate(
    out: tl.tensor,
    gate: tl.tensor,
    gate_row: tl.tensor,
    up: tl.tensor,
    up_row: tl.tensor,
    width: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(gate + row * gate_row + d, d < width, 0.0).to(tl.float32)
    factor = tl.load(up + row * up_row + d, d < width, 0.0).to(tl.float32)
    tl.store(out + row * width + d, x * tl.sigmoid(x * (linear + cubic * x * x)) * factor, d < width)


@_jit_once
def _rotate_both(
    query_out: tl.tensor,
    query: tl.tensor,
    query_row: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    query_heads: tl.tensor,
    key_out: tl.tensor,
    key: tl.tensor,
    key_row: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    key_heads: tl.tensor,
    cos: tl.tensor,
    cos_row: tl.tensor,
    cos_token: tl.tensor,
    sin: tl.tensor,
    sin_row: tl.tensor,
    sin_token: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    place, d = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    row, token = place // tokens, place % tokens
    head = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    c = tl.load(cos + row * cos_row + token * cos_token + d, d < WIDTH, 0.0).to(tl.float32)
    s = tl.load(sin + row * sin_row + token * sin_token + d, d < WIDTH, 0.0).to(tl.float32)
    is_query, is_key = (head < query_heads) & (d < WIDTH), (head < key_heads) & (d < WIDTH)
    q = _rotated(query + row * query_row + token * query_token + head * query_head, d, is_query, c, s, WIDTH)
    k = _rotated(key + row * key_row + token * key_token + head * key_head, d, is_key, c, s, WIDTH)
    tl.store(query_out + (place * query_heads + head) * WIDTH + d, q, is_query)
    tl.store(key_out + (place * key_heads + head) * WIDTH + d, k, is_key)


@triton.jit
def _rotated(
    x: tl.tensor, d: tl.tensor, inside: tl.tensor, cos: tl.tensor, sin: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    own = tl.load(x + d, inside, 0.0).to(tl.float32)
    partner = tl.load(x + (d + WIDTH // 2) % WIDTH, inside, 0.0).to(tl.float32)
    return own * cos + tl.where(d < WIDTH // 2, -partner, partner) * sin


@_jit_once
def _reduce_split(logits: tl.tensor, parts: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    """Write a split's maximum, its sum of exponentials below that, and the first token that has it."""
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * SIZE + token, token < SIZE, float("-inf"))
    peak = tl.max(x, 0)
    parts += (row * tl.num_programs(1) + tl.program_id(1)) * 3
    tl.store(parts, peak)
    # All of a split's tokens may be ruled out.
    tl.store(parts + 1, tl.sum(tl.exp(x - tl.where(peak == float("-inf"), 0.0, peak)), 0))
    tl.store(parts + 2, tl.min(tl.where(x == peak, token, SIZE - 1), 0).to(tl.float32))


@_jit_once
def _merge_splits(
    logits: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    out_peaks: tl.tensor,
    out_tokens: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(logits + row * SIZE + token, token < SIZE, 0.0)
    split, splits = tl.arange(0, PADDED), tl.num_programs(1)
    parts += (row * splits + split) * 3
    peaks = tl.load(parts, split < splits, float("-inf"))
    peak = tl.max(peaks, 0)
    log_total = tl.log(tl.sum(tl.load(parts + 1, split < splits, 0.0) * tl.exp(peaks - peak), 0))
    tl.store(out + row * SIZE + token, x - peak - log_total, token < SIZE)
    if tl.program_id(1) == 0:
        firsts = tl.load(parts + 2, split < splits, 0.0).to(tl.int32)
        tl.store(out_peaks + row, -log_total)
        tl.store(out_tokens + row, tl.min(tl.where(peaks == peak, firsts, SIZE - 1), 0))
