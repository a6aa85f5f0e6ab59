"""Kernels as operators, so that a captured graph holds their calls and not their formulas."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.node import has_side_effect

# Operators of this namespace make one pass over their tokens, so they are cheap to compute again.
TOKENWISE = "hp_tokenwise"
Function = TypeVar("Function", bound=Callable[..., Any])


def is_captured() -> bool:
    """Return whether `make_fx` is tracing."""
    return get_proxy_mode() is not None


def in_graphs(
    name: str, schema: str, fake: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """Make a function the operator `name` while a graph is captured. It has no gradient.

    `fake` gives its results' shapes. Without one it only adds to a gradient's sum. Its schema does not say
    so, since a tracer would then copy that sum.
    """

    def decorate(function: Function) -> Function:
        def as_traced(*args: Any, **kwargs: Any) -> Any:
            out = function(*args, **kwargs)
            return tuple(map(_contiguous, out)) if isinstance(out, tuple) else _contiguous(out)

        torch.library.define(name, schema)
        torch.library.impl(name, "default", as_traced)
        torch.library.register_fake(name, fake or (lambda *_, **__: None))
        namespace, _, short_name = name.partition("::")
        operator = getattr(getattr(torch.ops, namespace), short_name).default
        if fake is None:
            has_side_effect(operator)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (operator if is_captured() else function)(*args, **kwargs)

        return cast(Function, call)

    return decorate


def like(tensor: Tensor, *_: object, **__: object) -> Tensor:
    """Return a fake result of the first argument's shape."""
    return tensor.new_empty(tensor.shape)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
