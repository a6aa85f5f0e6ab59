"""Calls scoring functions as TRL calls rewards, and checks what they return."""

import difflib
import inspect
import math
import reprlib
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from hp_base import InputError, Stalled, contained, load_function, supervised
from hp_sampling.awaiting import EventLoop, has_failed
from hp_sampling.errors import ScoringError
from hp_sampling.scoring.answers import Scores
from hp_sampling.scoring.functions import BUILT_IN
from hp_sampling.scoring.training_view import Logged, TrainerState

Columns = Mapping[str, Sequence[Any]]

_FURTHER = ("trainer_state", "log_metric", "log_extra")
_LARGEST_SCORE = 1e100  # Sums of the squares of such scores stay finite.
_RECORDS_TRIED_ALONE = 2  # A call may cost money.


class Scorer:
    """Some scoring functions, each given as itself, a built-in's name, `module:name` or `path/file.py:name`.

    While a function loads or runs, what it prints goes to stderr, an exit is its error, and a change of
    directory is undone. `timeout_seconds` bounds its loading, and each call of the Scorer.

    Attributes:
        functions: The functions by their short names.
        state: What they get as `trainer_state`.
        logged: What they have passed to `log_metric` and `log_extra` in the last call.
        relay: If set, it is given each async function's coroutine, to run on another event loop.
    """

    def __init__(
        self, functions: Sequence[str | Callable[..., Any]], timeout_seconds: float | None = None
    ) -> None:
        self.timeout_seconds, self._loop = timeout_seconds, EventLoop()
        self.state, self.logged = TrainerState(), Logged()
        self.relay: Callable[[Awaitable[Any]], Awaitable[Any]] | None = None
        self.functions: dict[str, Callable[..., Any]] = {}
        for name, function in (_scoring_function(entry, timeout_seconds) for entry in functions):
            if name in self.functions:
                raise ScoringError(f"two scoring functions are named {name}.\nRename or remove one.")
            self.functions[name] = function

    def check_arguments(self, names: Sequence[str]) -> None:
        """Refuse a function that cannot be called with keywords of these names."""
        for name, function in self.functions.items():
            try:
                inspect.signature(function).bind(**self._further(function) | dict.fromkeys(names))
            except TypeError as error:
                raise ScoringError(
                    f"the scoring function {name} does not take these records ({error}).\n"
                    f"Give it **kwargs. It is called with {', '.join([*names, *_FURTHER])}."
                ) from None

    def __call__(self, columns: Columns, places: Sequence[str] | None = None) -> dict[str, Scores]:
        """Return each function's scores. It gets the `columns` by keyword, `completions` among them.

        Async functions run together. `places` names each completion's record in an error.
        """
        places = places or [f"completions[{index}]" for index in range(len(columns["completions"]))]
        self.logged = Logged()
        call = _Call(self.functions, columns, self._further, self._loop, self.relay)
        if (error := call.attempt(self.timeout_seconds)) is None:
            return {name: _checked(name, returned, places) for name, returned in call.returned.items()}
        if isinstance(error, Stalled):
            raise ScoringError(
                f"the scoring function {' or '.join(call.running)} stalled on {_all_of(places)}: no result "
                f"in training.timeout_seconds={self.timeout_seconds:g}.\n"
                + ("" if call.is_awaiting else f"It was at:\n{error}\n")
                + "Give it a time limit of its own, or raise that key."
            ) from None
        name = call.running[0]
        if isinstance(error, InputError):  # It is about a setting, and has its fix.
            raise ScoringError(str(error)) from None
        where = self._failing_place(name, error, columns, places)
        if isinstance(error, SystemExit):
            raise ScoringError(
                f"the scoring function {name} called exit({error.code!r}) on {where}.\n"
                "Let it return a score. If it runs the model's code, run that in a subprocess."
            ) from None
        raise ScoringError(
            f"the scoring function {name} raised {type(error).__name__} on {where}: {error}\n"
            "Correct it, or let it return None for such a record."
        ) from error

    def _further(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Return those of TRL's arguments beside the columns that a function takes."""
        values = self.state, self.logged.log_metric, self.logged.log_extra
        taken = inspect.signature(function).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in taken.values())
        return {key: value for key, value in zip(_FURTHER, values, strict=True) if takes_any or key in taken}

    def _failing_place(self, name: str, error: BaseException, columns: Columns, places: Sequence[str]) -> str:
        """Name the record that a function was at when it failed, if it fails on that one alone too."""
        for index in _suspects(error, columns)[:_RECORDS_TRIED_ALONE] if len(places) > 1 else ():
            alone = {key: values[index : index + 1] for key, values in columns.items()}
            again = _Call({name: self.functions[name]}, alone, self._further, self._loop, self.relay).attempt(
                self.timeout_seconds
            )
            if type(again) is type(error):
                return places[index]
        return _all_of(places)


def total_reward(scores: Iterable[float | None], weights: Iterable[float]) -> float | None:
    """Return the weighted sum of one completion's scores, or None if no function scored it."""
    terms = [weight * score for score, weight in zip(scores, weights, strict=True) if score is not None]
    return sum(terms) if terms else None


def _scoring_function(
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
        near = "".join(
            f" Did you mean {one}?" for one in difflib.get_close_matches(entry, [*BUILT_IN, "judge"], 1)
        )
        raise ScoringError(
            f"there is no scoring function {entry!r}.{near}\n"
            f"Use {', '.join(BUILT_IN)}, or name your own as module:name or path/file.py:name."
        )
    try:
        return name, load_function(entry, "the scoring function", seconds)
    except InputError as error:
        raise ScoringError(str(error)) from None


@dataclass
class _Call:
    """One call of some functions, which ends at the first failure."""

    functions: Mapping[str, Callable[..., Any]]
    columns: Columns
    further: Callable[[Callable[..., Any]], dict[str, Any]]
    loop: EventLoop
    relay: Callable[[Awaitable[Any]], Awaitable[Any]] | None
    returned: dict[str, Any] = field(default_factory=dict)
    running: list[str] = field(default_factory=list)  # after a failure, the functions that may have caused it
    is_awaiting: bool = False

    def attempt(self, seconds: float | None) -> BaseException | None:
        """Call the functions, and return the failure if there is one."""
        try:
            with contained():
                supervised(self._run, seconds)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # The user's function may raise anything.
            return error
        return None

    def _run(self) -> None:
        with ExitStack() as unstarted:
            for name, function in self.functions.items():
                self.running = [name]
                columns = {key: list(values) for key, values in self.columns.items()}
                self.returned[name] = function(**self.further(function) | columns)
                if inspect.iscoroutine(self.returned[name]):
                    unstarted.callback(self.returned[name].close)
            unstarted.pop_all()
        if pending := {name: one for name, one in self.returned.items() if inspect.isawaitable(one)}:
            self._await({name: self.relay(one) if self.relay else one for name, one in pending.items()})

    def _await(self, pending: Mapping[str, Any]) -> None:
        tasks, self.is_awaiting = self.loop.start(pending), True
        try:
            self.loop.finish(tasks.values())
        finally:
            failed = [name for name, task in tasks.items() if has_failed(task)]
            self.running = failed[:1] or [name for name, task in tasks.items() if not task.done()]
            if self.running:
                self.loop.cancel()
        self.returned |= {name: tasks[name].result() for name in self.running or tasks}


def _suspects(error: BaseException, columns: Columns) -> list[int]:
    """Return the completions whose items or index the failed function's variables hold, likeliest first."""
    holders: dict[int, list[int]] = {}
    for values in columns.values():
        for index, value in enumerate(values):
            holders.setdefault(id(value), []).append(index)
    votes = defaultdict[int, float](float)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for value in (value for frame in frames for value in frame.f_locals.values() if value is not None):
        for index in holders.get(id(value), ()):
            votes[index] += 1 / len(holders[id(value)])
        if type(value) is int and 0 <= value < len(columns["completions"]):
            votes[value] += 0.1
    return sorted(votes, key=votes.__getitem__, reverse=True)


def _checked(name: str, returned: Any, places: Sequence[str]) -> Scores:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    fix = "Return a list with a finite number or None for each completion."
    if not isinstance(values, list | tuple) or len(values) != len(places):
        what = f"{len(values)} scores" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise ScoringError(f"the scoring function {name} returned {what} for {_all_of(places)}.\n{fix}")
    for value, place in zip(values, places, strict=True):
        if value is not None and (fault := _fault_of(value)):
            raise ScoringError(f"the scoring function {name} returned {fault} for {place}.\n{fix}")
    return [None if value is None else float(value) for value in values]


def _fault_of(value: Any) -> str | None:
    """Return a value in words, unless it is a score."""
    too_large = f"a number that is too large to average (beyond {_LARGEST_SCORE:g} in size)"
    try:
        if not math.isfinite(value):
            return "NaN" if math.isnan(value) else repr(value)
    except OverflowError:
        return too_large
    except (TypeError, ValueError):
        return reprlib.repr(value)
    return too_large if abs(float(value)) > _LARGEST_SCORE else None


def _all_of(places: Sequence[str]) -> str:
    return (
        places[0] if len(places) == 1 else f"the {len(places)} completions from {places[0]} to {places[-1]}"
    )
