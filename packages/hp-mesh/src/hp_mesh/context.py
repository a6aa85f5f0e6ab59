"""A rank's view of the mesh, and the small collectives over it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hp_mesh._compat import avoid_coalesced_gathers
from hp_mesh.devices import to_device
from hp_mesh.errors import MeshError
from hp_mesh.layout import Layout
from hp_mesh.processes import has_group
from hp_mesh.traits import Traits, traits_of

T = TypeVar("T")


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one along one axis only. `group` is None without a process group."""

    size: int = 1
    rank: int = 0
    group: "dist.ProcessGroup | None" = None

    def share(self, count: int) -> range:
        """Return this rank's contiguous part of `range(count)`. Earlier ranks take the remainder."""
        each, odd = divmod(count, self.size)
        start = self.rank * each + min(self.rank, odd)
        return range(start, start + each + (self.rank < odd))


class MeshContext:
    """A layout over the default process group, or over one process with no group. Every rank makes it.

    Ranks are numbered with TP innermost, then CP, DP and PP, so that the busiest axes share a machine.
    """

    def __init__(self, layout: Layout, device: torch.device, *, timeout_seconds: float = 1800) -> None:
        self.layout = layout
        self.device = device
        self.rank = dist.get_rank() if has_group() else 0
        self.size = dist.get_world_size() if has_group() else 1
        if layout.world_size != self.size:
            raise MeshError(
                f"the layout ({layout}) needs {layout.world_size} ranks, and there are {self.size}.\n"
                f"Use Layout.fit({self.size})."
            )
        if has_group():
            avoid_coalesced_gathers()
        self._timeout = timedelta(seconds=timeout_seconds)
        self._groups: dict[str, Any] = {}
        ranks = torch.arange(self.size, device="cpu")
        work = ranks.view(layout.pp, layout.dp, layout.cp, layout.tp)
        dense = ranks.view(layout.pp, layout.dp_replicate, layout.dp_shard, layout.tp)
        experts = ranks.view(layout.pp, -1, layout.edp_shard, layout.ep)
        self.pp, self.dp, self.cp, self.tp = (self._axis(work, dim) for dim in range(4))
        self.dp_replicate, self.dp_shard = (self._axis(dense, dim) for dim in (1, 2))
        self.edp_replicate, self.edp_shard, self.ep = (self._axis(experts, dim) for dim in (1, 2, 3))
        self.dp_cp = self._axis(work.flatten(1, 2), 1)  # these ranks' losses add up to the step's
        self.edp = self._axis(experts.flatten(1, 2), 1)
        self.pp_ends = self._axis(work[sorted({0, layout.pp - 1})], 0)  # the stages that tie weights
        self._dense = dense[self.pp.rank, ..., self.tp.rank]
        self._experts = experts[self.pp.rank, ..., self.ep.rank]

    @property
    def traits(self) -> Traits:
        return traits_of(self.device)

    @property
    def fsdp_mesh(self) -> DeviceMesh:
        """The mesh for `fully_shard`, which has one dimension for FSDP and two for HSDP."""
        return self._sharding_mesh(self._dense, dp_replicate=self.dp_replicate, dp_shard=self.dp_shard)

    @property
    def fsdp_tp_mesh(self) -> DeviceMesh:
        """`fsdp_mesh` with TP as one more dimension, for a DTensor that both shard."""
        ranks = self._dense[..., None] - self.tp.rank + torch.arange(self.tp.size, device="cpu")
        return self._sharding_mesh(ranks, dp_replicate=self.dp_replicate, dp_shard=self.dp_shard, tp=self.tp)

    @property
    def expert_mesh(self) -> DeviceMesh:
        """The mesh for `fully_shard` of this rank's experts."""
        return self._sharding_mesh(self._experts, edp_replicate=self.edp_replicate, edp_shard=self.edp_shard)

    def sub_mesh(self, axis: Axis) -> DeviceMesh:
        """Return one axis as a mesh for DTensors."""
        return DeviceMesh.from_group(_group_of(axis), self.device.type)

    def sum(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return each value's sum over all ranks, on the host, with one fp32 collective and one read."""
        flat = {name: value.detach().flatten().float() for name, value in values.items()}
        on_host = {name: value for name, value in flat.items() if value.is_cpu}
        # They go up together, without a wait. The order must not depend on where a rank has a value.
        if on_host and (len(on_host) < len(flat) or self.size > 1):
            joined = to_device(torch.cat([*on_host.values()]), self.device)
            flat |= zip(on_host, torch.split(joined, [len(one) for one in on_host.values()]), strict=True)
        total = torch.cat([*flat.values()])
        if self.size > 1:
            dist.all_reduce(total)
        parts = total.cpu().split([value.numel() for value in values.values()])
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

    def gather_objects(self, mine: T) -> list[T]:
        """Return each rank's picklable value, on every rank."""
        gathered: list[Any] = [mine] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, mine)
        return gathered

    def _axis(self, grid: torch.Tensor, dim: int) -> Axis:
        lines = grid.movedim(dim, -1).reshape(-1, grid.shape[dim]).tolist()
        mine = next((line for line in lines if self.rank in line), None)
        # Axes over the same ranks share a group, since each one costs connections and buffers.
        if has_group() and str(lines) not in self._groups:
            whole = len(lines[0]) == self.size
            self._groups[str(lines)] = (
                dist.group.WORLD if whole else dist.new_subgroups_by_enumeration(lines, self._timeout)[0]
            )
        return Axis(len(mine), mine.index(self.rank), self._groups.get(str(lines))) if mine else Axis()

    def _sharding_mesh(self, ranks: torch.Tensor, **axes: Axis) -> DeviceMesh:
        if len(ranks) == 1:
            ranks, axes = ranks[0], dict(list(axes.items())[1:])
        groups = [_group_of(axis) for axis in axes.values()]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=tuple(axes))


def _group_of(axis: Axis) -> "dist.ProcessGroup":
    if axis.group is None:
        raise MeshError("a device mesh needs a process group.\nOpen one with process_group(even_alone=True).")
    return axis.group
