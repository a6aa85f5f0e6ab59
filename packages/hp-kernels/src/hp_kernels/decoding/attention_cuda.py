"""Paged attention on a GPU, by two Triton kernels.

As in Flash-Decoding, the first attends to splits of each row's cached tokens side by side, and the second
merges the splits. The second also adds and stores the new token, so nothing uses a slot while it is written.
"""

# mypy: allow-untyped-decorators

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hp_kernels.decoding import pages as layout
from hp_kernels.decoding.pages import Pages, PageTable, Scoring

PAGE = tl.constexpr(layout.PAGE)
MOST_SPLITS = tl.constexpr(32)
SHORTEST_SPLIT = tl.constexpr(128)  # tokens
_PROGRAMS_FOR_A_PROCESSOR = 8


class Tile(NamedTuple):
    """What one program works on at a time."""

    heads: int
    tokens: int
    warps: int
    stages: int


def attend(
    query: Tensor, key: Tensor, value: Tensor, cache: Pages, table: PageTable, scoring: Scoring
) -> Tensor:
    card = torch.cuda.get_device_properties(query.device)
    # Triton uses no tensor cores before Ampere, and they would round fp32.
    tensor_cores = card.major >= 8 and query.itemsize == 2
    (rows, heads, width), (key_heads, value_width) = query.shape, value.shape[1:]
    tile = tile_for(heads // key_heads, max(width, value_width), tensor_cores)
    programs = rows * key_heads * triton.cdiv(heads // key_heads, tile.heads)
    splits = min(
        triton.cdiv(_PROGRAMS_FOR_A_PROCESSOR * card.multi_processor_count, programs), MOST_SPLITS.value
    )
    parts = query.new_empty(rows, heads, splits, value_width, dtype=torch.float32)
    totals = query.new_empty(rows, heads, splits, dtype=torch.float32)
    new = [one if one.stride(2) == 1 else one.contiguous() for one in (query, key, value)]
    sinks = None if scoring.sinks is None else scoring.sinks.contiguous()
    numbers = float(scoring.scale), scoring.window or 0, scoring.chunked, float(scoring.softcap or 0)
    with torch.cuda.device(query.device):  # Triton launches on the current one.
        out: Tensor = _launch(*new, *cache, *table[:3], parts, totals, sinks, *numbers, tensor_cores)
    return out


def tile_for(group: int, width: int, tensor_cores: bool) -> Tile:
    """Return a tile that spills no registers, and fits the shared memory of the smallest card of its kind."""
    if tensor_cores:
        return Tile(16, 64 if width <= 128 else 32, 4, 3) if width <= 256 else Tile(16, 16, 8, 3)
    heads = min(triton.next_power_of_2(group), 8 if width <= 256 else 4)
    return Tile(heads, 32 if width <= 128 else 16, 4 if width <= 128 else 8, 1)


# As an operator, it tells whatever follows torch's dispatcher what it reads and writes.
@torch.library.custom_op("hp::paged_attention", mutates_args=("keys", "values", "parts", "totals"))
def _launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    starts: Tensor,
    pages: Tensor,
    parts: Tensor,
    totals: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int,
    chunked: bool,
    softcap: float,
    tensor_cores: bool,
) -> Tensor:
    (rows, heads, splits, value_width), (key_heads, width) = parts.shape, key.shape[1:]
    group, out = heads // key_heads, query.new_empty(rows, heads, value_width)
    tile = tile_for(group, max(width, value_width), tensor_cores)
    shared = {
        **{"query": query, "query_row": query.stride(0), "query_head": query.stride(1)},
        **{"keys": keys, "key_page": keys.stride(0), "values": values, "value_page": values.stride(0)},
        **{"positions": positions, "starts": starts, "pages": pages, "parts": parts, "totals": totals},
        **{"heads": heads, "splits": splits, "scale": scale, "softcap": softcap, "CAPPED": bool(softcap)},
        **{"GROUP": group, "WIDTH": width, "VALUE_WIDTH": value_width},
        **{"PADDED": _padded(width), "VALUE_PADDED": _padded(value_width), "num_warps": tile.warps},
    }
    # Triton's interpreter multiplies bf16 wrongly.
    widen = not tensor_cores or (query.dtype == torch.bfloat16 and triton.knobs.runtime.interpret)
    _attend_to_split[rows, key_heads * triton.cdiv(group, tile.heads), splits](
        window,
        int(chunked),
        **shared,
        HEADS=tile.heads,
        TOKENS=tile.tokens,
        WIDEN=widen,
        num_stages=tile.stages,
    )
    _merge_and_store[rows, heads](key, *key.stride()[:2], value, *value.stride()[:2], sinks, out, **shared)
    return out


def _padded(width: int) -> int:
    return max(int(triton.next_power_of_2(width)), 16)


# Triton would compile anew for a number that is 1 or a multiple of 16, and for another alignment. Only the
# cache and the scratch memory gain by that, and theirs are the same in each call.
_ANY_VALUE = ["query_row", "query_head", "heads", "splits"]
_ANY_ADDRESS = ["query", "positions", "starts", "pages"]


@triton.jit
def _capped(scores: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Return `softcap * tanh(scores / softcap)`. Near 0 the exponential would cancel, so a series serves."""
    x = scores / softcap
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return softcap * tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * tl.minimum(x, 20.0)) + 1))


@triton.jit(do_not_specialize=[*_ANY_VALUE, "window", "chunked"], do_not_specialize_on_alignment=_ANY_ADDRESS)
def _attend_to_split(
    window: tl.tensor,
    chunked: tl.tensor,
    query: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    keys: tl.tensor,
    key_page: tl.tensor,
    values: tl.tensor,
    value_page: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    pages: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """Write a split's attention to `parts` and its log-sum-exp to `totals`, for one key head's queries."""
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    tiles = (GROUP + HEADS - 1) // HEADS
    key_head, member = tl.program_id(1) // tiles, tl.program_id(1) % tiles * HEADS + tl.arange(0, HEADS)
    head, is_head = key_head * GROUP + member, member < GROUP
    place = (row * heads + head) * splits + split

    position, first = tl.load(positions + row), 0
    if window > 0:
        first = tl.where(chunked > 0, position - position % window, tl.maximum(position - window + 1, 0))
    origin = first // PAGE * PAGE
    span = tl.maximum(tl.cdiv(position - origin, splits * TOKENS) * TOKENS, SHORTEST_SPLIT)
    begin = origin + split * span
    end = tl.minimum(begin + span, position)
    if tl.maximum(begin, first) >= end:
        tl.store(totals + place, float("-inf"), is_head)
        return

    d, e = tl.arange(0, PADDED), tl.arange(0, VALUE_PADDED)
    query += row * query_row + head.to(tl.int64)[:, None] * query_head
    q = tl.load(query + d[None, :], is_head[:, None] & (d < WIDTH)[None, :], 0.0)
    if WIDEN:
        q = q.to(tl.float32)
    pages += tl.load(starts + row)
    keys += key_head * (WIDTH * PAGE) + d[:, None] * PAGE
    values += key_head * (VALUE_WIDTH * PAGE) + e[None, :]
    peak, total = tl.full([HEADS], float("-inf"), tl.float32), tl.zeros([HEADS], tl.float32)
    sums = tl.zeros([HEADS, VALUE_PADDED], tl.float32)
    for first_page in range(begin // PAGE, tl.cdiv(end, PAGE), TOKENS // PAGE):
        number, slot = first_page + tl.arange(0, TOKENS) // PAGE, tl.arange(0, TOKENS) % PAGE
        # Keys are read by whole pages, in vectors. An unused slot spoils only its own score.
        is_page = number * PAGE < end
        visible = (number * PAGE + slot >= first) & (number * PAGE + slot < end)
        page = tl.load(pages + number, is_page, 0).to(tl.int64)
        k = tl.load(keys + (page * key_page + slot)[None, :], (d < WIDTH)[:, None] & is_page[None, :], 0.0)
        scores = tl.dot(q, k.to(q.dtype), input_precision="ieee") * scale
        if CAPPED:
            scores = _capped(scores, softcap)
        scores = tl.where(visible[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        kept, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        peak, total = higher, total * kept + tl.sum(weights, 1)
        at = (page * value_page + slot * VALUE_WIDTH)[:, None]
        v = tl.load(values + at, visible[:, None] & (e < VALUE_WIDTH)[None, :], 0.0)
        sums = tl.dot(weights.to(q.dtype), v.to(q.dtype), sums * kept[:, None], input_precision="ieee")
    tl.store(totals + place, peak + tl.log(total), is_head)
    parts += place[:, None] * VALUE_WIDTH + e[None, :]
    tl.store(parts, sums / total[:, None], is_head[:, None] & (e < VALUE_WIDTH)[None, :])


@triton.jit(
    do_not_specialize=[*_ANY_VALUE, "new_key_row", "new_key_head", "new_value_row", "new_value_head"],
    do_not_specialize_on_alignment=[*_ANY_ADDRESS, "new_key", "new_value", "sinks"],
)
def _merge_and_store(
    new_key: tl.tensor,
    new_key_row: tl.tensor,
    new_key_head: tl.tensor,
    new_value: tl.tensor,
    new_value_row: tl.tensor,
    new_value_head: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    query: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    keys: tl.tensor,
    key_page: tl.tensor,
    values: tl.tensor,
    value_page: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    pages: tl.tensor,
    parts: tl.tensor,
    totals: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
) -> None:
    """Take one softmax over a head's splits, its new token and its sink."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    key_head, d, e = head // GROUP, tl.arange(0, PADDED), tl.arange(0, VALUE_PADDED)
    q = tl.load(query + row * query_row + head * query_head + d, d < WIDTH, 0.0)
    k = tl.load(new_key + row * new_key_row + key_head * new_key_head + d, d < WIDTH, 0.0)
    v = tl.load(new_value + row * new_value_row + key_head * new_value_head + e, e < VALUE_WIDTH, 0.0)
    if head % GROUP == 0:
        position = tl.load(positions + row)
        page, slot = tl.load(pages + tl.load(starts + row) + position // PAGE).to(tl.int64), position % PAGE
        tl.store(keys + page * key_page + (key_head * WIDTH + d) * PAGE + slot, k, d < WIDTH)
        tl.store(values + page * value_page + (key_head * PAGE + slot) * VALUE_WIDTH + e, v, e < VALUE_WIDTH)

    score = tl.sum(q.to(tl.float32) * k.to(tl.float32), 0) * scale
    if CAPPED:
        score = _capped(score, softcap)
    sink = float("-inf") if sinks is None else tl.load(sinks + head).to(tl.float32)
    split = tl.arange(0, MOST_SPLITS)
    place = (row * heads + head) * splits + split
    logs = tl.load(totals + place, split < splits, float("-inf"))
    written = (logs != float("-inf"))[:, None] & (e < VALUE_WIDTH)[None, :]
    found = tl.load(parts + place[:, None] * VALUE_WIDTH + e[None, :], written, 0.0)
    peak = tl.maximum(tl.maximum(tl.max(logs, 0), score), sink)
    weights, own = tl.exp(logs - peak), tl.exp(score - peak)
    sums = tl.sum(found * weights[:, None], 0) + own * v.to(tl.float32)
    total = tl.sum(weights, 0) + own + tl.exp(sink - peak)
    tl.store(out + (row * heads + head) * VALUE_WIDTH + e, sums / total, e < VALUE_WIDTH)
