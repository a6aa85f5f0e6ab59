"""Parameter groups: which optimizer, learning rate and weight decay each parameter gets."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedModel

from hp_base import InputError
from hp_parallel import hidden_matrices
from hp_trainer.config.sections import training

# The tensors that each optimizer keeps for a parameter, by their names in a checkpoint.
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "muon": ("momentum_buffer",), "adamw_8bit": ()}
# A smaller parameter keeps fp32 moments, as it does in bitsandbytes.
_FEWEST_FOR_8_BITS = 4096


@dataclass(frozen=True)
class ParamGroup:
    """Parameters that are updated alike."""

    names: list[str]
    lr: float
    weight_decay: float
    optimizer: Literal["adamw", "adamw_8bit", "muon"] = "adamw"


def group_parameters(model: PreTrainedModel, config: training.Optimizer) -> list[ParamGroup]:
    """Put each trainable parameter in the first group that matches any of its names, else in the default one.

    What does not suit its group's optimizer, such as a vector under Muon, takes AdamW with the same settings.
    """
    aliases: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            aliases.setdefault(parameter, []).append(name)
    left, groups = {names[0]: names for names in aliases.values()}, list[ParamGroup]()
    matrices = {aliases[p][0] for p in hidden_matrices(model, model.get_output_embeddings()) if p in aliases}
    sizes = {names[0]: parameter.numel() for parameter, names in aliases.items()}

    def add(names: list[str], optimizer: str, lr: float, weight_decay: float) -> None:
        kinds: dict[Any, list[str]] = {"muon": [], "adamw_8bit": [], "adamw": []}
        for name in names:
            suits = name in matrices if optimizer == "muon" else sizes[name] >= _FEWEST_FOR_8_BITS
            kinds[optimizer if suits else "adamw"].append(name)
        groups.extend(ParamGroup(own, lr, weight_decay, kind) for kind, own in kinds.items() if own)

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
    if config.name == "muon" and all(group.optimizer != "muon" for group in groups):
        raise InputError(
            "optimizer.name=muon, and no hidden matrix is left for it to train.\n"
            "Embeddings, heads and vectors need adamw."
        )
    return groups
