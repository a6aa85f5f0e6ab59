"""Data parallelism that is left to the caller, such as to the passes over a captured graph."""

from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hp_mesh import Axis, MeshContext
from hp_parallel.data_parallel.parameters import Weights, trainable_and_frozen
from hp_parallel.data_parallel.placement import ParameterPlacement
from hp_parallel.data_parallel.precision import cast_for_sharding


class ExternalParameters(Weights):
    """`shard()` replaces the parameters as FSDP2 would. Their gradients arrive summed over the data ranks."""

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[str, str],
        placements: Mapping[str, ParameterPlacement],
        mesh: MeshContext,
        dtype: torch.dtype,
        shard: Callable[[], object],
    ) -> None:
        super().__init__(placements, mesh)
        self.in_lockstep = True
        cast_for_sharding(model, dtype)
        shard()
        self.trainable, self.frozen = trainable_and_frozen(model, names)

    def owns(self, name: str) -> bool:
        # A scalar parameter is not sharded, so all FSDP ranks hold it.
        unsharded = not isinstance(self._held(name), DTensor)
        return super().owns(name) and not (unsharded and self._mesh.dp_shard.rank)

    def _reduce_over_data(self) -> None:
        self._fill_missing_gradients()
        if self._mesh.dp_cp.size == 1:
            self._report_local_gradients()

    def _replicas(self, name: str) -> Axis:
        return self._mesh.dp_replicate
