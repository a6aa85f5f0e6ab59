"""Parameter groups, and their update on each rank's own elements, with clipping folded in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.optim.adamw import adamw
from transformers import PreTrainedModel

from hp_mesh import MeshContext, local_part
from hp_parallel import Weights
from hp_trainer.config import schema
from hp_trainer.errors import InputError
from hp_trainer.muon import Muon, hidden_matrices

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Group:
    names: list[str]
    lr: float
    weight_decay: float
    name: Literal["adamw", "muon"] = "adamw"


def group_parameters(model: PreTrainedModel, config: schema.Optimizer) -> list[Group]:
    """A parameter goes to the first group that matches any of its names, else to the defaults.

    Of a group under Muon, whatever is no hidden matrix takes AdamW with the same settings.
    """
    aliases: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            aliases.setdefault(parameter, []).append(name)
    left, groups = {names[0]: names for names in aliases.values()}, list[Group]()
    matrices = {aliases[p][0] for p in hidden_matrices(model, model.get_output_embeddings()) if p in aliases}

    def add(names: list[str], algorithm: str, lr: float, weight_decay: float) -> None:
        of_muon = [name for name in names if algorithm == "muon" and name in matrices]
        of_adamw = [name for name in names if algorithm != "muon" or name not in matrices]
        both = Group(of_muon, lr, weight_decay, "muon"), Group(of_adamw, lr, weight_decay)
        groups.extend(group for group in both if group.names)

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
        if group.name == "muon" and matrices.isdisjoint(names):
            raise InputError(
                f"optimizer.groups: {group.match!r} asks for muon and matches no hidden matrix, only such as "
                f"{names[0]}.\nEmbeddings, heads and vectors need adamw."
            )
        lr = config.lr if group.lr is None else group.lr
        weight_decay = config.weight_decay if group.weight_decay is None else group.weight_decay
        add(names, group.name or config.name, lr, weight_decay)
        for name in names:
            del left[name]
    add(list(left), config.name, config.lr, config.weight_decay)
    if config.name == "muon" and all(group.name != "muon" for group in groups):
        raise InputError(
            "optimizer.name=muon, and no hidden matrix is left for it to train.\n"
            "Embeddings, heads and vectors need adamw."
        )
    return groups


class AdamW:
    """The moments exist from the start and are sharded like their parameters, so any layout can load them."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], groups: list[Group], config: schema.Optimizer
    ) -> None:
        self._parameters, self._groups, self._config = parameters, groups, config
        self.names = [name for group in groups for name in group.names if name in parameters]
        self.moments = {
            name: [torch.zeros_like(local_part(parameters[name])) for _ in MOMENTS] for name in self.names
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


class Optimizer:
    """Each group's own algorithm. `dtype` is the one that the model computes in."""

    def __init__(
        self,
        weights: Weights,
        groups: list[Group],
        config: schema.Optimizer,
        mesh: MeshContext,
        dtype: torch.dtype,
    ) -> None:
        self._groups, self._of_muon = groups, {n: g for g in groups if g.name == "muon" for n in g.names}
        self._adamw = AdamW(weights.trainable, [group for group in groups if group.name == "adamw"], config)
        self._muon = Muon(weights, list(self._of_muon), mesh, dtype)
        self.names = [*self._adamw.names, *self._muon.moments]
        self.moments = self._adamw.moments | self._muon.moments

    def step(self, number: int, lr_factor: float, divide_gradients_by: float) -> None:
        """Make update `number`, counted from 1. Every rank calls it."""
        self._adamw.step(number, lr_factor, divide_gradients_by)
        if self._of_muon:
            rates = {name: (g.lr * lr_factor, g.weight_decay) for name, g in self._of_muon.items()}
            self._muon.step(rates, divide_gradients_by)

    def moment_names(self, name: str) -> tuple[str, ...]:
        """Of any trainable parameter, on whichever rank."""
        return ("momentum_buffer",) if name in self._of_muon else MOMENTS

    def clear(self) -> None:
        for moments in self.moments.values():
            torch._foreach_zero_(moments)

    def rate(self, lr_factor: float) -> float:
        """The largest group's."""
        return max(group.lr for group in self._groups) * lr_factor


def clip_divisor(norm: float, max_norm: float) -> float:
    """As `clip_grad_norm_` clips. A `max_norm` of 0 is off."""
    return max((norm + 1e-6) / max_norm, 1.0) if max_norm else 1.0
