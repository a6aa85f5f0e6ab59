"""Gradient accumulation fusion: a backward adds a weight's gradient straight to the step's fp32 sum."""

from collections.abc import Callable

from torch import Tensor

_ATTRIBUTE, _CLAIM = "_hp_gradient_sum", "_hp_claim_gradient_sum"

# It returns a sum, and whether the caller must overwrite it, since this is the step's first gradient.
# While a graph is captured, the answer is a tensor, or None for no.
Claim = Callable[[], tuple[Tensor, bool | Tensor | None]]


def gradient_sum(parameter: Tensor) -> Callable[[], Tensor] | None:
    """Return the function that gives the fp32 sum of this step's gradients, if the parameter has one.

    A backward may add to that sum and return no gradient, which saves a tensor of the weight's size.
    hp-parallel offers one from a round's start to `finish_gradients`, unless FSDP keeps no whole sum.
    """
    return vars(parameter).get(_ATTRIBUTE)


def gradient_claim(parameter: Tensor) -> Claim | None:
    """Return the same for a backward that writes every element, which spares the sum its zeroing."""
    claim: Claim | None = vars(parameter).get(_CLAIM)
    get_sum = gradient_sum(parameter)
    return claim or (get_sum and (lambda: (get_sum(), False)))


def set_gradient_sum(
    parameter: Tensor, get_sum: Callable[[], Tensor] | None, claim: Claim | None = None
) -> None:
    """Set what `gradient_sum` and `gradient_claim` return for this parameter. None withdraws it."""
    for attribute, function in ((_ATTRIBUTE, get_sum), (_CLAIM, claim)):
        if function is None:
            vars(parameter).pop(attribute, None)
        else:
            vars(parameter)[attribute] = function
