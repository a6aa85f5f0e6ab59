"""Parallelism applied to a plain module, in one visible order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from hp_mesh import MeshContext
from hp_parallel.replicated import ReplicatedWeights
from hp_parallel.weights import Weights


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    compute_dtype: torch.dtype = torch.float32
    activation_checkpointing: Literal["none", "selective", "full"] = "none"
    reshard_after_forward: bool = True
    reduce_once: bool = False  # keep whole fp32 gradients until the step's last micro-batch
    cpu_offload: bool = False


def distribute(
    module: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: MeshContext,
    config: ParallelConfig | None = None,
    *,
    names_from: nn.Module | None = None,
) -> Weights:
    """Lay `module` out over `mesh`, in place. `blocks` are the units to shard and to recompute.

    Parameters on `meta` get empty storage, to be filled with `Weights.assign`; real ones must be equal
    on all ranks. Buffers keep their values. If `module` only wraps a model, pass that as `names_from`.
    """
    config = config or ParallelConfig()
    named = module if names_from is None else names_from
    # FSDP and recomputation are slow to import, and one process may need neither.
    if config.activation_checkpointing != "none":
        from hp_parallel.recompute import recompute

        for block in blocks:
            recompute(block, selective=config.activation_checkpointing == "selective")
    if mesh.layout.dp_shard == 1 and not config.cpu_offload:
        return ReplicatedWeights(module, named, mesh, config.compute_dtype)
    from hp_parallel.sharded import ShardedWeights

    return ShardedWeights(
        module,
        named,
        blocks,
        mesh,
        config.compute_dtype,
        reshard_after_forward=config.reshard_after_forward,
        reduce_once=config.reduce_once,
        cpu_offload=config.cpu_offload,
    )
