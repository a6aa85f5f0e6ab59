"""Which part of a whole parameter this rank's module holds, and who else holds it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hp_mesh import Axis, MeshContext
from hp_parallel.plan.plan import ShardSpec


@dataclass(frozen=True)
class ParameterPlacement:
    """The module's tensor is `runs` of the whole's dimension `dim`, end to end. FSDP may cut that further."""

    shape: torch.Size
    trainable: bool
    dim: int
    runs: tuple[range, ...]  # none: all of it
    expert: bool
    copies: tuple[Axis, ...]  # beside data parallelism, the axes along which ranks hold the same
    held: bool  # False: it belongs to other pipeline stages

    @classmethod
    def of(cls, parameter: nn.Parameter, share: ShardSpec, mesh: MeshContext) -> "ParameterPlacement":
        split, dim, runs = share.split, 0, []
        if split is not None:
            dim = split.dim % parameter.ndim
            size = parameter.shape[dim] // split.parts
            mine = (mesh.tp if split.axis == "tp" else mesh.ep).share(size)
            runs = [range(part * size + mine.start, part * size + mine.stop) for part in range(split.parts)]
        # TP ranks are among an expert's data-parallel ones.
        copies = [mesh.tp] if split is None and not share.expert else []
        if len(share.stage_ranks) > 1:
            copies.append(mesh.pp if len(share.stage_ranks) == mesh.pp.size else mesh.pp_ends)
        held = mesh.pp.rank in share.stage_ranks
        return cls(
            parameter.shape, parameter.requires_grad, dim, tuple(runs), share.expert, tuple(copies), held
        )

    def cut(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(self.dim, run.start, len(run)) for run in self.runs], self.dim)
