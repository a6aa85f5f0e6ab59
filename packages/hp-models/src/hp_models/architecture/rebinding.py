"""Copies of a module's own forward in which some of transformers' global functions are others.

transformers applies RoPE, convolutions and scans by global functions, so there is no module to replace or to
hook. Setting such a global would change every model of the family in the process, and a torch function mode
would slow every call in the layer. So the forward is copied: the same code object, with a copy of its globals
in which those names are bound anew. No class or module of transformers changes.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, update_wrapper
from types import CellType, FunctionType
from typing import Any

from hp_models._compat import plain_function


@cache
def global_functions(function: Any) -> dict[str, Any]:
    """Return the global callables that a function names, itself or through helpers in its own file."""
    found: dict[str, Any] = {}
    pending = [function]
    while pending:
        if isinstance(inner := inspect.unwrap(pending.pop()), FunctionType):
            for name in inner.__code__.co_names:
                if name not in found and callable(value := plain_function(inner.__globals__.get(name))):
                    found[name] = value
                    pending += [value] if _is_helper(value, inner) else []
    return found


def with_globals(function: Any, replacements: Mapping[str, Callable[..., Any]]) -> Any:
    """Return a copy of a function that calls the replacements, as do the helpers that it calls."""
    if not replacements.keys() & global_functions(function).keys():
        return function
    names, cells = function.__globals__, function.__closure__ or ()
    if inner := vars(function).get("__wrapped__"):
        # A decorator holds the function that it wraps in its closure, so it is copied too.
        copied = CellType(with_globals(inner, replacements))
        cells = tuple(copied if cell == CellType(inner) else cell for cell in cells)
    else:
        named = {name: plain_function(names.get(name)) for name in function.__code__.co_names}
        helpers = (name for name in named.keys() - replacements.keys() if _is_helper(named[name], function))
        copies = {name: with_globals(named[name], replacements) for name in helpers}
        names = names | copies | dict(replacements)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _is_helper(value: object, caller: FunctionType) -> bool:
    return isinstance(value, FunctionType) and value.__module__ == caller.__module__ and value is not caller
