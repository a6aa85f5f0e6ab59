"""A model's parameters as FSDP2 would hold them, and what a graph needs to know about each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from hp_graph.config import GraphParallelPlan, PassConfig
from hp_graph.nodes import ROOT
from hp_mesh import Axis, Layout, MeshContext, MeshError, World, local_part


@dataclass(frozen=True)
class Spread:
    """A DTensor without its values."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size

    @classmethod
    def of(cls, tensor: Tensor) -> "Spread | None":
        return (
            cls(tensor.device_mesh, tensor.placements, tensor.shape) if isinstance(tensor, DTensor) else None
        )

    def around(self, local: Tensor) -> Tensor:
        stride = make_contiguous_strides_for(self.shape)
        return DTensor.from_local(local, self.mesh, self.placements, shape=self.shape, stride=stride)


@dataclass(frozen=True)
class Held:
    name: str
    owners: list[tuple[nn.Module, str]]  # several if it is tied
    unit: str
    sharded: bool
    shape: torch.Size  # that this rank computes on
    tensor_parallel: Spread | None

    @property
    def parameter(self) -> nn.Parameter:
        module, key = self.owners[0]
        return module._parameters[key]  # type: ignore[return-value]


def mesh_for(config: PassConfig, given: MeshContext | None, tp: int, device: torch.device) -> MeshContext:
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
    """What is gathered and recomputed as one: the items of the outermost lists, else the model's children."""

    def items(module: nn.Module, prefix: str) -> list[str]:
        if isinstance(module, nn.ModuleList | nn.Sequential):
            return [prefix + key for key, _ in module.named_children()]
        return [name for key, child in module.named_children() for name in items(child, f"{prefix}{key}.")]

    names = items(model, "") or [key for key, _ in model.named_children()]
    names += [m for m in plan.marked(model) if m and not any(_inside(m, n) or _inside(n, m) for n in names)]
    outermost = (name for name in names if not any(name != other and _inside(name, other) for other in names))
    return [name for name in outermost if next(model.get_submodule(name).parameters(), None) is not None]


def shard(model: nn.Module, units: Sequence[str], plan: GraphParallelPlan, mesh: MeshContext) -> list[Held]:
    """Replace the parameters, and move the model to the mesh's device. Those on `meta` get empty storage."""
    marked, aliases = plan.marked(model), dict[nn.Parameter, list[str]]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    meshes, found = _Meshes(mesh), []
    for parameter, names in aliases.items():
        homes = {next((unit for unit in units if _inside(name, unit)), ROOT) for name in names}
        sharded = (
            mesh.dp_shard.size > 1
            and parameter.ndim > 0
            and any(_inside(n, m) for n in names for m in marked)
        )
        owners = [
            (model.get_submodule(module), key) for module, _, key in (name.rpartition(".") for name in names)
        ]
        local, spread = local_part(parameter), Spread.of(parameter)
        if spread is not None:
            meshes.check_is_tp(names[0], spread.mesh)
        held = Held(names[0], owners, homes.pop() if len(homes) == 1 else ROOT, sharded, local.shape, spread)
        value = _own_part(local, sharded, mesh)
        value = meshes.sharded(value, held, parameter.shape) if sharded else like(parameter, value)
        if sharded or parameter.is_meta or spread is not None:
            parameter = nn.Parameter(value, parameter.requires_grad)
        else:
            parameter.data = value
        for module, key in owners:
            module._parameters[key] = parameter
        found.append(held)
    for module in model.modules():
        for key, buffer in module.named_buffers(recurse=False):
            module._buffers[key] = buffer.to(mesh.device)
    return found


def rows_a_shard(rows: int, axis: Axis) -> int:
    """As FSDP2 cuts: the last ranks may hold fewer, or none."""
    return -(-rows // axis.size)


def like(other: Tensor, local: Tensor) -> Tensor:
    """`local` as a part of a tensor that is spread like `other`."""
    return spread.around(local) if (spread := Spread.of(other)) else local


def _inside(name: str, module: str) -> bool:
    return not module or f"{name}.".startswith(f"{module}.")


def _own_part(local: Tensor, sharded: bool, mesh: MeshContext) -> Tensor:
    if not local.is_meta:
        local = local.to(mesh.device).contiguous()
        # Replicas that began apart would stay apart.
        if mesh.dp_cp.size > 1:
            dist.broadcast(local, group=mesh.dp_cp.group, group_src=0)
    if sharded:
        rows = rows_a_shard(len(local), mesh.dp_shard)
        local = local[rows * mesh.dp_shard.rank :][:rows].clone()
    return torch.empty_like(local, device=mesh.device) if local.is_meta else local


class _Meshes:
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

    def sharded(self, local: Tensor, held: Held, shape: torch.Size) -> Tensor:
        mesh, spread = self._mesh, held.tensor_parallel
        inner: tuple[Placement, ...] = () if spread is None else spread.placements
        if bool(inner) not in self._made:
            self._made[bool(inner)] = mesh.fsdp_tp_mesh if inner else mesh.fsdp_mesh
        rows = _StridedShard(0, split_factor=mesh.tp.size) if Shard(0) in inner else Shard(0)
        placements = (*[Replicate()] * (mesh.dp_replicate.size > 1), rows, *inner)
        return Spread(self._made[bool(inner)], placements, shape).around(local)
