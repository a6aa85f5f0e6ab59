"""Parallelism applied to a plain module, in one visible order."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hp_kernels import sum_gradients_in_fp32
from hp_mesh import MeshContext
from hp_parallel._compat import tree_leaves
from hp_parallel.activation_checkpoint import checkpoint_block, run_in_slices
from hp_parallel.config import ParallelConfig
from hp_parallel.data_parallel.external import ExternalParameters
from hp_parallel.data_parallel.parameters import Weights
from hp_parallel.data_parallel.placement import ParameterPlacement
from hp_parallel.data_parallel.precision import replace_data
from hp_parallel.data_parallel.replicated import ReplicatedParameters
from hp_parallel.expert_parallel.dispatch import apply_expert_parallel
from hp_parallel.pipeline.stages import StageEnd, drop_other_stages
from hp_parallel.plan.derive import derive_plan
from hp_parallel.plan.plan import Plan
from hp_parallel.plan.styles import holds_experts
from hp_parallel.tensor_parallel.dropout import has_dropout, separate_dropout_masks
from hp_parallel.tensor_parallel.layers import apply_tensor_parallel
from hp_parallel.wrapping import Forward, wrap_forward


def distribute(
    module: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: MeshContext,
    config: ParallelConfig | None = None,
    *,
    plan: Plan | None = None,
    names_from: nn.Module | None = None,
    shard: Callable[[], object] | None = None,
    tokenwise: Sequence[nn.Module] = (),
) -> Weights:
    """Lay `module` out over `mesh`, in place. `blocks` are the units to shard, checkpoint and compile.

    Parameters on `meta` get empty storage, to be filled with `Weights.assign`; real ones must be
    equal on all ranks. Buffers keep their values. If `module` only wraps a model, pass that as `names_from`.
    A plan that does not fit raises PlanError before anything is changed. With `shard`, data parallelism
    and activation checkpointing are the caller's: it is called to shard what the other axes leave.
    The `tokenwise` modules, which must treat each token alone, run in slices of `config.mlp_chunk_tokens`.
    """
    config, model = config or ParallelConfig(), module if names_from is None else names_from
    plan = plan or derive_plan(model, blocks, mesh.layout)
    specs = plan.check(model, mesh.layout)
    parameters = dict(model.named_parameters())
    placements = {name: ParameterPlacement.of(p, specs[name], mesh) for name, p in parameters.items()}
    first_names = {parameter: name for name, parameter in parameters.items()}
    names = {name: first_names[p] for name, p in model.named_parameters(remove_duplicate=False)}
    module_names = {part: name for name, part in model.named_modules()}
    experts = [model.get_submodule(name) for name, style in plan.styles.items() if style == "experts"]
    with_dropout = [block for block in blocks if mesh.tp.size > 1 and has_dropout(block)]

    apply_tensor_parallel(model, [module_names[block] for block in blocks], plan, mesh)
    # Slices lie outside TP's gathers, and inside EP's exchange, whose ranks differ in their tokens.
    for part in tokenwise if config.mlp_chunk_tokens else ():
        run_in_slices(part, config.mlp_chunk_tokens)
    for stacked in experts:
        apply_expert_parallel(stacked, mesh, sequence_parallel=plan.sequence_parallel)
    if with_dropout and shard:
        warnings.warn(
            "dropout masks repeat across TP ranks, since a captured graph cannot switch generators. "
            "Use tp_size=1, or set dropout to 0.",
            stacklevel=2,
        )
    elif with_dropout:
        separate_dropout_masks(model, [module_names[block] for block in with_dropout], plan, mesh)
    drop_other_stages(model, plan, mesh)
    for name, placement in placements.items():
        if placement.ranges and placement.held:
            replace_data(parameters[name], placement.shard(parameters[name].detach()))
    if config.compute_dtype.itemsize == 2:
        wrap_forward(module, _with_fp32_sums)
    if shard:
        return ExternalParameters(model, names, placements, mesh, config.compute_dtype, shard)
    all_blocks, held = blocks, set(model.modules())
    blocks, experts = ([unit for unit in units if unit in held] for units in (blocks, experts))

    # The compiler and FSDP are slow to import, and one process may need neither.
    if config.activation_checkpointing == "offload":
        from hp_parallel.offload import offload_block

        for block in blocks:
            offload_block(block)
    else:
        compiled = _blocks_to_compile(all_blocks, with_dropout, plan, mesh, config)
        if compiled:  # These include the blocks of other pipeline stages, so all ranks get here or none.
            from hp_parallel.compiled import compile_blocks

            compile_blocks([b for b in compiled if b in blocks], config.activation_checkpointing, mesh)
        if config.activation_checkpointing != "none":
            for block in (block for block in blocks if block not in compiled):
                checkpoint_block(block, selective=config.activation_checkpointing == "selective")
    sharded_experts = mesh.edp_shard.size > 1 and any(placement.expert for placement in placements.values())
    sharded = (mesh.dp_shard.size > 1 or sharded_experts) and not config.replicate
    if not sharded and not config.cpu_offload:
        return ReplicatedParameters(model, names, placements, mesh, config.compute_dtype, config.master_dtype)
    from hp_parallel.data_parallel.fsdp import FSDPParameters

    return FSDPParameters(module, model, blocks, experts, names, placements, mesh, config)


def compiles_by_default(blocks: Sequence[nn.Module], mesh: MeshContext, dtype: torch.dtype) -> bool:
    """Return whether `distribute` would compile all these blocks, and can. Every rank calls it."""
    if not _is_worth_compiling(mesh, dtype) or any(holds_experts(b) or has_dropout(b) for b in blocks):
        return False
    from hp_parallel.compiled import compiler_works

    return compiler_works(mesh)


def _is_worth_compiling(mesh: MeshContext, dtype: torch.dtype) -> bool:
    return mesh.traits.compiles and dtype.itemsize == 2


def _with_fp32_sums(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Run a forward in 16 bits, and make its backward sum over tokens in fp32."""
    try:
        output = forward(*args, **kwargs)
    except StageEnd as end:
        sum_gradients_in_fp32(*(tensor for tensor in (end.hidden, end.loss) if tensor is not None))
        raise
    sum_gradients_in_fp32(*(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)))
    return output


def _blocks_to_compile(
    blocks: Sequence[nn.Module],
    with_dropout: Sequence[nn.Module],
    plan: Plan,
    mesh: MeshContext,
    config: ParallelConfig,
) -> list[nn.Module]:
    by_default = _is_worth_compiling(mesh, config.compute_dtype)
    wanted = by_default if config.compile_blocks is None else config.compile_blocks
    # The zero-bubble schedule takes the linear layers' backward apart.
    # Slices would need a graph for each count.
    if not wanted or config.mlp_chunk_tokens or (plan.stages and plan.schedule == "zero_bubble"):
        return []
    if with_dropout:
        warnings.warn(
            "blocks with dropout are not compiled under TP, which is slower: "
            "a compiled graph cannot give each rank its own masks",
            stacklevel=3,
        )
    # Routers are watched through hooks, and experts may be exchanged and gathered by themselves.
    return [block for block in blocks if block not in with_dropout and not holds_experts(block)]
