"""Writes one rank's shards of a checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

# torch keeps a file's tensors on the host until that file ends.
_FILE_BYTES = 1 << 28


class Writer(dcp.FileSystemWriter):
    """It holds few copies on the host, and never touches another GPU. `files` are those that it wrote."""

    def __init__(self, draft: Path) -> None:
        # Copying ahead would pin the copies, on the first GPU's stream.
        super().__init__(draft, sync_files=True, per_thread_copy_ahead=0)
        self._draft, self.files = draft, list[Path]()

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = []
        for number, items in enumerate(_in_files(plan.items)):
            names = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number or ''}")
            results += super().write_data(replace(plan, items=items, storage_data=names), planner).wait()
        self.files += {self._draft / result.storage_data.relative_path for result in results}
        (done := Future[Any]()).set_result(results)
        return done

    def save_alone(self, planner: dcp.SavePlanner, rank: int) -> None:
        """Write the shards, with an index of this rank's own. It needs no other rank."""
        self._draft.mkdir(parents=True, exist_ok=True)
        plans, index = planner.create_global_plan([planner.create_local_plan()])
        # A plan's place in the list names its files.
        plan = self.prepare_global_plan([dcp.SavePlan([])] * rank + plans)[rank]
        if plan.items or rank == 0:
            results = self.write_data(plan, planner).wait()
            self.set_up_storage_writer(True, rank=rank, use_collectives=False)
            self.finish(index, [results])
            self.files.append(self._draft / f"__{rank}.metadata")


def _in_files(items: Sequence[dcp.WriteItem]) -> Iterator[list[dcp.WriteItem]]:
    """Yield the items of each file. A larger one than a file takes stands alone."""
    held, room = list[dcp.WriteItem](), _FILE_BYTES
    for item in items:
        assert item.tensor_data
        size = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if held and size > room:
            yield held
            held, room = [], _FILE_BYTES
        held.append(item)
        room -= size
    if held:
        yield held
