"""Makes a model's calls: each on a thread, within a time limit, and with a text whatever becomes of it."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from hp_base import note
from hp_data import MARKS, Medium
from hp_post_train.episodes.stage import Script
from hp_post_train.episodes.user_threads import Lane, Outcome, Places, call_here, shared_loop
from hp_sampling import Call, Toolbox

# Python's and SQLite's words. A tool may catch the error, and return them as its result.
_WRONG_THREAD = re.compile("only works in main thread of the main|can only be used in that same thread")


class Result(NamedTuple):
    text: str
    error: BaseException | None = None
    is_valid: bool = True
    seconds: float = 0.0
    images: tuple[Medium, ...] = ()  # `text` has a mark for each


class Caller:
    """At most `at_once` calls run together. A call's `seconds` count from its start."""

    def __init__(self, seconds: float, at_once: int | None) -> None:
        self._seconds, self._places = seconds, at_once and Places(at_once)
        self._unthreaded = set[str]()

    def results(
        self, calls: Sequence[Call], toolbox: Toolbox, methods: Collection[str], lane: Lane
    ) -> Script[list[Result]]:
        """Plain tools run together, and an environment's `methods` one after the other in its `lane`."""
        found, started = dict[int, Result](), dict[int, tuple[Callable[[], Any], Script[Outcome]]]()
        for at, call in enumerate(calls):
            try:
                function: Callable[[], Any] = partial(_written, toolbox.bound(call))
            except (LookupError, TypeError, ValueError) as error:
                found[at] = Result(Toolbox.failure(error), is_valid=False)
            else:
                started[at] = (
                    function,
                    self._start(call.name, function, lane if call.name in methods else None),
                )
        for at, (function, script) in started.items():
            outcome, name = (yield from script), calls[at].name
            if _WRONG_THREAD.search(str(outcome.error or outcome.value.text)[:1000]):
                if name not in self._unthreaded:
                    note(f"the tool {name} needs the main thread, so sampling waits for each of its calls")
                self._unthreaded.add(name)
                outcome = call_here(function, self._seconds, shared_loop())
            result = Result(Toolbox.failure(outcome.error), outcome.error) if outcome.error else outcome.value
            found[at] = result._replace(seconds=outcome.seconds)
        return [found[at] for at in range(len(calls))]

    def _start(self, name: str, function: Callable[[], Any], lane: Lane | None) -> Script[Outcome]:
        def start() -> Script[Outcome]:
            if lane:
                return lane.start(function, self._seconds)
            with closing(Lane()) as own:
                return own.start(function, self._seconds)

        def in_its_turn() -> Script[Outcome]:
            if name in self._unthreaded:
                return call_here(function, self._seconds, shared_loop())
            return (yield from self._places.run(start) if self._places else start())

        return in_its_turn() if lane or self._places or name in self._unthreaded else start()


def _written(function: Callable[[], Any]) -> Any:
    """Writing a result out runs the user's code too."""

    async def awaited() -> Result:
        return _as_result(await result)

    return awaited() if inspect.isawaitable(result := function()) else _as_result(result)


def _as_result(value: Any) -> Result:
    """A tool may return a Pillow image, or as in TRL a list of typed parts that holds some."""
    parts = [_content(part) for part in (value if isinstance(value, list | tuple) else [value])]
    if not any(map(_is_image, parts)):
        return Result(Toolbox.as_text(value))
    mark = MARKS["image"]
    text = "".join(mark if _is_image(part) else Toolbox.as_text(part).replace(mark, "") for part in parts)
    # An environment may go on drawing on the image that it has returned.
    return Result(text, images=tuple(Medium("image", part.copy()) for part in parts if _is_image(part)))


def _content(part: Any) -> Any:
    is_typed = isinstance(part, dict) and part.get("type") in ("image", "text")
    return part.get(part["type"], part) if is_typed else part


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # It is an extra.
    return pillow is not None and isinstance(value, pillow.Image)
