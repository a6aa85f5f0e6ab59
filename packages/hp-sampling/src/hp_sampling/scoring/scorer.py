"""Calls scoring functions as TRL calls rewards, and checks what they return."""

import asyncio
import inspect
import math
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from hp_sampling.errors import ScoringError
from hp_sampling.scoring.functions import Scores
from hp_sampling.scoring.loading import load_function

Columns = Mapping[str, Sequence[Any]]


class Scorer:
    """Some scoring functions, each given as itself, a built-in's name, `module:name` or `path/file.py:name`.

    Attributes:
        functions: The functions by their short names.
    """

    def __init__(self, functions: Sequence[str | Callable[..., Any]]) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        for name, function in map(load_function, functions):
            if name in self.functions:
                raise ScoringError(f"two scoring functions are named {name}.\nRename or remove one.")
            self.functions[name] = function

    def check_arguments(self, names: Sequence[str]) -> None:
        """Refuse a function that cannot be called with keywords of these names."""
        for name, function in self.functions.items():
            try:
                inspect.signature(function).bind(**dict.fromkeys(names))
            except TypeError as error:
                raise ScoringError(
                    f"the scoring function {name} does not take these records ({error}).\n"
                    f"Give it **kwargs. It is called with {', '.join(names)}."
                ) from None

    def __call__(self, columns: Columns, places: Sequence[str] | None = None) -> dict[str, Scores]:
        """Return each function's scores. It gets the `columns` by keyword, `completions` among them.

        Async functions run together. `places` names each completion's record in an error.
        """
        places = places or [f"completions[{index}]" for index in range(len(columns["completions"]))]
        outcomes = self._outcomes(self.functions, columns)
        for name, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                where = self._failing_place(name, columns, places)
                raise ScoringError(
                    f"the scoring function {name} raised {type(outcome).__name__} on {where}: {outcome}\n"
                    "Correct it, or let it return None for such a record."
                ) from outcome
        return {name: _checked(name, outcome, places) for name, outcome in outcomes.items()}

    def _outcomes(self, functions: Mapping[str, Callable[..., Any]], columns: Columns) -> dict[str, Any]:
        """Return what each function returns, or the exception that it raises."""
        outcomes: dict[str, Any] = {}
        for name, function in functions.items():
            try:
                outcomes[name] = function(**{key: list(values) for key, values in columns.items()})
            except Exception as error:  # The user's function may raise anything.
                outcomes[name] = error
        if pending := {name: outcome for name, outcome in outcomes.items() if inspect.isawaitable(outcome)}:
            # A notebook's thread has a running loop of its own.
            with ThreadPoolExecutor(1) as thread:
                results = thread.submit(self._loop.run_until_complete, _together(pending)).result()
            outcomes.update(zip(pending, results, strict=True))
        return outcomes

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop serves all calls, since a function's client may be bound to the first."""
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop

    def _failing_place(self, name: str, columns: Columns, places: Sequence[str]) -> str:
        """Find the first record on which a function raises by itself."""
        for index, place in enumerate(places):
            alone = {key: values[index : index + 1] for key, values in columns.items()}
            if isinstance(self._outcomes({name: self.functions[name]}, alone)[name], Exception):
                return place
        return _all_of(places)


async def _together(pending: Mapping[str, Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*pending.values(), return_exceptions=True)


def _checked(name: str, returned: Any, places: Sequence[str]) -> Scores:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    fix = "Return a list with a finite number or None for each completion."
    if not isinstance(values, list | tuple) or len(values) != len(places):
        what = f"{len(values)} scores" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise ScoringError(f"the scoring function {name} returned {what} for {_all_of(places)}.\n{fix}")
    for value, place in zip(values, places, strict=True):
        if value is not None and not _is_finite_number(value):
            shown = "NaN" if isinstance(value, float) and math.isnan(value) else repr(value)
            raise ScoringError(f"the scoring function {name} returned {shown} for {place}.\n{fix}")
    return [None if value is None else float(value) for value in values]


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError):
        return False


def _all_of(places: Sequence[str]) -> str:
    return (
        places[0] if len(places) == 1 else f"the {len(places)} completions from {places[0]} to {places[-1]}"
    )
