"""Finds a scoring function by its name."""

import difflib
import hashlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from hp_sampling.errors import ScoringError
from hp_sampling.scoring.functions import BUILT_IN
from hp_sampling.user_code import Stalled, contained, supervised


def load_function(
    entry: str | Callable[..., Any], seconds: float | None = None
) -> tuple[str, Callable[..., Any]]:
    """Return the short name and the function for a built-in's name, `module:name` or `path/file.py:name`."""
    if not isinstance(entry, str):
        named = getattr(entry, "func", entry)  # as in a `partial`
        return getattr(named, "__name__", type(named).__name__), entry
    if entry in BUILT_IN:
        return entry, BUILT_IN[entry]
    place, _, name = entry.rpartition(":")
    if not place:
        near = "".join(f" Did you mean {one}?" for one in difflib.get_close_matches(entry, BUILT_IN, 1))
        raise ScoringError(
            f"there is no scoring function {entry!r}.{near}\n"
            f"Use {', '.join(BUILT_IN)}, or name your own as module:name or path/file.py:name."
        )
    try:
        with contained():
            module = supervised(
                lambda: _run_file(Path(place)) if place.endswith(".py") else _import(place), seconds
            )
        function = getattr(module, name)
    except Stalled as stack:
        raise ScoringError(
            f"the scoring function {entry} has not loaded in training.timeout_seconds={seconds:g}.\n"
            f"It was at:\n{stack}\nCorrect it, or raise that key."
        ) from None
    except SystemExit as error:
        raise ScoringError(
            f"the scoring function {entry} does not load, since {place} calls exit({error.code!r}).\n"
            'Put its script part under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:  # The user's module may raise anything.
        raise ScoringError(
            f"the scoring function {entry} does not load ({type(error).__name__}: {error}).\n"
            "Correct it; the forms are module:name and path/file.py:name."
        ) from None
    if not callable(function):
        raise ScoringError(f"the scoring function {entry} cannot be called.\nName a function.")
    return name, function


def _import(name: str) -> ModuleType:
    sys.path.append(folder := str(Path.cwd()))
    try:
        return importlib.import_module(name)
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]


def _run_file(file: Path) -> ModuleType:
    """Run a file once for each content, with its folder on the path for the modules beside it."""
    file = file.expanduser().resolve()
    name = f"hp_scoring_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:16]}"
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
