"""A whole copy of the model on each rank. One rank needs no process group."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from hp_mesh import MeshContext
from hp_parallel.weights import Weights, by_role, replace_data

_ELEMENTS_A_COLLECTIVE = 1 << 26


class ReplicatedWeights(Weights):
    """The module computes on its own parameters; unless they are fp32, the masters lie beside them."""

    in_lockstep = False

    def __init__(self, module: nn.Module, named: nn.Module, mesh: MeshContext, dtype: torch.dtype) -> None:
        self._mesh = mesh
        self._computing, self.frozen = by_role(named)
        sizes = [parameter.numel() for parameter in self._computing.values()]
        self._gradients = torch.empty(sum(sizes), device=mesh.device)
        self._awaited = set(self._computing)  # their slots hold an earlier step's gradient
        self.trainable = {}
        for (name, parameter), slot in zip(
            self._computing.items(), self._gradients.split(sizes), strict=True
        ):
            master = nn.Parameter(_placed(parameter, mesh.device, torch.float32))
            master.grad = slot.view(master.shape)
            replace_data(parameter, master.detach().to(dtype))
            parameter.register_post_accumulate_grad_hook(partial(self._collect, name, master.grad))
            self.trainable[name] = master
        for parameter in self.frozen.values():
            frozen_type = dtype if parameter.is_floating_point() else parameter.dtype
            replace_data(parameter, _placed(parameter, mesh.device, frozen_type))
        module.to(mesh.device)

    def _collect(self, name: str, slot: torch.Tensor, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        # Overwriting on first arrival saves zeroing every slot, and then reading the zeros.
        if name in self._awaited:
            self._awaited.remove(name)
            slot.copy_(parameter.grad)
        else:
            slot.add_(parameter.grad)
        parameter.grad = None

    def before_micro_batch(self, *, last: bool) -> None:
        pass

    def finish_gradients(self) -> None:
        for name in self._awaited:
            gradient = self.trainable[name].grad
            assert gradient is not None
            gradient.zero_()
        self._awaited.clear()
        if self._mesh.size > 1:
            for piece in self._gradients.split(_ELEMENTS_A_COLLECTIVE):
                dist.all_reduce(piece)

    @torch.no_grad()
    def after_update(self) -> None:
        self._awaited = set(self._computing)
        for name, parameter in self._computing.items():
            if parameter.dtype != torch.float32:
                parameter.copy_(self.trainable[name])


def _placed(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    if tensor.is_meta:
        return torch.empty(tensor.shape, device=device, dtype=dtype)
    return tensor.detach().to(device, dtype).contiguous()
