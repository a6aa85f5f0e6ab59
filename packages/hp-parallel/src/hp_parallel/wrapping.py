"""The one way to change a module's `forward`, and helpers for wrappers that do not know its signature.

A call passes through the module's hooks, then its wrappers from the last one added to the first, and then
its innermost forward. Only that one module changes, never its class.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *leading: Any) -> None:
    """Make a call of `module` run `wrapper(forward, *leading, *args, **kwargs)`.

    `forward` is what the module ran until now, so the wrapper that is added last is the outermost.
    Hooks stay outside all wrappers.
    """
    # The compiler tells bound methods apart by identity, and would compile each equal layer anew.
    inner = module.forward if "forward" in vars(module) else partial(type(module).forward, module)
    outer: Any = partial(wrapper, inner, *leading)
    outer.hp_wraps = inner, wrapper, leading
    module.forward = outer


def replace_forward(module: nn.Module, forward: Callable[..., Any], *leading: Any) -> None:
    """Run `forward(module, *leading, *args, **kwargs)` in place of the module's innermost forward.

    Its wrappers stay around it, whenever they were added. Of two replacements, the later one holds.
    """
    _, wrappers = _unwrap(module)
    module.forward = partial(forward, module, *leading)
    for wrapper, arguments in wrappers:
        wrap_forward(module, wrapper, *arguments)


def is_forward_replaced(module: nn.Module) -> bool:
    """Return whether the innermost forward is no longer the class's own. Wrappers do not count."""
    innermost, _ = _unwrap(module)
    function = innermost.func if isinstance(innermost, partial) else innermost
    return "forward" in vars(module) and function is not type(module).forward


def _unwrap(module: nn.Module) -> tuple[Forward, list[tuple[Forward, tuple[Any, ...]]]]:
    """Return the innermost forward, and the wrappers with their arguments in the order they were added."""
    forward: Any = module.forward
    wrappers: list[tuple[Forward, tuple[Any, ...]]] = []
    while hasattr(forward, "hp_wraps"):
        forward, wrapper, leading = forward.hp_wraps
        wrappers.insert(0, (wrapper, leading))
    return forward, wrappers


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return a call's first argument, whether it is given by position or by name."""
    hidden: Tensor = args[0] if args else kwargs[_first_name(kwargs)]
    return hidden


def with_hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Tensor) -> Arguments:
    """Return a call's arguments with `hidden` in place of the first."""
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {_first_name(kwargs): hidden})


def map_hidden_output(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply `change` to a module's output, or to its first element if it is a tuple."""
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])


def _first_name(kwargs: dict[str, Any]) -> str:
    return "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
