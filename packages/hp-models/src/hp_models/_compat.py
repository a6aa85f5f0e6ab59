"""The private names of torch and transformers that this package uses. Its tests fail when one changes."""

import copy
from collections.abc import Mapping

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations import moe


def experts_implementation(config: PreTrainedConfig) -> str | None:
    """Return how transformers runs this model's experts, such as "eager" or "grouped_mm"."""
    return config._experts_implementation


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Apply `weights` [experts, out, in] to the runs of `x` that end at `ends`, as transformers does."""
    return moe._grouped_linear(x, weights, ends)


def shallow_copy(
    module: nn.Module, *, parameters: Mapping[str, nn.Parameter], children: Mapping[str, nn.Module]
) -> nn.Module:
    """Return a copy of `module` that shares everything with it but these parameters and children."""
    other = copy.copy(module)
    other._parameters, other._modules = {**module._parameters, **parameters}, {**module._modules, **children}
    return other
