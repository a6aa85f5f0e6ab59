"""One optimizer over all parameter groups."""

from collections.abc import Collection, Sequence

import torch

from hp_mesh import MeshContext
from hp_parallel import Muon, Weights
from hp_trainer.config.sections import training
from hp_trainer.optim.adamw import AdamW
from hp_trainer.optim.groups import MOMENTS, ParamGroup
from hp_trainer.optim.lean_adamw import LeanAdamW


class Optimizer:
    """It updates each group with that group's optimizer. `dtype` is the one that the model computes in.

    The `rounded` parameters hold bf16 values, and `seed` decides how their updates are rounded.
    """

    def __init__(
        self,
        parameters: Weights,
        groups: Sequence[ParamGroup],
        config: training.Optimizer,
        mesh: MeshContext,
        dtype: torch.dtype,
        rounded: Collection[str] = (),
        seed: int = 0,
    ) -> None:
        self._groups, self._peak = groups, config.lr
        self._kinds = {name: group.optimizer for group in groups for name in group.names}
        self._adamw = AdamW(
            parameters.trainable, [n for n in self._names("adamw") if n not in rounded], config
        )
        self._lean = LeanAdamW(parameters, set(self._names("adamw_8bit")), rounded, config, seed)
        self.packed = self._lean.packed
        self._muon = Muon(parameters, self._names("muon"), mesh, dtype)
        self.moments = self._adamw.moments | self._lean.moments | self._muon.moments

    def step(self, number: int, rates: list[float], divide_gradients_by: float) -> None:
        """Make update `number`, counted from 1, at each group's rate. Every rank calls it."""
        of_muon: dict[str, tuple[float, float]] = {}
        for group, lr in zip(self._groups, rates, strict=True):
            if group.optimizer != "muon":
                self._adamw.step(group, lr, number, divide_gradients_by)
                self._lean.step(group, lr, number, divide_gradients_by)
            else:
                of_muon |= dict.fromkeys(group.names, (lr, group.weight_decay))
        if of_muon:
            self._muon.step(of_muon, divide_gradients_by)

    def learning_rates(self, lr: float | None = None, factor: float = 1.0) -> list[float]:
        """Return each group's rate. `lr` replaces `optimizer.lr`, and other rates keep their ratio to it."""
        rates = [group.lr for group in self._groups]
        if lr is not None:
            ratio = lr / self._peak if self._peak else 1.0
            rates = [lr if rate == self._peak else rate * ratio for rate in rates]
        return [rate * factor for rate in rates]

    def moment_names(self, name: str) -> tuple[str, ...]:
        """Return the names of a parameter's moments, whichever rank holds it. 8-bit ones have none."""
        return MOMENTS[self._kinds[name]]

    def clear(self) -> None:
        for moments in self.moments.values():
            for moment in moments:
                moment.zero_()

    def _names(self, optimizer: str) -> list[str]:
        return [name for name, kind in self._kinds.items() if kind == optimizer]


def clip_divisor(norm: float, max_norm: float) -> float:
    """Return what to divide the gradients by, to clip as `clip_grad_norm_` does. A `max_norm` of 0 is off."""
    return max((norm + 1e-6) / max_norm, 1.0) if max_norm else 1.0
