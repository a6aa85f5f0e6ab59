"""The CPU backend in C++, which takes all ranges in one call. Its tables mirror the structs of tiled.cpp."""

import functools
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hp_kernels.attention import reference
from hp_kernels.attention.backend import AttentionOptions, QKVGrads, Saved
from hp_kernels.attention.ranges import AttentionRange, RangeTable, nonempty_ranges
from hp_kernels.self_check import CPU_KERNELS_OFF, SelfCheck, random_tensors, require_built, require_close
from hp_mesh import Kernels

KERNELS = Kernels(Path(__file__).with_suffix(".cpp"))
_MAX_HEAD_DIM = 512
_LINE = 16  # floats in a cache line, and in the widest vector
_TILE_COST = 24  # of reading and writing a tile, in keys


class _Tile(NamedTuple):
    """A few queries of the heads that share one key head, which the kernel computes together."""

    fields: tuple[int, int, int, int]
    keys: list[range]  # that some row sees


class _Tables(NamedTuple):
    """The arrays of the C++ structs Run, Tile and Part. A part is one thread's tiles of one key head."""

    runs: "array[int]"
    tiles: "array[int]"
    parts: "array[int]"
    part_count: int
    summed_keys: int


def is_supported(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Return whether the kernel takes this call, and has passed its self-check."""
    return (
        query.is_cpu
        and options.softcap is None
        and not options.dropout
        and takes(query.dtype, query.shape[2])
        and takes(key.dtype, key.shape[2])
        and takes(value.dtype, value.shape[2])
        and CHECK.passes()
    )


def takes(dtype: torch.dtype, head_dim: int) -> bool:
    """Return whether the kernel can read such a tensor."""
    return dtype in (torch.float32, torch.bfloat16) and head_dim <= _MAX_HEAD_DIM


def forward(
    query: Tensor, key: Tensor, value: Tensor, table: RangeTable, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    out = query.new_empty(*query.shape[:2], value.shape[-1])
    lse = query.new_empty(query.shape[:2], dtype=torch.float32)
    _attend([query, key, value, out], lse, table, options)
    return out, lse


def backward(grad_out: Tensor, saved: Saved, table: RangeTable, options: AttentionOptions) -> QKVGrads:
    dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in saved[:3])
    _attend([*saved[:4], grad_out, dq, dk, dv], saved.lse.contiguous(), table, options)
    return dq, dk, dv


def _attend(tensors: list[Tensor], lse: Tensor, table: RangeTable, options: AttentionOptions) -> None:
    tensors = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]
    query, key, value = tensors[:3]
    keys, key_heads, threads = len(key), key.shape[1], torch.get_num_threads()
    group = query.shape[1] // key_heads
    tables = _tables(table, len(query), keys, key_heads, group, options.window, threads)
    value_at = _lines(key.shape[2]) * _LINE
    # An odd number of lines spreads the keys over all of a cache's sets.
    pitch = ((_lines(key.shape[2]) + _lines(value.shape[2])) | 1) * _LINE
    packed = lse.new_empty(key_heads, keys, pitch)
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
    call.extend((tables.part_count, threads, keys, key_heads, group, options.window or 0, pitch, value_at))
    KERNELS("attend", call.buffer_info()[0], float(options.scale))


def _lines(floats: int) -> int:
    return -(-floats // _LINE)


# Every layer has the same ones, and a pipeline has many micro-batches under way.
@functools.lru_cache(256)
def _tables(
    table: RangeTable, queries: int, keys: int, key_heads: int, group: int, window: int | None, threads: int
) -> _Tables:
    runs, tiles, size = list[tuple[int, int, int, int]](), list[_Tile](), KERNELS("tile_rows")
    # No tile takes in two documents, since a masked NaN would still reach its neighbour.
    for start, end, spans in _query_runs(nonempty_ranges(table, queries, keys), queries):
        own = [(s.key_start, s.key_end, s.causal, _shift(s)) for s in spans]
        for row in range(start * group, end * group, size):
            rows = min(size, end * group - row)
            seen = (_visible_keys(span, row // group, (row + rows - 1) // group, window) for span in spans)
            tiles.append(_Tile((row, rows, len(runs), len(runs) + len(own)), list(filter(None, seen))))
        runs += own
    parts, summed = [], 0
    for thread, head, first, end in _divide_among_threads(tiles, key_heads, threads):
        reached = [run for tile in tiles[first:end] for run in tile.keys] or [range(0)]
        low, high = min(run.start for run in reached), max(run.stop for run in reached)
        parts.append((thread, head, first, end, low, high, summed))
        summed += high - low
    columns: tuple[Sequence[Sequence[int]], ...] = (runs, [tile.fields for tile in tiles], parts)
    a, b, c = (array("q", chain.from_iterable(rows)) for rows in columns)
    return _Tables(a, b, c, len(parts), summed)


def _query_runs(
    spans: Sequence[AttentionRange], queries: int
) -> Iterator[tuple[int, int, list[AttentionRange]]]:
    """Split the queries wherever a range begins or ends, and yield each run with the ranges that it is in."""
    edges = sorted({0, queries, *(edge for span in spans for edge in span[:2])})
    within: list[list[AttentionRange]] = [[] for _ in edges[1:]]
    for span in spans:
        for index in range(bisect_left(edges, span.query_start), bisect_left(edges, span.query_end)):
            within[index].append(span)
    return ((start, end, own) for (start, end), own in zip(pairwise(edges), within, strict=True))


def _shift(span: AttentionRange) -> int:
    return span.key_start - span.key_position + span.query_position - span.query_start


def _visible_keys(span: AttentionRange, first: int, last: int, window: int | None) -> range:
    start = max(span.key_start, first + _shift(span) - window + 1) if window else span.key_start
    return range(start, min(span.key_end, last + _shift(span) + 1) if span.causal else span.key_end)


def _divide_among_threads(
    tiles: Sequence[_Tile], heads: int, threads: int
) -> Iterator[tuple[int, int, int, int]]:
    """Yield a thread, a head, and its first and end tile, so that all threads' tiles cost the same."""
    *before, whole = accumulate((_TILE_COST + sum(map(len, tile.keys)) for tile in tiles), initial=0)
    for head in range(heads):
        owners = ((head * whole + cost) * threads // (heads * whole) for cost in before)
        first = 0
        for thread, own in groupby(owners):
            end = first + len(list(own))
            yield thread, head, first, end
            first = end


def _trial() -> None:
    require_built(KERNELS)
    span, options = AttentionRange(0, 37, 0, 150, 1, 113, 0), AttentionOptions(scale=0.1, window=90)
    cases = (torch.float32, 20, 1e-5), (torch.bfloat16, 20, 5e-3), (torch.bfloat16, 32, 5e-3)
    for dtype, width, tolerance in cases:  # The last can run in pairs.
        shapes = (37, 4, 96), (150, 2, 96), (150, 2, width), (37, 4, width)
        q, k, v, grad_output = random_tensors(shapes, torch.device("cpu"), dtype)
        saved = Saved(q, k, v, *forward(q, k, v, (span,), options))
        found = (saved.out, saved.lse, *backward(grad_output, saved, (span,), options))
        gradients = reference.backward(grad_output, saved, span, options)
        require_close("attention", found, (*reference.forward(q, k, v, span, options), *gradients), tolerance)


CHECK = SelfCheck(CPU_KERNELS_OFF, _trial)
