"""A CPU's own kernel, which takes all ranges in one call. Its tables mirror the structs of tiled.cpp."""

import functools
import warnings
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels.attention import reference
from hp_kernels.attention.ranges import AttentionRange, Settings, Table, spans_of
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
_WIDEST = 512
_LINE = 16  # floats in a cache line, and in the widest vector
_TILE_COST = 24  # of reading and writing a tile, in keys


class _Tile(NamedTuple):
    fields: tuple[int, int, int, int]
    keys: list[range]  # that some row sees


class _Tables(NamedTuple):
    runs: "array[int]"
    tiles: "array[int]"
    parts: "array[int]"
    part_count: int
    summed_keys: int


def serves(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> bool:
    return (
        query.is_cpu
        and settings.softcap is None
        and not settings.dropout
        and all(
            t.dtype in (torch.float32, torch.bfloat16) and t.shape[-1] <= _WIDEST for t in (query, key, value)
        )
        and _agrees_with_plain()
    )


def forward(
    query: Tensor, key: Tensor, value: Tensor, table: Table, settings: Settings
) -> tuple[Tensor, Tensor]:
    out = query.new_empty(*query.shape[:2], value.shape[-1])
    lse = query.new_empty(query.shape[:2], dtype=torch.float32)
    _attend([query, key, value, out], lse, table, settings)
    return out, lse


def backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    table: Table,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (query, key, value))
    _attend([query, key, value, out, d_out, dq, dk, dv], lse.contiguous(), table, settings)
    return dq, dk, dv


def _attend(tensors: list[Tensor], lse: Tensor, table: Table, settings: Settings) -> None:
    tensors = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]
    query, key, value = tensors[:3]
    keys, key_heads, threads = len(key), key.shape[1], torch.get_num_threads()
    group = query.shape[1] // key_heads
    tables = _tables(table, len(query), keys, key_heads, group, settings.window, threads)
    value_at = _lines(key.shape[2]) * _LINE
    # An odd number of lines spreads the keys over all of a cache's sets.
    pitch = ((_lines(key.shape[2]) + _lines(value.shape[2])) | 1) * _LINE
    packed = lse.new_empty(key_heads, keys + 3, pitch)
    sums = lse.new_empty(tables.summed_keys + 1, pitch) if len(tensors) > 4 else None
    call = array("q")
    for tensor in tensors:
        size = tensor.element_size()
        call.extend(
            (tensor.data_ptr(), tensor.stride(0) * size, tensor.stride(1) * size, tensor.shape[2], size == 2)
        )
    call.extend([0] * 5 * (8 - len(tensors)))
    call.extend((lse.data_ptr(), packed.data_ptr(), 0 if sums is None else sums.data_ptr()))
    call.extend(numbers.buffer_info()[0] for numbers in tables[:3])
    call.extend((tables.part_count, threads, keys, key_heads, group, settings.window or 0, pitch, value_at))
    KERNELS("attend", call.buffer_info()[0], float(settings.scale))


def _lines(floats: int) -> int:
    return -(-floats // _LINE)


# Every layer has the same ones, and a pipeline has many micro-batches under way.
@functools.lru_cache(256)
def _tables(
    table: Table, queries: int, keys: int, key_heads: int, group: int, window: int | None, threads: int
) -> _Tables:
    runs, tiles, size = list[tuple[int, int, int, int]](), list[_Tile](), KERNELS("tile_rows")
    # No tile takes in two documents, since a masked NaN would still reach its neighbour.
    for start, end, spans in _stretches(spans_of(table, queries, keys), queries):
        own = [(s.key_start, s.key_end, s.causal, _shift(s)) for s in spans]
        for row in range(start * group, end * group, size):
            rows = min(size, end * group - row)
            seen = (_seen(span, row // group, (row + rows - 1) // group, window) for span in spans)
            tiles.append(_Tile((row, rows, len(runs), len(runs) + len(own)), list(filter(None, seen))))
        runs += own
    parts, summed = [], 0
    for thread, head, first, end in _shares(tiles, key_heads, threads):
        reached = [run for tile in tiles[first:end] for run in tile.keys] or [range(0)]
        low, high = min(run.start for run in reached), max(run.stop for run in reached)
        parts.append((thread, head, first, end, low, high, summed))
        summed += high - low
    columns: tuple[Sequence[Sequence[int]], ...] = (runs, [tile.fields for tile in tiles], parts)
    a, b, c = (array("q", chain.from_iterable(rows)) for rows in columns)
    return _Tables(a, b, c, len(parts), summed)


def _stretches(
    spans: Sequence[AttentionRange], queries: int
) -> Iterator[tuple[int, int, list[AttentionRange]]]:
    """All queries, cut wherever a range begins or ends, each piece with its ranges."""
    edges = sorted({0, queries, *(edge for span in spans for edge in span[:2])})
    within: list[list[AttentionRange]] = [[] for _ in edges[1:]]
    for span in spans:
        for index in range(bisect_left(edges, span.query_start), bisect_left(edges, span.query_end)):
            within[index].append(span)
    return ((start, end, own) for (start, end), own in zip(pairwise(edges), within, strict=True))


def _shift(span: AttentionRange) -> int:
    return span.key_start - span.key_position + span.query_position - span.query_start


def _seen(span: AttentionRange, first: int, last: int, window: int | None) -> range:
    start = max(span.key_start, first + _shift(span) - window + 1) if window else span.key_start
    return range(start, min(span.key_end, last + _shift(span) + 1) if span.causal else span.key_end)


def _shares(tiles: Sequence[_Tile], heads: int, threads: int) -> Iterator[tuple[int, int, int, int]]:
    """A thread, a head and its tiles: all heads' tiles in a row, cut into stretches of equal cost."""
    *before, whole = accumulate((_TILE_COST + sum(map(len, tile.keys)) for tile in tiles), initial=0)
    for head in range(heads):
        owners = ((head * whole + cost) * threads // (heads * whole) for cost in before)
        first = 0
        for thread, own in groupby(owners):
            end = first + len(list(own))
            yield thread, head, first, end
            first = end


@functools.cache
def _agrees_with_plain() -> bool:
    if KERNELS.fault:
        return False
    span, generator = AttentionRange(0, 37, 0, 150, 1, 113, 0), torch.Generator().manual_seed(0)
    settings, shapes = Settings(scale=0.1, window=90), ((37, 4, 72), (150, 2, 72), (150, 2, 20), (37, 4, 20))
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 5e-3)):
        q, k, v, d_out = (torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in shapes)
        found = forward(q, k, v, (span,), settings)
        given = (d_out, q, k, v, *found)
        pairs = zip(
            (*found, *backward(*given, (span,), settings)),
            (*reference.forward(q, k, v, span, settings), *reference.backward(*given, span, settings)),
            strict=True,
        )
        if not all((a - b).norm() <= tolerance * b.norm() for a, b in pairs):
            warnings.warn(
                "the CPU's attention kernel is off, since it differs from plain attention", stacklevel=1
            )
            return False
    return True
