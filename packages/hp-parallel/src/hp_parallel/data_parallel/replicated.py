"""Data parallelism without FSDP, as in DDP. One rank alone needs no process group."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from hp_kernels import set_gradient_sum
from hp_mesh import Axis, MeshContext
from hp_parallel.data_parallel.master_weights import MasterWeights
from hp_parallel.data_parallel.parameters import Weights, trainable_and_frozen
from hp_parallel.data_parallel.placement import ParameterPlacement
from hp_parallel.data_parallel.precision import compute_dtypes, materialize, replace_data


class ReplicatedParameters(Weights):
    """Each data-parallel rank holds all that its module computes on, with the masters beside it."""

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[str, str],
        placements: Mapping[str, ParameterPlacement],
        mesh: MeshContext,
        dtype: torch.dtype,
        master_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(placements, mesh)
        self.in_lockstep = mesh.ep.size > 1
        self._in_module, self.frozen = trainable_and_frozen(model, names)
        dtypes = compute_dtypes(model, dtype)
        self._masters = MasterWeights(self._in_module, dtypes, mesh.device, mesh.device, master_dtype)
        self.trainable = self._masters.masters
        for parameter in self.frozen.values():
            replace_data(parameter, materialize(parameter, mesh.device, dtypes[parameter]))
        model.to(mesh.device)
        self.sums = masters = self._masters
        self._sums = {n: (partial(masters.gradient, n), partial(masters.claim, n)) for n in self.trainable}
        self._offered = False
        self._not_owned = [name for name in self.trainable if not self.owns(name)]

    def before_micro_batch(self, *, last: bool) -> None:
        for name, parameter in () if self._offered else self._in_module.items():
            set_gradient_sum(parameter, *self._sums[name])
        self._offered = True

    def before_pipeline(self) -> None:
        if torch.is_grad_enabled():
            self.before_micro_batch(last=False)

    def finish_gradients(self) -> None:
        super().finish_gradients()
        # Every copy now has the sum. A further round adds to the owner's, and overwrites the others.
        self._masters.restart_sums(self._not_owned)

    def refresh(self) -> None:
        self._masters.refresh()

    def _in_compute_type(self, name: str) -> torch.Tensor:
        return self._in_module[name] if name in self._in_module else self.frozen[name]

    def _clear_gradients(self) -> None:
        self._masters.restart_sums(self.trainable)

    def _reopen_gradients(self) -> None:
        """Do nothing, since `finish_gradients` has marked the copies that the next round overwrites."""

    def _reduce_over_data(self) -> None:
        self._offered = False
        for parameter in self._in_module.values():
            set_gradient_sum(parameter, None)
        self._masters.complete()
        self._report_local_gradients()
        self._sum_over_replicas(self.trainable)

    def _replicas(self, name: str) -> Axis:
        return self._data_ranks(name)
