"""Tests that tell linear layers and experts from other modules, in a model whose classes are unknown."""

import inspect

from torch import Tensor, nn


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
        and len(inspect.signature(module.forward).parameters) == 3
    )


def holds_experts(block: nn.Module) -> bool:
    """Return whether a block has experts, stacked or in a list."""
    return any("expert" in name or is_stacked_experts(module) for name, module in block.named_modules())
