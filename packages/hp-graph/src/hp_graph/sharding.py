"""A model's parameters as FSDP2 would hold them, and what a graph needs to know about each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from hp_graph._compat import StridedShard, buffer_table, make_contiguous_strides_for, parameter_table
from hp_graph.config import GraphParallelPlan, PassConfig
from hp_graph.nodes import ROOT
from hp_mesh import Axis, Layout, MeshContext, MeshError, World, local_part
from hp_parallel import fp32_parameters


@dataclass(frozen=True)
class DTensorLayout:
    """The mesh, placements and whole shape of a DTensor, without its values."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size

    @classmethod
    def of(cls, tensor: Tensor) -> "DTensorLayout | None":
        """Return a DTensor's layout, or None for a plain tensor."""
        return (
            cls(tensor.device_mesh, tensor.placements, tensor.shape) if isinstance(tensor, DTensor) else None
        )

    def wrap(self, local: Tensor) -> Tensor:
        """Return a DTensor in this layout, whose local shard is `local`."""
        stride = make_contiguous_strides_for(self.shape)
        return DTensor.from_local(local, self.mesh, self.placements, shape=self.shape, stride=stride)


@dataclass(frozen=True)
class GraphParameter:
    """One parameter of the model, as an input of the graph."""

    name: str
    slots: list[tuple[dict[str, Any], str]]  # a module's table and a key; a tied parameter has several
    unit: str
    sharded: bool
    shape: torch.Size  # This is the shape that this rank computes on, once it is gathered.
    tensor_parallel: DTensorLayout | None
    keep_in_fp32: bool

    @property
    def parameter(self) -> nn.Parameter:
        table, key = self.slots[0]
        parameter: nn.Parameter = table[key]
        return parameter


def mesh_for(config: PassConfig, given: MeshContext | None, tp: int, device: torch.device) -> MeshContext:
    """Return the given mesh if it shards as `config` asks, and otherwise a new one that does."""
    world = World.current()
    layout = given.layout if given else Layout.fit(world.size, tp=tp)
    if max(layout.pp, layout.ep) > 1:
        raise MeshError(f"graph mode has no passes for PP or EP, and the mesh is {layout}.\nUse FSDP and TP.")
    usual = world.local_size // layout.tp if config.dp_mode == "hsdp" and not given else layout.dp_shard
    degree = 1 if config.replicates else config.fsdp_degree or usual
    if given and degree == layout.dp_shard:
        return given
    return MeshContext(Layout.fit(world.size, tp=layout.tp, cp=layout.cp, dp_shard=degree), device)


def units_of(model: nn.Module, plan: GraphParallelPlan) -> list[str]:
    """Return what is gathered and recomputed as one: the outermost lists' items, or else the children."""

    def items(module: nn.Module, prefix: str) -> list[str]:
        if isinstance(module, nn.ModuleList | nn.Sequential):
            return [prefix + key for key, _ in module.named_children()]
        return [name for key, child in module.named_children() for name in items(child, f"{prefix}{key}.")]

    names = items(model, "") or [key for key, _ in model.named_children()]
    names += [m for m in plan.marked(model) if m and not any(_inside(m, n) or _inside(n, m) for n in names)]
    outermost = (name for name in names if not any(name != other and _inside(name, other) for other in names))
    return [name for name in outermost if next(model.get_submodule(name).parameters(), None) is not None]


def shard(
    model: nn.Module, units: Sequence[str], plan: GraphParallelPlan, mesh: MeshContext
) -> list[GraphParameter]:
    """Replace the parameters, and move the model to the mesh's device. Those on `meta` get empty storage."""
    marked, aliases = plan.marked(model), dict[nn.Parameter, list[str]]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    meshes, in_fp32, found = _Meshes(mesh), fp32_parameters(model), []
    for parameter, names in aliases.items():
        own_units = {next((unit for unit in units if _inside(name, unit)), ROOT) for name in names}
        unit = own_units.pop() if len(own_units) == 1 else ROOT
        is_marked = any(_inside(name, module) for name in names for module in marked)
        sharded = is_marked and mesh.dp_shard.size > 1 and parameter.ndim > 0
        slots = [
            (parameter_table(model.get_submodule(module)), key)
            for module, _, key in (name.rpartition(".") for name in names)
        ]
        local, tp_layout = local_part(parameter), DTensorLayout.of(parameter)
        if tp_layout is not None:
            meshes.check_is_tp(names[0], tp_layout.mesh)
        described = GraphParameter(
            names[0], slots, unit, sharded, local.shape, tp_layout, parameter in in_fp32
        )
        value = _local_shard(local, sharded, mesh)
        value = meshes.sharded(value, described, parameter.shape) if sharded else like(parameter, value)
        if sharded or parameter.is_meta or tp_layout is not None:
            parameter = nn.Parameter(value, parameter.requires_grad)
        else:
            parameter.data = value
        for table, key in slots:
            table[key] = parameter
        found.append(described)
    for module in model.modules():
        for key, buffer in module.named_buffers(recurse=False):
            buffer_table(module)[key] = buffer.to(mesh.device)
    return found


def rows_per_shard(rows: int, axis: Axis) -> int:
    """Return a shard's rows as FSDP2 counts them. The last ranks may hold fewer, or none."""
    return -(-rows // axis.size)


def like(other: Tensor, local: Tensor) -> Tensor:
    """Return `local` as the local shard of a tensor that is laid out like `other`."""
    return layout.wrap(local) if (layout := DTensorLayout.of(other)) else local


def _inside(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def _local_shard(local: Tensor, sharded: bool, mesh: MeshContext) -> Tensor:
    if not local.is_meta:
        local = local.to(mesh.device).contiguous()
        # Replicas that began apart would stay apart.
        if mesh.dp_cp.size > 1:
            dist.broadcast(local, group=mesh.dp_cp.group, group_src=0)
    if sharded:
        rows = rows_per_shard(len(local), mesh.dp_shard)
        local = local[rows * mesh.dp_shard.rank :][:rows].clone()
    return torch.empty_like(local, device=mesh.device) if local.is_meta else local


class _Meshes:
    """Makes sharded parameters' DTensors, on device meshes that are made once."""

    def __init__(self, mesh: MeshContext) -> None:
        self._mesh, self._made = mesh, dict[bool, DeviceMesh]()

    def check_is_tp(self, name: str, theirs: DeviceMesh) -> None:
        tp = self._mesh.tp
        if not tp.group or theirs.mesh.tolist() != dist.get_process_group_ranks(tp.group):
            raise MeshError(
                f"{name} is already spread over the ranks {theirs.mesh.tolist()}, which are not the mesh's "
                "TP ranks.\n"
                "Give an unsharded model, or shard it over mesh_context.sub_mesh(mesh_context.tp)."
            )

    def sharded(self, local: Tensor, described: GraphParameter, shape: torch.Size) -> Tensor:
        mesh, tp_layout = self._mesh, described.tensor_parallel
        inner: tuple[Placement, ...] = () if tp_layout is None else tp_layout.placements
        if bool(inner) not in self._made:
            self._made[bool(inner)] = mesh.fsdp_tp_mesh if inner else mesh.fsdp_mesh
        rows = StridedShard(0, split_factor=mesh.tp.size) if Shard(0) in inner else Shard(0)
        placements = (Replicate(), rows, *inner) if mesh.dp_replicate.size > 1 else (rows, *inner)
        return DTensorLayout(self._made[bool(inner)], placements, shape).wrap(local)
