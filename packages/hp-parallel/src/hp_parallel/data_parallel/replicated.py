"""No FSDP: each data-parallel rank holds all that its module computes on. One rank needs no process group."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from hp_kernels import set_gradient_sum
from hp_mesh import Axis, MeshContext
from hp_parallel.data_parallel.parameters import ShardedParameters, by_role, replace_data, sum_over
from hp_parallel.data_parallel.placement import ParameterPlacement


class ReplicatedParameters(ShardedParameters):
    """The module computes on its own parameters; unless they are fp32, the masters lie beside them."""

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[str, str],
        places: Mapping[str, ParameterPlacement],
        mesh: MeshContext,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(places, mesh)
        self.in_lockstep = mesh.ep.size > 1
        self._computing, self.frozen = by_role(model, names)
        self._awaited = set(self._computing)  # their slots hold an earlier step's gradient
        self.trainable = {}
        for name, parameter in self._computing.items():
            master = nn.Parameter(_placed(parameter, mesh.device, torch.float32))
            master.grad = torch.empty_like(master)
            replace_data(parameter, master.detach().to(dtype))
            parameter.register_post_accumulate_grad_hook(partial(_collect, self._awaited, name, master.grad))
            self.trainable[name] = master
        for parameter in self.frozen.values():
            frozen_type = dtype if parameter.is_floating_point() else parameter.dtype
            replace_data(parameter, _placed(parameter, mesh.device, frozen_type))
        model.to(mesh.device)
        self._not_owned = [name for name in self.trainable if not self.owns(name)]

    def before_micro_batch(self, *, last: bool) -> None:
        for name, parameter in self._computing.items():
            set_gradient_sum(parameter, partial(self._sum, name))

    def _sum(self, name: str) -> torch.Tensor:
        gradient = self.trainable[name].grad
        assert gradient is not None
        if name in self._awaited:
            self._awaited.remove(name)
            gradient.zero_()
        return gradient

    @torch.no_grad()
    def refresh(self) -> None:
        for name, parameter in self._computing.items():
            if parameter.dtype != torch.float32:
                parameter.copy_(self.trainable[name])

    def _clear_gradients(self) -> None:
        self._awaited.update(self._computing)

    def _reopen_gradients(self) -> None:
        """Do nothing, since `finish_gradients` has marked the copies that the next round overwrites."""

    def finish_gradients(self) -> None:
        super().finish_gradients()
        # Every copy now has the sum. A further round adds to the owner's, and overwrites the others.
        self._awaited.update(self._not_owned)

    def _reduce_over_data(self) -> None:
        for name, parameter in self._computing.items():
            set_gradient_sum(parameter, None)
            self._sum(name)
        self._show_local_gradients()
        for axis in dict.fromkeys((self._mesh.dp_cp, self._mesh.edp)):
            sum_over(
                axis, [p for name, p in self.trainable.items() if self._replicas(self._places[name]) == axis]
            )

    def _replicas(self, place: ParameterPlacement) -> Axis:
        return self._mesh.edp if place.expert else self._mesh.dp_cp


def _collect(awaited: set[str], name: str, slot: torch.Tensor, parameter: torch.Tensor) -> None:
    if parameter.grad is None:
        return
    # Overwriting on first arrival saves zeroing every slot, and then reading the zeros.
    if name in awaited:
        awaited.remove(name)
        slot.copy_(parameter.grad)
    else:
        slot.add_(parameter.grad)
    parameter.grad = None


def _placed(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    if tensor.is_meta:
        return torch.empty(tensor.shape, device=device, dtype=dtype)
    return tensor.detach().to(device, dtype).contiguous()
