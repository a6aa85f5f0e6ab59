"""Changing what goes into a module and comes out of it, whatever its signature."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A call's first argument, given by place or by name."""
    hidden: Tensor = args[0] if args else kwargs[_first_name(kwargs)]
    return hidden


def with_hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Tensor) -> Arguments:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {_first_name(kwargs): hidden})


def map_hidden_output(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *leading: Any) -> None:
    """Run `wrapper(forward, *leading, ...)` in place of this one module's forward. Hooks stay outside it."""
    # The compiler tells bound methods apart by identity, and would compile each equal layer anew.
    forward = vars(module).get("forward") or partial(type(module).forward, module)
    module.forward = partial(wrapper, forward, *leading)


def _first_name(kwargs: dict[str, Any]) -> str:
    return "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
