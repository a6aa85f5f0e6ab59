"""What optimizer, norm and checkpoint see of a module, whatever its layout."""

from abc import ABC, abstractmethod

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from hp_mesh import local_part


class Weights(ABC):
    """Named fp32 parameters with fp32 gradients that are summed over micro-batches and ranks.

    A step is `before_micro_batch`, forward and backward for each micro-batch; `finish_gradients`;
    the optimizer; `after_update`. Gradients are not to be set to None by anyone else.
    """

    trainable: dict[str, nn.Parameter]
    frozen: dict[str, nn.Parameter]  # held once, in the compute type
    in_lockstep: bool  # whether every rank must run the same number of micro-batches

    @abstractmethod
    def before_micro_batch(self, *, last: bool) -> None:
        """Say whether the next micro-batch is the step's last."""

    @abstractmethod
    def finish_gradients(self) -> None:
        """Leave each trainable parameter its share of the whole step's gradient, zero if it was unused."""

    @abstractmethod
    def after_update(self) -> None:
        """Clear the gradients, and let the module see the values that `trainable` now holds."""

    def assign(self, name: str, whole: torch.Tensor) -> None:
        """Keep this rank's part of a parameter's value. Call `after_update` after the last one."""
        parameter = self.trainable[name] if name in self.trainable else self.frozen[name]
        if whole.shape != parameter.shape:
            raise ValueError(f"{name} has the shape {tuple(parameter.shape)}, not {tuple(whole.shape)}")
        if isinstance(parameter, DTensor):
            whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
        local_part(parameter).copy_(local_part(whole))

    def gather(self, name: str) -> torch.Tensor:
        """A trainable parameter, whole and on the host. Every rank must ask."""
        parameter = self.trainable[name].detach()
        return (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).cpu()


def by_role(module: nn.Module) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
    """The trainable parameters and the frozen ones; a tied one stands once."""
    named = dict(module.named_parameters())
    return {n: p for n, p in named.items() if p.requires_grad}, {
        n: p for n, p in named.items() if not p.requires_grad
    }


def replace_data(parameter: nn.Parameter, data: torch.Tensor) -> None:
    """Give a parameter other storage. The object stays, so tied parameters stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(data, requires_grad=parameter.requires_grad))
