"""AdamW on each rank's own shards, with gradient clipping folded into the update."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hp_mesh import local_part, traits_of
from hp_trainer._compat import foreach_div_
from hp_trainer.config.sections import training
from hp_trainer.optim.groups import MOMENTS, ParamGroup


class AdamW:
    """The moments exist from the start and are sharded like their parameters, so any layout can load them."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], names: Sequence[str], config: training.Optimizer
    ) -> None:
        self._parameters, self._config = parameters, config
        self.moments = {
            name: [torch.zeros_like(local_part(parameters[name])) for _ in MOMENTS["adamw"]]
            for name in names
            if name in parameters
        }

    @torch.no_grad()
    def step(self, group: ParamGroup, lr: float, number: int, divide_gradients_by: float) -> None:
        """Make one group's update `number`, counted from 1."""
        names = [name for name in group.names if name in self.moments and self.moments[name][0].numel()]
        if not names:
            return
        parameters = [self._parameters[name] for name in names]
        values = [local_part(parameter) for parameter in parameters]
        gradients = [local_part(p.grad) for p in parameters if p.grad is not None]
        first, second = ([self.moments[name][index] for name in names] for index in (0, 1))
        adamw_update(
            values,
            gradients,
            first,
            second,
            self._config,
            number,
            lr,
            group.weight_decay,
            divide_gradients_by,
        )


def adamw_update(
    values: list[Tensor],
    gradients: list[Tensor],
    first_moments: list[Tensor],
    second_moments: list[Tensor],
    config: training.Optimizer,
    number: int,
    lr: float,
    weight_decay: float,
    divide_gradients_by: float = 1.0,
) -> None:
    """Make torch's update `number` of fp32 tensors, in place."""
    device, grad_scale = values[0].device, None
    fused = traits_of(device).fused_optimizer
    if not fused:
        foreach_div_(gradients, divide_gradients_by)
    elif divide_gradients_by != 1:
        grad_scale = torch.full((), divide_gradients_by, device=device)
    adamw(
        values,
        gradients,
        first_moments,
        second_moments,
        [],
        list(torch.full((len(values),), number - 1.0, device=device if fused else "cpu")),
        foreach=False,
        fused=fused,
        grad_scale=grad_scale,
        amsgrad=False,
        beta1=config.betas[0],
        beta2=config.betas[1],
        lr=lr,
        weight_decay=weight_decay,
        eps=config.eps,
        maximize=False,
    )
