"""Guards on the Python values that tracing reads and does not record."""

import inspect
import numbers
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from torch import Tensor, nn

from hp_graph.signature import PLAIN

Read = Callable[[], Any]
_VALUES = (*PLAIN, numbers.Number)
_DEPTH = 2  # This reaches as far as `self.args.weight`.
_MOST_ITEMS = 64
_MISSING = object()


class PythonGuards:
    """Remembers the modules' attributes and the variables that the function names, to notice a change."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        self._seen = {id(module) for module in model.modules()}
        own = [
            pair
            for name, module in model.named_modules()
            for pair in self._attributes(f"{name}.".lstrip("."), module)
        ]
        self._own, others = len(own), list(self._variables(function))
        self._watched = [(name, read, read()) for name, read in own + others]

    def changed(self) -> str | None:
        """Return the name of the first value that has changed, if any has."""
        changes = (n for n, read, old in self._watched if (new := read()) is not old and _differs(new, old))
        return next(changes, None)

    def describe(self) -> str | None:
        """Return the values as a text, or None if one is a tensor, which a graph would hold as a constant."""
        # transformers keeps a `hash` of a config, which differs in each process.
        values = [(name, value) for name, _, value in self._watched if not name.endswith("_object_hash")]
        return None if any(isinstance(value, Tensor) for _, value in values) else repr(values)

    def drop_changed(self) -> tuple[list[str], list[str]]:
        """Stop watching what the traced step changed. Return the model's names and the function's."""
        changed = [at for at, (_, read, old) in enumerate(self._watched) if _differs(read(), old)]
        own = [self._watched[at][0] for at in changed if at < self._own]
        others = [self._watched[at][0] for at in changed if at >= self._own]
        self._watched = [entry for at, entry in enumerate(self._watched) if at not in changed]
        return own, others

    def _attributes(self, prefix: str, holder: object, *, deeper: bool = True) -> Iterator[tuple[str, Read]]:
        for key, value in vars(holder).items():
            if isinstance(value, (*_VALUES, Tensor)):
                yield prefix + key, partial(vars(holder).get, key)
            elif deeper and "config" in key and _has_fields(value) and self._is_new(value):
                yield from self._attributes(f"{prefix}{key}.", value, deeper=False)

    def _variables(self, function: Any) -> Iterator[tuple[str, Read]]:
        roots: list[tuple[str, Read]] = []
        while isinstance(function, partial):
            roots += [(key, partial(function.keywords.get, key)) for key in function.keywords]
            function = function.func
        function = function if inspect.isroutine(function) else function.__call__
        inner = inspect.unwrap(getattr(function, "__func__", function))
        if not inspect.isfunction(inner) or not self._is_new(inner):
            return
        names = set(_names_in(inner.__code__))
        roots += [
            (key, partial(inner.__globals__.get, key)) for key in sorted(names) if key in inner.__globals__
        ]
        roots += [
            (key, partial(_content, cell))
            for key, cell in zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True)
        ]
        roots += [("self", lambda: function.__self__)] if inspect.ismethod(function) else []
        for name, read in roots:
            yield from self._within(name, read, names, _DEPTH)
            # Functions from the same file are followed, and a library's are not.
            if inspect.isfunction(helper := read()) and helper.__globals__ is inner.__globals__:
                yield from self._variables(helper)

    def _within(self, name: str, read: Read, names: set[str], depth: int) -> Iterator[tuple[str, Read]]:
        value = read()
        if isinstance(value, (*_VALUES, Tensor)):
            yield name, read
        elif isinstance(value, nn.Module):
            yield from self._attributes(f"{name}.", value) if self._is_new(value) else ()
        elif depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                yield from self._within(f"{name}[{key!r}]", partial(_item, read, key), names, depth - 1)
        elif depth and _has_fields(value):
            for key in sorted(names & vars(value).keys()):
                yield from self._within(f"{name}.{key}", partial(_attribute, read, key), names, depth - 1)

    def _is_new(self, thing: object) -> bool:
        new = id(thing) not in self._seen
        self._seen.add(id(thing))
        return new


def python_random_state() -> str:
    """Return a text that changes when Python or NumPy draws from its global generator."""
    numpy = sys.modules.get("numpy.random")
    return repr((random.getstate(), numpy and (numpy.get_state()[1].tobytes(), numpy.get_state()[2:])))


def _differs(new: Any, old: Any) -> bool:
    return new is not old and not (type(new) is type(old) and isinstance(new, _VALUES) and new == old)


def _has_fields(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, ModuleType) and not inspect.isroutine(value)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _content(cell: Any) -> Any:
    with suppress(ValueError):  # The variable is not assigned yet.
        return cell.cell_contents
    return _MISSING


def _item(read: Read, key: Any) -> Any:
    with suppress(LookupError, TypeError):
        return read()[key]
    return _MISSING


def _attribute(read: Read, key: str) -> Any:
    return getattr(read(), key, _MISSING)
