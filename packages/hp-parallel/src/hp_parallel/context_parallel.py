"""Context parallelism: packed documents cut over ranks, with equal tokens and nearly equal attention."""

from bisect import bisect_right
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hp_kernels import AttentionRange as Range
from hp_mesh import Axis
from hp_parallel.collectives import all_gather


class ContextParallelSharder:
    """Each document is cut into two runs for each rank: rank r takes the r-th from the front and the back.

    `bounds` [documents + 1] is on the host, and its total must divide by the ranks; a document need not.
    Keys and values are gathered whole, which serves any number of heads.
    """

    def __init__(self, bounds: Tensor, axis: Axis) -> None:
        self._axis, edges = axis, bounds.tolist()
        if edges[-1] % axis.size:
            raise ValueError(f"{axis.size} ranks do not divide {edges[-1]} tokens; add a filler document")
        runs: list[list[range]] = [[] for _ in range(axis.size)]
        owners = [*range(axis.size), *reversed(range(axis.size))]
        turn = 0  # who takes the next odd token
        for start, end in pairwise(edges):
            each, odd = divmod(end - start, len(owners))
            sizes = [each] * len(owners)
            for count in range(odd):
                rank = (turn + count) % axis.size
                sizes[rank if count < axis.size else -1 - rank] += 1
            turn += odd
            for rank, run in zip(owners, pairwise(accumulate(sizes, initial=start)), strict=True):
                runs[rank].append(range(*run))
        self._runs = [run for run in runs[axis.rank] if run]
        tokens = [torch.cat([torch.arange(run.start, run.stop) for run in theirs]) for theirs in runs]
        self.tokens = tokens[axis.rank]  # [own tokens] their places in the whole, rising
        self._order = torch.cat(tokens).argsort()

    def rows(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Of `places` [n] in the whole: the indices of those held here, and their rows here."""
        rows = self._order[places] - self._axis.rank * len(self.tokens)
        held = ((rows >= 0) & (rows < len(self.tokens))).nonzero()[:, 0]
        return held, rows[held]

    def ranges(self, whole: Tensor) -> Tensor:
        """`document_ranges` of the whole, for this rank's queries and the gathered keys."""
        if self._axis.size == 1:
            return whole
        found, ends = [], [run.stop for run in self._runs]
        rows = list(accumulate(map(len, self._runs), initial=0))
        for span in (Range(*row) for row in whole.tolist()):
            for index in range(bisect_right(ends, span.query_start), len(ends)):
                run = self._runs[index]
                start, end = max(run.start, span.query_start), min(run.stop, span.query_end)
                if start >= end:
                    break
                row, position = (
                    rows[index] + start - run.start,
                    span.query_position + start - span.query_start,
                )
                queries, before = (row, row + end - start), start if span.causal else span.key_end
                # Apart, the square on the diagonal and all before it each suit a flash kernel.
                found += [Range(*queries, start, end, 1, position, position)] if span.causal else []
                found.append(Range(*queries, span.key_start, before, 0, position, span.key_position))
        return torch.tensor(found)

    def gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """From [own tokens, heads, width] to all tokens, in their order."""
        if self._axis.size == 1:
            return key, value
        both = all_gather(torch.cat([key, value], -1), self._axis, 0)
        both = both.index_select(0, self._order.to(both.device, non_blocking=True))
        return both[..., : key.shape[-1]], both[..., key.shape[-1] :]
