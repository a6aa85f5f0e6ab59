"""One rank of many on torch's fake process group, and a count of what it would send."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers the backend)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@contextmanager
def as_first_of(ranks: int) -> Iterator[None]:
    """Make this process rank 0, with 8 ranks to a machine. The others seem to send what it sends."""
    new_group: Any = dist.new_group
    # The fake store claims to hold every key, which the watchdog would take for a stall.
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        with (
            patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(min(ranks, 8))),
            patch.object(dist, "new_group", lambda **options: new_group(**options | {"backend": "fake"})),
        ):
            yield
    finally:
        dist.destroy_process_group()


class Counting(TorchDispatchMode):
    """It counts `operators`, and the plain `collectives` with the bytes `sent` in their rings."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counter[str]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        self.counts["operators"] += op.namespace != "prim"
        if op.namespace == "c10d":
            leaves = tree_leaves(args)
            ranks = dist.ProcessGroup.unbox(
                next(x for x in leaves if isinstance(x, torch.ScriptObject))
            ).size()
            sizes = [leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor)]
            whole = max(sizes, default=0) * (2 if "allreduce" in op.name() else 1)
            self.counts.update(collectives=1, sent=whole * (ranks - 1) // ranks)
        return op(*args, **kwargs or {})
