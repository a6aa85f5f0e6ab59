"""Stand-ins for the modules of other pipeline stages, so that a model's own forward runs on each stage."""

from typing import Any

import torch
from torch import Tensor, nn

from hp_mesh import MeshContext
from hp_parallel.plan.plan import Plan
from hp_parallel.wrapping import hidden_input


class StageEnd(Exception):
    """Ends a forward where its stage ends. A forward that catches it may set `loss`, and must raise it on."""

    def __init__(self, hidden: Tensor) -> None:
        super().__init__()
        self.hidden = hidden
        self.loss: Tensor | None = None  # The stage adds this term to the step's loss.


class PPMissingLayer(nn.Module):
    """Stands in for another stage's module, and has its plain attributes.

    Before the running stage it returns `received`, that stage's input. After it, it raises StageEnd.
    """

    def __init__(
        self, module: nn.Module, received: Tensor | None = None, device: torch.device | None = None
    ) -> None:
        super().__init__()
        self.embedding_dim: int | None = None
        self._received = received
        # Models ask it for its device.
        self.weight = torch.empty(0, device=device) if received is None else received.new_empty(0)
        vars(self).update({key: value for key, value in vars(module).items() if _is_plain(key, value)})

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        given = hidden_input(args, kwargs)
        if self._received is None:
            raise StageEnd(given)
        if given.is_floating_point() or self.embedding_dim is None:
            return self._received
        return self._received.new_zeros(*given.shape, self.embedding_dim)


def _is_plain(key: str, value: object) -> bool:
    return not key.startswith("_") and isinstance(value, str | int | float | None)


def drop_other_stages(model: nn.Module, plan: Plan, mesh: MeshContext) -> None:
    """Put a PPMissingLayer in place of each module that none of this rank's stages runs."""
    mine = {name for names in plan.stages[mesh.pp.rank :: mesh.pp.size] for name in names}
    for name in {name for names in plan.stages for name in names} - mine:
        model.set_submodule(name, PPMissingLayer(model.get_submodule(name), device=mesh.device))
