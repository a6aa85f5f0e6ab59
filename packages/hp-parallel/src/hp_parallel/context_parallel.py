"""Context parallelism: packed documents sharded over ranks, with equal tokens and nearly equal attention."""

from bisect import bisect_right
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hp_kernels import AttentionRange
from hp_mesh import Axis, to_device
from hp_parallel.collectives import all_gather


class ContextCut:
    """Shards each document in zigzag order: rank r takes the r-th chunk from the front and from the back.

    `bounds` [documents + 1] is the cu_seqlens, on the host. The number of ranks must divide its total, but
    need not divide a document. Keys and values are gathered whole, which serves any number of heads.
    """

    def __init__(self, bounds: Tensor, axis: Axis) -> None:
        self._axis, edges = axis, bounds.tolist()
        if edges[-1] % axis.size:
            raise ValueError(f"{axis.size} ranks do not divide {edges[-1]} tokens; add a padding document")
        chunks: list[list[range]] = [[] for _ in range(axis.size)]
        owners = [*range(axis.size), *reversed(range(axis.size))]
        turn = 0  # This rank takes the next token that is left over.
        for start, end in pairwise(edges):
            each, odd = divmod(end - start, len(owners))
            sizes = [each] * len(owners)
            for count in range(odd):
                rank = (turn + count) % axis.size
                sizes[rank if count < axis.size else -1 - rank] += 1
            turn += odd
            for rank, chunk in zip(owners, pairwise(accumulate(sizes, initial=start)), strict=True):
                chunks[rank].append(range(*chunk))
        self._chunks = [chunk for chunk in chunks[axis.rank] if chunk]
        tokens = [torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in theirs]) for theirs in chunks]
        self.tokens = tokens[axis.rank]  # These are this rank's indices in the whole sequence, rising.
        self._order = torch.cat(tokens).argsort()

    def rows(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Return which of the token indices `places` [n] this rank holds, and their local indices."""
        rows = self._order[places] - self._axis.rank * len(self.tokens)
        held = ((rows >= 0) & (rows < len(self.tokens))).nonzero()[:, 0]
        return held, rows[held]

    def ranges(self, whole: Tensor) -> Tensor:
        """Convert the whole sequence's `document_ranges` to this rank's queries and the gathered keys."""
        if self._axis.size == 1:
            return whole
        found, ends = [], [chunk.stop for chunk in self._chunks]
        rows = list(accumulate(map(len, self._chunks), initial=0))
        for span in (AttentionRange(*row) for row in whole.tolist()):
            for index in range(bisect_right(ends, span.query_start), len(ends)):
                chunk = self._chunks[index]
                start, end = max(chunk.start, span.query_start), min(chunk.stop, span.query_end)
                if start >= end:
                    break
                row = rows[index] + start - chunk.start
                position = span.query_position + start - span.query_start
                queries, before = (row, row + end - start), start if span.causal else span.key_end
                # The causal square on the diagonal and the keys before it each suit a flash kernel.
                if span.causal:
                    found.append(AttentionRange(*queries, start, end, 1, position, position))
                found.append(AttentionRange(*queries, span.key_start, before, 0, position, span.key_position))
        return torch.tensor(found)

    def gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Gather keys and values [local tokens, heads, width] from all ranks, in the sequence's order."""
        if self._axis.size == 1:
            return key, value
        both = all_gather(torch.cat([key, value], -1), self._axis, 0)
        both = both.index_select(0, to_device(self._order, both.device))
        return both[..., : key.shape[-1]], both[..., key.shape[-1] :]
