"""Finds a scoring function by its name."""

import difflib
from collections.abc import Callable
from typing import Any

from hp_base import InputError, load_function
from hp_sampling.errors import ScoringError
from hp_sampling.scoring.functions import BUILT_IN


def scoring_function(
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
        return name, load_function(entry, "the scoring function", seconds)
    except InputError as error:
        raise ScoringError(str(error)) from None
