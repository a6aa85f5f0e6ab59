"""Parallelism applied to a plain module, in one visible order."""

from collections.abc import Callable, Sequence

from torch import nn

from hp_mesh import MeshContext
from hp_parallel.config import ParallelConfig
from hp_parallel.data_parallel.external import ExternalParameters
from hp_parallel.data_parallel.parameters import ShardedParameters, replace_data
from hp_parallel.data_parallel.placement import ParameterPlacement
from hp_parallel.data_parallel.replicated import ReplicatedParameters
from hp_parallel.expert_parallel.dispatch import dispatch
from hp_parallel.pipeline.pipeline import drop_other_stages
from hp_parallel.plan.derive import derive_plan
from hp_parallel.plan.module_kinds import holds_experts
from hp_parallel.plan.plan import Plan
from hp_parallel.tensor_parallel.layers import split_computation


def distribute(
    module: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: MeshContext,
    config: ParallelConfig | None = None,
    *,
    plan: Plan | None = None,
    names_from: nn.Module | None = None,
    shard: Callable[[], object] | None = None,
) -> ShardedParameters:
    """Lay `module` out over `mesh`, in place. `blocks` are the units to shard and to recompute.

    Parameters on `meta` get empty storage, to be filled with `ShardedParameters.assign`; real ones must be equal
    on all ranks. Buffers keep their values. If `module` only wraps a model, pass that as `names_from`.
    A plan that does not fit raises PlanError before anything is changed. With `shard`, data parallelism
    and recomputation are the caller's: it is called to shard what the other axes leave.
    """
    config, model = config or ParallelConfig(), module if names_from is None else names_from
    plan = plan or derive_plan(model, blocks, mesh.layout)
    shares = plan.check(model, mesh.layout)
    parameters = dict(model.named_parameters())
    places = {
        name: ParameterPlacement.of(parameter, shares[name], mesh) for name, parameter in parameters.items()
    }
    first_names = {parameter: name for name, parameter in parameters.items()}
    names = {name: first_names[p] for name, p in model.named_parameters(remove_duplicate=False)}
    module_names = {part: name for name, part in model.named_modules()}
    experts = [model.get_submodule(name) for name, style in plan.styles.items() if style == "experts"]

    split_computation(model, [module_names[block] for block in blocks], plan, mesh)
    for stacked in experts:
        dispatch(stacked, mesh, tokens_are_cut=plan.sequence_parallel)
    drop_other_stages(model, plan, mesh)
    for name, place in places.items():
        if place.runs and place.held:
            replace_data(parameters[name], place.cut(parameters[name].detach()))
    if shard:
        return ExternalParameters(model, names, places, mesh, config.compute_dtype, shard)
    held = set(model.modules())
    blocks, experts = ([unit for unit in units if unit in held] for units in (blocks, experts))

    # The compiler, FSDP and recomputation are slow to import, and one process may need none.
    if compiled := _to_compile(blocks, plan, mesh, config):
        from hp_parallel.compiled import compile_blocks

        compile_blocks(compiled, config.activation_checkpointing)
    if config.activation_checkpointing != "none":
        from hp_parallel.activation_checkpoint import recompute

        for block in (block for block in blocks if block not in compiled):
            recompute(block, selective=config.activation_checkpointing == "selective")
    sharded_experts = mesh.edp_shard.size > 1 and any(place.expert for place in places.values())
    if mesh.dp_shard.size == 1 and not sharded_experts and not config.cpu_offload:
        return ReplicatedParameters(model, names, places, mesh, config.compute_dtype)
    from hp_parallel.data_parallel.fsdp import FSDPParameters

    return FSDPParameters(module, model, blocks, experts, names, places, mesh, config)


def _to_compile(
    blocks: Sequence[nn.Module], plan: Plan, mesh: MeshContext, config: ParallelConfig
) -> list[nn.Module]:
    usual = mesh.device.type == "cuda" and config.compute_dtype.itemsize == 2
    wanted = usual if config.compile_blocks is None else config.compile_blocks
    # Zero bubble takes the linear layers' backward apart.
    if not wanted or (plan.stages and plan.schedule == "zero_bubble"):
        return []
    # Routers are watched through hooks, and experts may be exchanged and gathered by themselves.
    return [block for block in blocks if not holds_experts(block)]
