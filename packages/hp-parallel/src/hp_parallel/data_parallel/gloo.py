"""FSDP's collectives on a CPU, as exchanges between pairs of ranks that send each byte once.

gloo's reduce-scatter copies its input and all-reduces the whole, and its all-gather copies its result.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

# The exchanges take one call for each other rank, so more ranks than this use gloo's own collectives.
MOST_RANKS = 8


class _Collective:
    """What FSDP asks of a custom one. It has ended when it returns."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class AllGather(_Collective):
    @record_function("gloo:all_gather")
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: object) -> None:
        """FSDP's input is this rank's part of the output."""
        parts = output_tensor.view(group.size(), -1)
        for distance in range(1, group.size()):
            _shift(input_tensor, parts[group.rank() - distance], group, distance)


class ReduceScatter(_Collective):
    @record_function("gloo:reduce_scatter")
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: object) -> None:
        """It sums, and overwrites this rank's part of the input."""
        parts, rank, size = input_tensor.view(group.size(), -1), group.rank(), group.size()
        for distance in range(1, size):
            _shift(parts[(rank + distance) % size], output_tensor, group, distance)
            torch.add(parts[rank], output_tensor, out=parts[rank] if distance < size - 1 else output_tensor)


def _shift(sent: Tensor, received: Tensor, group: Any, distance: int) -> None:
    """Send to the rank that lies `distance` ahead, and receive from the one as far behind."""
    rank, size = group.rank(), group.size()
    coming, going = (
        [len(sent) * (other == peer % size) for other in range(size)]
        for peer in (rank - distance, rank + distance)
    )
    dist.all_to_all_single(received, sent, coming, going, group)
