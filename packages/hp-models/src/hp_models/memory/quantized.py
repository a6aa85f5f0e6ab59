"""Which of a model's frozen weights stay quantized, and the forwards that compute with them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from hp_kernels import WeightFormat, quantized_matmul
from hp_models.adapters.settings import is_inside
from hp_models.architecture.experts import use_own_experts_forward
from hp_models.architecture.packed import hold_packed
from hp_parallel import fp32_parameters, is_expert_weight, replace_forward, wrap_forward


def quantizable(model: nn.Module, layers: Collection[str], routers: Collection[str]) -> dict[str, Tensor]:
    """Return the frozen matrices of the `layers`' linear layers and experts, by their names in the source.

    Routers stay as they are, since rounding would change their choices.
    """
    in_fp32 = fp32_parameters(model)
    return {
        name.replace(".base_layer.", "."): weight
        for name, weight in model.named_parameters()
        if not (weight.requires_grad or weight in in_fp32 or is_inside(name, routers))
        and is_inside(name, layers)
        and (is_expert_weight(name, weight) or _is_linear_weight(model, name))
    }


def pack_weights(model: nn.Module, formats: Mapping[str, WeightFormat], lora_scale: float) -> None:
    """Make the model, still on `meta`, hold the weights of these names packed."""
    for name, stored in formats.items():
        owner, _, key = name.rpartition(".")
        module = model.get_submodule(owner)
        if len(stored.shape) == 3:
            use_own_experts_forward(module, lora_scale)
        elif type(module) in (nn.Linear, Conv1D):
            replace_forward(module, _linear, type(module) is nn.Linear)
        else:
            wrap_forward(module, _recomputed)
        hold_packed(module, key, stored)


def _is_linear_weight(model: nn.Module, name: str) -> bool:
    owner, _, key = name.rpartition(".")
    return key == "weight" and isinstance(model.get_submodule(owner), nn.Linear | Conv1D)


def _linear(module: Any, transposed: bool, input: Tensor) -> Tensor:
    out = quantized_matmul(input, module.weight_packed, module.hp_formats["weight"], transposed=transposed)
    return out if module.bias is None else out + module.bias


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a layer with a forward of its own again in the backward, so that it keeps no decoded weight."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
