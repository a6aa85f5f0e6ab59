"""A process group for slow work on the host."""

import pickle
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from hp_mesh.context import MeshContext

T = TypeVar("T")

SECONDS_FOR_WRITING = 1800  # the least time that a checkpoint or an export is given
# A collective times out this long after the watchdog, which can name the rank that stalled.
GRACE_SECONDS = 60


class HostGroup:
    """All ranks over gloo, with a timeout that outlasts a slow disk. Every rank makes each call."""

    def __init__(self, mesh: MeshContext, timeout_seconds: float) -> None:
        self.rank, self.size = mesh.rank, mesh.size
        timeout = timedelta(seconds=max(timeout_seconds, SECONDS_FOR_WRITING) + GRACE_SECONDS)
        self.group: Any = dist.new_group(backend="gloo", timeout=timeout) if mesh.size > 1 else None

    def broadcast(self, value: Any = None) -> Any:
        """Return rank 0's value."""
        holder = [value]
        if self.group:
            dist.broadcast_object_list(holder, src=0, group=self.group)
        return holder[0]

    def on_each_rank(self, work: Callable[[], T]) -> list[T]:
        """Return each rank's result of `work`. If any rank fails, all raise."""
        if not self.group:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, error), self.group)
            raise
        dist.all_gather_object(outcomes, (result, None), self.group)
        for failure in (failure for _, failure in outcomes if failure is not None):
            raise failure
        return [result for result, _ in outcomes]

    def exchange(self, outgoing: Mapping[int, T]) -> list[T]:
        """Send each value to the rank that is its key, and return those that came."""
        if not self.group:
            return list(outgoing.values())
        packed = [pickle.dumps(outgoing[rank]) if rank in outgoing else b"" for rank in range(self.size)]
        sent = torch.tensor(list(map(len, packed)), device="cpu")
        dist.all_to_all_single(sizes := torch.empty_like(sent), sent, group=self.group)
        ours = torch.from_numpy(np.frombuffer(bytearray().join(packed), np.uint8))
        theirs = ours.new_empty(int(sizes.sum()))
        dist.all_to_all_single(theirs, ours, sizes.tolist(), sent.tolist(), self.group)
        return [
            pickle.loads(part.data) for part in np.split(theirs.numpy(), sizes.cumsum(0)[:-1]) if len(part)
        ]

    def on_first_rank(self, work: Callable[[], object]) -> None:
        """Run `work` on rank 0 while the others wait. If it fails, all raise."""
        self.on_each_rank(work if self.rank == 0 else lambda: None)

    def close(self) -> None:
        if self.group:
            dist.destroy_process_group(self.group)
