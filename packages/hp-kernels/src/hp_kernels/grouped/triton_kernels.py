"""The grouped matmul in Triton, where each block finds its expert by itself."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

# Four stages of 128 by 32 from each side take 64 KB, which the shared memory of every card since sm_80 holds.
BLOCK, DEPTH = 128, 32
OPTIONS = {"num_warps": 8, "num_stages": 4}


def product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's run of `x` [rows, in] by its matrix of `weights` [experts, in, out]."""
    experts, inputs, outputs = weights.shape
    out, columns = x.new_empty(len(x), outputs), _block(outputs)
    # Each expert has at most one block of rows that is not full. The blocks left over return at once.
    blocks = min(len(x) // BLOCK + experts, len(x)) * triton.cdiv(outputs, columns)
    sizes = experts, inputs, outputs, triton.next_power_of_2(experts), BLOCK, columns, DEPTH
    product_kernel[(blocks,)](x, weights, ends, out, *weights.stride(), *sizes, **OPTIONS)
    return out


def outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Return `left.T @ right` over each expert's run of rows, [experts, left's width, right's width]."""
    height, width = left.shape[1], right.shape[1]
    out, rows, columns = left.new_empty(len(ends), height, width), _block(height), _block(width)
    grid = triton.cdiv(width, columns), triton.cdiv(height, rows), len(ends)
    outer_kernel[grid](left, right, ends, out, height, width, rows, columns, DEPTH, **OPTIONS)
    return out


def _block(size: int) -> int:
    """An adapter's rank needs no whole block, and tensor cores take no less than 16."""
    return min(max(1 << (size - 1).bit_length(), 16), BLOCK)


def _product(
    x: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    expert_stride: tl.tensor,
    input_stride: tl.tensor,
    output_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring blocks share their rows and their expert, and so find both in the cache.
    across = (OUTPUTS + COLUMNS - 1) // COLUMNS
    block, each = tl.program_id(0) // across, tl.arange(0, PADDED_EXPERTS)
    stops = tl.load(ends + each, each < EXPERTS, 0)
    starts = tl.load(ends + each - 1, (each > 0) & (each < EXPERTS), 0)
    blocks = (stops - starts + ROWS - 1) // ROWS
    passed = tl.cumsum(blocks, 0)
    expert = tl.sum((passed <= block).to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    first = tl.sum(tl.where(each == expert, starts + (block - passed + blocks) * ROWS, 0), 0)
    rows = tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    own, inside = first + rows < tl.load(ends + expert), columns < OUTPUTS
    x += first.to(tl.int64) * INPUTS
    weights += expert.to(tl.int64) * expert_stride
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, INPUTS, DEPTH):
        inner = at + tl.arange(0, DEPTH)
        a = tl.load(x + rows * INPUTS + inner[None, :], own & (inner[None, :] < INPUTS), 0.0)
        places = inner[:, None] * input_stride + columns * output_stride
        total = tl.dot(a, tl.load(weights + places, (inner[:, None] < INPUTS) & inside, 0.0), total)
    out += first.to(tl.int64) * OUTPUTS
    tl.store(out + rows * OUTPUTS + columns, total.to(out.dtype.element_ty), own & inside)


def _outer(
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    start, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(start, stop, DEPTH):
        tokens = (at + tl.arange(0, DEPTH)).to(tl.int64)
        a = tl.load(left + tokens[None, :] * HEIGHT + rows, (tokens[None, :] < stop) & (rows < HEIGHT), 0.0)
        inside = (tokens[:, None] < stop) & (columns < WIDTH)
        total = tl.dot(a, tl.load(right + tokens[:, None] * WIDTH + columns, inside, 0.0), total)
    out += expert.to(tl.int64) * HEIGHT * WIDTH
    tl.store(
        out + rows * WIDTH + columns, total.to(out.dtype.element_ty), (rows < HEIGHT) & (columns < WIDTH)
    )


product_kernel: Any = triton.jit(_product)
outer_kernel: Any = triton.jit(_outer)
