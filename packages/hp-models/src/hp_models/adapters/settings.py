"""A LoRA adapter's settings, and the modules that their patterns name."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from hp_models.errors import ModelError

# peft refuses an adapter on out_proj in these families.
_FUSED_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


@dataclass(frozen=True, kw_only=True)
class Lora:
    """The settings of a LoRA adapter. A pattern is the end of a module's name, such as `q_proj`, or a regex.

    Attributes:
        targets: Patterns for the layers to adapt. None means the decoder's linear layers, except routers.
        also_train: Patterns for the modules to train in full.
        tokens: The ids of the tokens whose rows in the embedding and the head are trained.
        experts: Whether stacked experts are adapted too, each with factors of its own.
        use_rslora: Whether alpha is divided by the rank's square root, and not by the rank.
    """

    rank: int
    alpha: float
    dropout: float = 0.0
    targets: Sequence[str] | None = None
    also_train: Sequence[str] = ()
    tokens: Sequence[int] = ()
    experts: bool = False
    use_rslora: bool = False

    @property
    def scale(self) -> float:
        """The factor on the product of B and A."""
        return self.alpha / (math.sqrt(self.rank) if self.use_rslora else self.rank)


def matching_modules(pattern: str, names: Collection[str], key: str) -> list[str]:
    """Return the names that end on `pattern`, or else those that it matches as a regex.

    `key` is the setting that the pattern is from, for the error.
    """
    found = [name for name in names if name and f".{name}".endswith(f".{pattern}")]
    try:
        found = found or [name for name in names if name and re.search(pattern, name)]
    except re.error as error:
        raise ModelError(f"lora.{key}: {pattern!r} is no name and no regex ({error}).\nCorrect it.") from None
    if not found:
        endings = (name.rpartition(".")[2] for name in names)
        kinds = dict.fromkeys(ending for ending in endings if ending and not ending.isdecimal())
        raise ModelError(f"lora.{key}: {pattern!r} matches no module.\nThere are {', '.join(kinds)}.")
    return found


def target_modules(
    patterns: Sequence[str] | None, linear: Collection[str], modules: Collection[str]
) -> set[str]:
    """Return those of the `linear` layers that the patterns ask for. `modules` names all of the model's."""
    if patterns is None or patterns == ["all-linear"]:
        return set(linear)
    found: set[str] = set()
    for pattern in patterns:
        exact = [name for name in modules if f".{name}".endswith(f".{pattern}")]
        if exact and not any(is_inside(name, exact) for name in linear):
            raise ModelError(
                f"lora.targets: {exact[0]} cannot take an adapter, which only the decoder's linear layers do."
                "\nMove it to lora.also_train, which trains it whole."
            )
        found.update(matching_modules(pattern, linear, "targets"))
    return found


def is_inside(name: str, modules: Collection[str]) -> bool:
    """Return whether `name` is one of the modules, or lies inside one."""
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def read_directly(model: PreTrainedModel) -> set[str]:
    """Return the projections of Mamba layers whose weights plain transformers may use without calling them.

    An adapter on one would do nothing in peft, and would change the merged model.
    """
    endings = ["dt_proj", "out_proj"] if model.config.model_type in _FUSED_MAMBA else ["dt_proj"]
    return {
        f"{name}.{ending}"
        for name, module in model.named_modules()
        for ending in endings
        if any(isinstance(child, nn.Conv1d) for child in module.children())
    }
