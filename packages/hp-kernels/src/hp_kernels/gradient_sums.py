"""Gradient accumulation fusion: a backward adds a weight's gradient straight to the step's fp32 sum."""

from collections.abc import Callable

from torch import Tensor

_ATTRIBUTE = "_hp_gradient_sum"


def gradient_sum(parameter: Tensor) -> Callable[[], Tensor] | None:
    """Return the function that gives the fp32 sum of this step's gradients, if the parameter has one.

    A backward may add to that sum and return no gradient, which saves a tensor of the weight's size.
    hp-parallel offers one from `before_micro_batch` to `finish_gradients`, unless FSDP holds the parameter.
    """
    return vars(parameter).get(_ATTRIBUTE)


def set_gradient_sum(parameter: Tensor, get_sum: Callable[[], Tensor] | None) -> None:
    """Set what `gradient_sum` returns for this parameter. None withdraws it."""
    if get_sum is None:
        vars(parameter).pop(_ATTRIBUTE, None)
    else:
        vars(parameter)[_ATTRIBUTE] = get_sum
