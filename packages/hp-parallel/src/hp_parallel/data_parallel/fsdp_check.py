"""A check at run time that FSDP reshards and reduces what it was told to."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hp_parallel._compat import in_backward


class FSDPRuntimeCheck:
    """Raises RuntimeError where an FSDP unit differs from the plan. A sharded parameter is a DTensor."""

    def __init__(
        self, model: nn.Module, units: Sequence[nn.Module], ignored: set[nn.Parameter], *, reshards: bool
    ) -> None:
        names = {module: name for name, module in model.named_modules()}
        self._units, self._ignored, self._reshards = {names[unit]: unit for unit in units}, ignored, reshards
        self._planned, self._reductions = 0, Counter[str]()
        for name, unit in self._units.items():
            unit.register_forward_hook(partial(self._after_forward, name))
            cast(FSDPModule, unit).set_all_reduce_hook(partial(self._count_reduction, name))

    def before_micro_batch(self, *, reduces: bool) -> None:
        """Note whether the next backward is meant to reduce its gradients."""
        if reduces:
            self._planned += 1

    def after_round(self) -> None:
        """Check that every unit is resharded, and was reduced as often as planned."""
        if not self._planned and not self._reductions:
            return  # The round had no micro-batch.
        for name, unit in self._units.items():
            if not all(isinstance(parameter, DTensor) for parameter in self._managed(unit)):
                raise RuntimeError(f"{name} is still gathered after the step")
            nested = [u for u in self._units.values() if u is not unit and u in unit.modules()]
            own = self._managed(unit).difference(*(other.parameters() for other in nested))
            # Under HSDP the hook sees only the reduction that ends with the sum over replicas.
            planned = 1 if any(cast(DTensor, p).device_mesh.ndim > 1 for p in own) else self._planned
            if any(parameter.requires_grad for parameter in own) and self._reductions[name] != planned:
                raise RuntimeError(
                    f"the gradients of {name} were reduced {self._reductions[name]} times, not {planned}"
                )
        self._planned, self._reductions = 0, Counter()

    def _managed(self, unit: nn.Module) -> set[nn.Parameter]:
        return set(unit.parameters()) - self._ignored

    def _count_reduction(self, name: str, _: Any) -> None:
        self._reductions[name] += 1

    def _after_forward(self, name: str, unit: nn.Module, *_: Any) -> None:
        # A forward inside the backward is a recomputation, whose weights are needed at once.
        if in_backward():
            return
        if any(isinstance(parameter, DTensor) != self._reshards for parameter in self._managed(unit)):
            state = "still gathered" if self._reshards else "released"
            raise RuntimeError(f"{name} is {state} after its forward")
