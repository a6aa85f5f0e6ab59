"""The styles in which a module can be sharded, the modules that each is for, and how it splits them."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

COLWISE_STYLES = ("colwise", "packed_colwise")  # These leave their output sharded.
ROWWISE_STYLES = ("rowwise", "rowwise_split_input")
LINEAR_STYLES = (*COLWISE_STYLES, "colwise_gather_output", *ROWWISE_STYLES)
STYLES = ("replicate", *LINEAR_STYLES, "vocab", "experts")


class PlanError(ValueError):
    """A plan cannot be applied. The module is as it was, and the message gives the cause and the fix."""


@dataclass(frozen=True)
class Split:
    """Shards a parameter along `dim` in whole `unit`s. Each of its concatenated `parts` is sharded alike."""

    dim: int
    parts: int = 1
    unit: int = 1
    uneven: bool = False
    axis: Literal["tp", "ep"] = "tp"


@dataclass(frozen=True)
class Custom:
    """A style that runs your own `compute(module, mesh, ...)` on local shards, with forward's arguments.

    `splits` has the module's parameters to shard, by their names inside it; the others are replicated.
    With hp_parallel's collectives in `compute`, gradients need no care.
    """

    compute: Callable[..., Any]
    splits: Mapping[str, Split] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"custom ({getattr(self.compute, '__name__', 'function')})"


Style = str | Custom


def base_layer(module: nn.Module) -> nn.Module:
    """Return the layer that a peft adapter wraps, or else the module itself."""
    return dict(module.named_children()).get("base_layer", module)


def is_linear(module: nn.Module) -> bool:
    """Return whether it is a linear layer, with an adapter or without. GPT-2's Conv1D is one, transposed."""
    return isinstance(base_layer(module), nn.Linear) or type(base_layer(module)).__name__ == "Conv1D"


def is_expert_weight(name: str, parameter: Tensor) -> bool:
    """Return whether a parameter is the stacked matrices of a layer's experts, [experts, rows, columns].

    `name` is relative to the model or to a block. A convolution's weight also has three dimensions, and
    is told apart by its name.
    """
    return parameter.ndim == 3 and "expert" in name and "conv" not in name.rpartition("expert")[2]


def is_stacked_experts(module: nn.Module) -> bool:
    """Return whether it stacks `num_experts` experts, and takes tokens, their experts and their weights."""
    parameters, count = dict(module.named_parameters("experts")), getattr(module, "num_experts", None)
    return (
        any(is_expert_weight(name, parameter) for name, parameter in parameters.items())
        and all(parameter.shape[:1] == (count,) for parameter in parameters.values())
        and len(inspect.signature(type(module).forward).parameters) == 4
    )


def holds_experts(block: nn.Module) -> bool:
    """Return whether a block has experts, stacked or in a list."""
    return any("expert" in name or is_stacked_experts(module) for name, module in block.named_modules())


def splits_of(name: str, target: nn.Module | nn.Parameter, style: Style, unit: int) -> dict[str, Split]:
    """Return a style's splits by full parameter name. In an attention module, `unit` is a head's width."""
    if style == "replicate":
        return {}
    if isinstance(target, nn.Parameter):
        if not (match := re.fullmatch(r"shard\((-?\d+)\)", str(style))):
            raise PlanError(
                f"{name} is a parameter, and {style} is not for one.\nUse shard(DIM) or replicate."
            )
        return {name: Split(int(match[1]))}
    own = dict(target.named_parameters())
    if isinstance(style, Custom):
        _check_custom(name, target, style)
        inner = dict(style.splits)
    elif style == "experts" and is_stacked_experts(target):
        inner = dict.fromkeys(own, Split(0, axis="ep"))
    elif style == "vocab" and isinstance(target, nn.Embedding | nn.Linear):
        inner = dict.fromkeys(own, Split(0, uneven=True))
    elif style in LINEAR_STYLES and is_linear(target):
        inner = _linear_splits(target, style, unit if style in ("colwise", "rowwise") else 1)
    elif style in STYLES:
        raise PlanError(
            f"{name} is a {type(target).__name__}, which {style} is not for.\nNarrow the pattern."
        )
    else:
        raise PlanError(f"{name}: {style!r} is no style for a module.\nUse one of {', '.join(STYLES)}.")
    return {f"{name}.{key}".lstrip("."): split for key, split in inner.items()}


def _linear_splits(module: nn.Module, style: str, unit: int) -> dict[str, Split]:
    """Return a linear layer's splits. LoRA's A is sharded only with the input, and its B with the output."""
    by_output, splits = "colwise" in style, {}
    transposed = not isinstance(base_layer(module), nn.Linear)
    for name, parameter in module.named_parameters():
        adapter = name.startswith("lora_")
        if name.startswith("lora_A" if by_output else "lora_B") or (parameter.ndim == 1 and not by_output):
            continue
        dim = int(by_output == (transposed and not adapter)) if parameter.ndim > 1 else 0
        splits[name] = Split(dim, parts=2 if style == "packed_colwise" else 1, unit=unit)
    return splits


def _check_custom(name: str, module: nn.Module, style: Custom) -> None:
    own = dict(module.named_parameters())
    if missing := [key for key in style.splits if key not in own]:
        raise PlanError(f"{name} has no parameter {missing[0]}.\nIt has {', '.join(own)}.")
    if any(split.axis != "tp" for split in style.splits.values()):
        raise PlanError(f"{name} is custom, and sharded over EP ranks.\nUse the style experts for that.")
    forward = inspect.signature(module.forward)
    given, wanted = list(inspect.signature(style.compute).parameters.values()), forward.parameters.values()

    def call_shape(parameters: Any) -> list[tuple[str, object, bool]]:
        return [(p.name, p.kind, p.default is p.empty) for p in parameters]

    if len(given) < 2 or call_shape(given[2:]) != call_shape(wanted):
        expected = ", ".join(["module", "mesh", *(str(p.replace(annotation=p.empty)) for p in wanted)])
        raise PlanError(
            f"the function for {name} takes ({', '.join(p.name for p in given)}), unlike that "
            "module's forward.\n"
            f"Let it take ({expected})."
        )
