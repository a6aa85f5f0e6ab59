"""Data parallelism left to someone else, such as the passes over a captured graph."""

from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hp_mesh import Axis, MeshContext
from hp_parallel.data_parallel.parameters import ShardedParameters, by_role, fill_missing_gradients, set_types
from hp_parallel.data_parallel.placement import ParameterPlacement


class ExternalParameters(ShardedParameters):
    """`shard()` replaces the parameters as FSDP2 would. Their gradients arrive summed over the data ranks."""

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[str, str],
        places: Mapping[str, ParameterPlacement],
        mesh: MeshContext,
        dtype: torch.dtype,
        shard: Callable[[], object],
    ) -> None:
        super().__init__(places, mesh)
        self.in_lockstep = True
        set_types(model, dtype)
        shard()
        self.trainable, self.frozen = by_role(model, names)

    def owns(self, name: str) -> bool:
        # A parameter without rows is not sharded.
        whole = not isinstance(self.trainable[name], DTensor)
        return super().owns(name) and not (whole and self._mesh.dp_shard.rank)

    def _reduce_over_data(self) -> None:
        fill_missing_gradients(self.trainable.values())
        if self._mesh.dp_cp.size == 1:
            self._show_local_gradients()

    def _replicas(self, place: ParameterPlacement) -> Axis:
        return self._mesh.dp_replicate
