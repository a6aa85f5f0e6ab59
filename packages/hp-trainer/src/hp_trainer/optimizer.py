"""AdamW on each rank's own elements, with clipping folded into the update."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim.adamw import adamw

from hp_mesh import local_part
from hp_trainer.config import schema
from hp_trainer.errors import InputError

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Group:
    names: list[str]
    lr: float
    weight_decay: float


def group_parameters(model: nn.Module, config: schema.Optimizer) -> list[Group]:
    """A parameter goes to the first group that matches any of its names, else to the defaults."""
    aliases: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            aliases.setdefault(parameter, []).append(name)
    left, groups = {names[0]: names for names in aliases.values()}, []
    for group in config.groups:
        names = [
            name for name, all_names in left.items() if any(re.search(group.match, n) for n in all_names)
        ]
        if not names:
            raise InputError(
                f"optimizer.groups: {group.match!r} matches no trainable parameter that an earlier "
                "group left.\n"
                f"Their names are like {', '.join(names[0] for names in list(aliases.values())[:3])}."
            )
        lr = config.lr if group.lr is None else group.lr
        groups.append(
            Group(names, lr, config.weight_decay if group.weight_decay is None else group.weight_decay)
        )
        for name in names:
            del left[name]
    return [*groups, Group(list(left), config.lr, config.weight_decay)] if left else groups


class AdamW:
    """The moments exist from the start and are sharded like their parameters, so any layout can load them."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], groups: list[Group], config: schema.Optimizer
    ) -> None:
        self._parameters, self._groups, self._config = parameters, groups, config
        self.names = [name for group in groups for name in group.names if name in parameters]
        self.moments = {
            name: [torch.zeros_like(local_part(parameter)) for _ in MOMENTS]
            for name, parameter in parameters.items()
        }

    @torch.no_grad()
    def step(self, number: int, lr_factor: float, divide_gradients_by: float) -> None:
        """Make update `number`, counted from 1."""
        for group in self._groups:
            mine = {
                n: self._parameters[n]
                for n in group.names
                if n in self.moments and self.moments[n][0].numel()
            }
            if not mine:
                continue
            values = [local_part(parameter) for parameter in mine.values()]
            device = values[0].device
            # torch_npu's fused kernel is not known to divide by grad_scale.
            fused = device.type != "npu"
            gradients = [local_part(p.grad) for p in mine.values() if p.grad is not None]
            if not fused:
                torch._foreach_div_(gradients, divide_gradients_by)
            adamw(
                values,
                gradients,
                [self.moments[name][0] for name in mine],
                [self.moments[name][1] for name in mine],
                [],
                list(torch.full((len(mine),), number - 1.0, device=device if fused else "cpu")),
                foreach=False,
                fused=fused,
                grad_scale=None
                if divide_gradients_by == 1 or not fused
                else torch.full((), divide_gradients_by, device=device),
                amsgrad=False,
                beta1=self._config.betas[0],
                beta2=self._config.betas[1],
                lr=group.lr * lr_factor,
                weight_decay=group.weight_decay,
                eps=self._config.eps,
                maximize=False,
            )

    def clear(self) -> None:
        for moments in self.moments.values():
            torch._foreach_zero_(moments)

    def rate(self, lr_factor: float) -> float:
        """The largest group's."""
        return max(group.lr for group in self._groups) * lr_factor


def clip_divisor(norm: float, max_norm: float) -> float:
    """As `clip_grad_norm_` clips. A `max_norm` of 0 is off."""
    return max((norm + 1e-6) / max_norm, 1.0) if max_norm else 1.0
