"""The grouped matmul as batched matmuls over tiles of rows, whose number does not depend on the routing.

The rows are sorted by expert, and covered twice. A regular grid of tiles needs no copy of the rows, and each
tile takes a copy of its first row's expert. A later expert that begins inside a tile is mended by its leading
tile, which starts at its first row and needs no copy of the weights.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# By the data sheets, copying a matrix takes as long as multiplying 300 to 400 rows by it, on a T4 or an A100.
_ROWS_PER_COPY = 256
_MOST_COPIED = 1 << 26  # elements of weights at a time


class _Tiles(NamedTuple):
    size: int
    skipped: int  # The grid ends at the last row, and leaves so many first rows to the leading tiles.
    firsts: Tensor  # the first row of each tile of the grid, [tiles]
    owners: Tensor  # that row's expert, [tiles]

    def grid(self, rows: Tensor) -> Tensor:
        """View [rows, width] as [tiles, size, width]."""
        return torch.unflatten(rows[self.skipped :], 0, (-1, self.size))

    def rows_from(self, starts: Tensor) -> Tensor:
        """Return the rows of the tiles that begin at `starts`, [starts, size]."""
        return starts[:, None] + torch.arange(self.size, device=starts.device)


def product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's run of `x` [rows, in] by its matrix of `weights` [experts, in, out]."""
    count, tiles = len(x), _tiles(len(x), ends)
    out = x.new_empty(count + 1, weights.shape[2])  # The last row takes what belongs to no expert.
    for columns in _column_slices(len(tiles.owners), *weights.shape[1:]):
        torch.bmm(
            tiles.grid(x), _copies(weights[..., columns], tiles.owners), out=tiles.grid(out[:count, columns])
        )
    if tiles.size > 1:
        rows = tiles.rows_from(F.pad(ends[:-1], (1, 0)))
        leading = torch.bmm(x[rows.clamp_max(count - 1)], weights)
        out.index_copy_(0, rows.masked_fill_(rows >= ends[:, None], count).flatten(), leading.flatten(0, 1))
    return out[:count]


def outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Return `left.T @ right` over each expert's run of rows, [experts, left's width, right's width]."""
    count, tiles = len(left), _tiles(len(left), ends)
    starts = F.pad(ends[:-1], (1, 0))
    rows = tiles.rows_from(starts)
    # No row may count twice, so a leading tile stops where the grid's next tile begins.
    stops = torch.minimum(ends, starts + (tiles.skipped - starts) % tiles.size)
    foreign, rows = (rows >= stops[:, None])[..., None], rows.clamp_max(count - 1)
    out = torch.bmm(left[rows].masked_fill_(foreign, 0).mT, right[rows])
    foreign = (tiles.rows_from(tiles.firsts) >= ends[tiles.owners, None])[..., None]
    # A matmul sums an expert's tiles in fp32 and in a fixed order, which `index_add_` would not.
    owned = (torch.arange(len(ends), device=ends.device)[:, None] == tiles.owners).to(left.dtype)
    for columns in _column_slices(len(tiles.owners), right.shape[1], left.shape[1]):
        own = tiles.grid(left[:, columns]).masked_fill(foreign, 0)
        out[:, columns].flatten(1).addmm_(owned, torch.bmm(own.mT, tiles.grid(right)).flatten(1))
    return out


def workspace(rows: int, experts: int, inputs: int, outputs: int, *, outer: bool = False) -> int:
    """Return the most elements that `product` or `outer_products` holds beside its arguments and result."""
    size = _tile_size(rows, experts)
    columns = _slice_width(rows // size, inputs, outputs)
    masked = rows if outer else 0
    return max(experts * size * (inputs + outputs), (rows // size * inputs + masked) * columns)


def _tile_size(rows: int, experts: int) -> int:
    """Balance the leading tiles' `experts * size` needless rows against the grid's `rows / size` copies."""
    if 3 * rows < experts:  # As in generation, copying an expert for each row beats reading them all.
        return 1
    return min(8 * math.ceil(math.sqrt(_ROWS_PER_COPY * rows / experts) / 8), rows)


def _tiles(rows: int, ends: Tensor) -> _Tiles:
    size = _tile_size(rows, len(ends))
    firsts = torch.arange(rows % size, rows, size, device=ends.device, dtype=ends.dtype)
    return _Tiles(size, rows % size, firsts, torch.searchsorted(ends[:-1], firsts, right=True))


def _slice_width(tiles: int, height: int, width: int) -> int:
    return min(max(_MOST_COPIED // (tiles * height) // 64, 1) * 64, width)


def _column_slices(tiles: int, height: int, width: int) -> Iterator[slice]:
    step = _slice_width(tiles, height, width)
    return (slice(at, at + step) for at in range(0, width, step))


def _copies(weights: Tensor, owners: Tensor) -> Tensor:
    """Copy along the memory's own order, since the matmul transposes for free."""
    return weights.mT[owners].mT if weights.stride(1) == 1 else weights[owners]
