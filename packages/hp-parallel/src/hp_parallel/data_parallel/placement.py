"""Which part of a whole parameter this rank's module holds, and which other ranks hold the same."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hp_mesh import Axis, MeshContext
from hp_parallel.plan.plan import ShardSpec


@dataclass(frozen=True)
class ParameterPlacement:
    """A parameter's layout under TP, EP and PP, as this rank sees it. FSDP may shard that part further."""

    shape: torch.Size  # This is the whole parameter's.
    trainable: bool
    dim: int
    ranges: tuple[range, ...]  # The rank holds these ranges of `dim`, concatenated; with none, it holds all.
    expert: bool
    copies: tuple[Axis, ...]  # Ranks along these axes hold the same part. Data parallelism is not among them.
    held: bool  # This is false if the parameter belongs to other pipeline stages.

    @classmethod
    def of(cls, parameter: nn.Parameter, spec: ShardSpec, mesh: MeshContext) -> "ParameterPlacement":
        """Return what `spec` means for this rank of `mesh`."""
        split, dim, ranges = spec.split, 0, []
        if split is not None:
            dim = split.dim % parameter.ndim
            size = parameter.shape[dim] // split.parts
            own = (mesh.tp if split.axis == "tp" else mesh.ep).share(size)
            ranges = [range(part * size + own.start, part * size + own.stop) for part in range(split.parts)]
        # TP ranks are among an expert's data-parallel ones.
        copies = [mesh.tp] if split is None and not spec.expert else []
        if len(spec.stage_ranks) > 1:
            copies.append(mesh.pp if len(spec.stage_ranks) == mesh.pp.size else mesh.pp_ends)
        held = mesh.pp.rank in spec.stage_ranks
        return cls(
            parameter.shape, parameter.requires_grad, dim, tuple(ranges), spec.expert, tuple(copies), held
        )

    def shard(self, whole: Tensor) -> Tensor:
        """Return this rank's part of the whole parameter."""
        return torch.cat([whole.narrow(self.dim, part.start, len(part)) for part in self.ranges], self.dim)
