"""The private names of torch and transformers that this package uses. test_compat.py fails if one changes."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module, get_relative_imports
from transformers.integrations import moe
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

__all__ = [
    "Concatenate",
    "MergeModulelist",
    "WeightConverter",
    "WeightRenaming",
    "dot_natural_key",
    "get_class_from_dynamic_module",
    "get_model_conversion_mapping",
    "get_relative_imports",
    "pytree",
    "rename_source_key",
    "revert_weight_conversion",
    "tokenizer_class_from_name",
]


def init_weights(model: PreTrainedModel, module: nn.Module) -> None:
    """Initialize one module's parameters and buffers by the rule of the model that it belongs to."""
    model._init_weights(module)


def fp32_only_patterns(model: PreTrainedModel) -> Collection[str]:
    """Return patterns for the names of the tensors that transformers keeps in fp32 under its dtype."""
    under_fp16 = model._keep_in_fp32_modules if model.config.dtype == torch.float16 else None
    return [*(model._keep_in_fp32_modules_strict or ()), *(under_fp16 or ())]


def record_weight_conversions(model: PreTrainedModel, conversions: list[WeightTransform]) -> None:
    """Note the conversions where from_pretrained does, which is where `revert_weight_conversion` looks."""
    model._weight_conversions = conversions  # type: ignore[assignment]


plain_torch_function = torch._C._disabled_torch_function_impl  # A subclass with it gives plain results.
GROUPED_LINEAR = "_grouped_linear"  # the global function by which `grouped_experts_forward` multiplies
grouped_experts_forward = moe.grouped_mm_experts_forward
grouped_linear: Callable[..., Tensor] = moe._grouped_linear
ExpertsInterface = moe.ExpertsInterface


def experts_implementation(config: PreTrainedConfig) -> str | None:
    """Return how transformers runs this model's experts, such as "eager" or "grouped_mm"."""
    implementation: str | None = config._experts_implementation
    return implementation


def set_experts_implementation(config: PreTrainedConfig, name: str) -> None:
    """Set it in this config alone. The public setter refuses a model whose experts are only in a part."""
    config._experts_implementation_internal = name


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """Return the name of the attention that this config's layers call."""
    implementation: str | None = config._attn_implementation
    return implementation


def set_attention_implementation(config: PreTrainedConfig, name: str) -> None:
    """Set it in this config alone. The public setter takes any name with "flash" for a package to import."""
    config._attn_implementation_internal = name


def is_operator(function: object) -> bool:
    """Return whether this is one of `torch.ops`, as custom operators are."""
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def shallow_copy(
    module: nn.Module, *, parameters: Mapping[str, nn.Parameter], children: Mapping[str, nn.Module]
) -> nn.Module:
    """Return a copy of `module` that shares everything with it but these parameters and children."""
    other = copy.copy(module)
    other._parameters, other._modules = {**module._parameters, **parameters}, {**module._modules, **children}
    return other


def per_layer_overrides(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """Return the settings in which single layers differ from the config. Changing them changes it."""
    spec = vars(config).get("_heterogeneity_spec")
    return list(spec.per_layer_overrides.values()) if spec else []


def plain_function(function: Any) -> Any:
    """Return the function inside the module that the `kernels` package, if installed, has made of it."""
    if isinstance(function, nn.Module):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return function
