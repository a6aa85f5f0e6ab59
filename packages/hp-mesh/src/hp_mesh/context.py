"""A rank's view of the mesh, and the small collectives over it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hp_mesh.errors import MeshError
from hp_mesh.layout import Layout
from hp_mesh.processes import has_group

T = TypeVar("T")


class MeshContext:
    """A layout over the default process group, or over one process with no group."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self.rank = dist.get_rank() if has_group() else 0
        self.size = dist.get_world_size() if has_group() else 1
        if layout.world_size != self.size:
            raise MeshError(
                f"the layout ({layout}) needs {layout.world_size} ranks, and there are {self.size}.\n"
                f"Use Layout.fit({self.size})."
            )
        self._mesh: DeviceMesh | None = None
        if has_group():
            sizes = (layout.dp_replicate, layout.dp_shard)
            self._mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("dp_replicate", "dp_shard"))

    @property
    def dp_rank(self) -> int:
        """Which share of a step's data this rank takes."""
        return self.rank

    @property
    def dp_size(self) -> int:
        return self.layout.dp_replicate * self.layout.dp_shard

    @property
    def fsdp_mesh(self) -> DeviceMesh:
        """The mesh for `fully_shard`: one dimension for FSDP, two for HSDP."""
        if self._mesh is None:
            raise MeshError("FSDP needs a process group.\nOpen one with process_group(even_alone=True).")
        return self._mesh if self.layout.dp_replicate > 1 else self._mesh["dp_shard"]

    def sum(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Each value summed over all ranks, on the host: one fp32 collective, one read from the device."""
        flat = torch.cat(
            [value.detach().flatten().to(self.device, torch.float32) for value in values.values()]
        )
        if self.size > 1:
            dist.all_reduce(flat)
        parts = flat.cpu().split([value.numel() for value in values.values()])
        return {name: part.view(values[name].shape) for name, part in zip(values, parts, strict=True)}

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. Every rank waits, then gets its result or its exception."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except Exception as error:
                dist.broadcast_object_list([None, error], src=0)
                raise
        dist.broadcast_object_list(outcome, src=0)
        if outcome[1] is not None:
            raise outcome[1]
        return cast(T, outcome[0])
