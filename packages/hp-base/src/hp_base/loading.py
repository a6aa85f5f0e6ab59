"""Loads a user's function or class by its name."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from hp_base.errors import InputError, first_line
from hp_base.supervision import Stalled, contained, supervised


def load_function(
    name: str | Callable[..., Any], what: str, seconds: float | None = None, *, construct: bool = False
) -> Callable[..., Any]:
    """Return what `module:name` or `path/file.py:name` names, or is given itself. Errors call it `what`.

    With `construct`, a class gives an instance of itself.
    """
    place, _, attribute = (
        name.rpartition(":" if ":" in name else ".") if isinstance(name, str) else ("it", "", "")
    )

    def load() -> Any:
        found = (
            getattr((_run_file if place.endswith(".py") else _import)(place), attribute)
            if isinstance(name, str)
            else name
        )
        return found() if construct and isinstance(found, type) else found

    if not callable(function := _loaded(load, f"{what} {name}", place, seconds)):
        raise InputError(f"{what} {name} cannot be called.\nName a function.")
    return cast(Callable[..., Any], function)


def load_functions(file: str, what: str) -> list[Callable[..., Any]]:
    """Return the functions in a file's `__all__`, or else the public ones that it defines itself."""

    def load() -> list[Any]:
        names = vars(module := _run_file(file))
        if "__all__" in names:
            return [names[name] for name in names["__all__"]]
        public = (one for name, one in names.items() if name[0] != "_")
        return [one for one in public if inspect.isroutine(one) and one.__module__ == module.__name__]

    return [one for one in _loaded(load, f"{what} {file}", file, None) if callable(one)]


def _loaded(load: Callable[[], Any], what: str, place: str, seconds: float | None) -> Any:
    try:
        with contained():
            return supervised(load, seconds)
    except Stalled as stack:
        raise InputError(
            f"{what} has not loaded in training.timeout_seconds={seconds:g}.\n"
            f"It was at:\n{stack}\nCorrect it, or raise that key."
        ) from None
    except SystemExit as error:
        raise InputError(
            f"{what} does not load, since {place} calls exit({error.code!r}).\n"
            'Put its script part under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:  # The user's module may raise anything.
        raise InputError(
            f"{what} does not load ({first_line(error, named=True)}).\n"
            "Correct it; the forms are module:name and path/file.py:name."
        ) from None


@contextmanager
def importing_from_here() -> Iterator[None]:
    """Search the working directory for modules too, after all other places."""
    sys.path.append(folder := str(Path.cwd()))
    try:
        yield
    finally:
        if folder in sys.path:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]


def _import(name: str) -> ModuleType:
    with importing_from_here():
        return importlib.import_module(name)


def _run_file(place: str) -> ModuleType:
    """Run a file once for each content, with its folder on the path for the modules beside it."""
    file = Path(place).expanduser().resolve()
    name = f"hp_user_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:16]}"
    if name not in sys.modules:
        sys.modules[name] = module = ModuleType(name)
        module.__file__ = str(file)
        sys.path.insert(0, str(file.parent))
        try:
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(str(file.parent))
    return sys.modules[name]
