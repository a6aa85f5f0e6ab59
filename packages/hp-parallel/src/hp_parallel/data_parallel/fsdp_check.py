"""Watching that FSDP releases and reduces what it was told to."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


class FSDPRuntimeCheck:
    """Raises RuntimeError where a unit differs from the plan. A sharded parameter is a DTensor."""

    def __init__(self, model: nn.Module, units: Sequence[nn.Module], *, released: bool) -> None:
        names = {module: name for name, module in model.named_modules()}
        self._units, self._released = {names[unit]: unit for unit in units}, released
        self._planned, self._reductions = 0, Counter[str]()
        for name, unit in self._units.items():
            unit.register_forward_hook(partial(self._after_forward, name))
            cast(FSDPModule, unit).set_all_reduce_hook(lambda _, name=name: self._reductions.update([name]))  # type: ignore[misc]

    def before_micro_batch(self, *, reduces: bool) -> None:
        self._planned += reduces

    def after_step(self) -> None:
        if not self._planned and not self._reductions:
            return  # The round had no micro-batch.
        for name, unit in self._units.items():
            if not all(isinstance(parameter, DTensor) for parameter in unit.parameters()):
                raise RuntimeError(f"{name} is still gathered after the step")
            inner = {
                p
                for other in self._units.values()
                if other is not unit and other in unit.modules()
                for p in other.parameters()
            }
            own = set(unit.parameters()) - inner
            # Under HSDP the hook sees only the reduction that ends with the sum over replicas.
            planned = 1 if any(cast(DTensor, p).device_mesh.ndim > 1 for p in own) else self._planned
            if any(parameter.requires_grad for parameter in own) and self._reductions[name] != planned:
                raise RuntimeError(
                    f"the gradients of {name} were reduced {self._reductions[name]} times, not {planned}"
                )
        self._planned, self._reductions = 0, Counter()

    def _after_forward(self, name: str, unit: nn.Module, *_: Any) -> None:
        # A forward inside the backward is a recomputation, whose weights are needed at once.
        if torch._C._current_graph_task_id() != -1:
            return
        if any(isinstance(parameter, DTensor) != self._released for parameter in unit.parameters()):
            raise RuntimeError(
                f"{name} is {'still gathered' if self._released else 'released'} after its forward"
            )
