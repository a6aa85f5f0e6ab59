"""Runs the user's functions beside the engine, where one that hangs holds up nothing else."""

import asyncio
import inspect
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from hp_base import Stalled, supervised
from hp_post_train.episodes.stage import Script, Wait

T = TypeVar("T")
_SECONDS_TO_CANCEL = 1


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    seconds: float = 0.0


class _Daemons(ThreadPoolExecutor):
    """For `asyncio.to_thread`. The usual pool has a few threads, and waits for them at the exit."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        def run() -> None:
            try:
                future.set_result(function(*arguments, **options))
            except BaseException as error:
                future.set_exception(error)

        (future := Future[T]()).set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True).start()
        return future


class _SharedLoop:
    """One event loop runs all async code, since a client or a lock may be bound to the first."""

    def __init__(self) -> None:
        self._loop = self._started()

    def start(self, awaitable: Awaitable[Any]) -> Future[Outcome]:
        async def outcome() -> Outcome:
            try:
                return Outcome(await awaitable)
            except BaseException as error:  # An exit would stop the loop.
                return Outcome(error=error)

        return asyncio.run_coroutine_threadsafe(outcome(), self._loop)

    def give_up(self, future: Future[Outcome]) -> None:
        """Cancel a coroutine. If one blocks the loop, later ones get another."""
        loop, answers = self._loop, threading.Event()
        future.cancel()
        loop.call_soon_threadsafe(answers.set)
        if not answers.wait(_SECONDS_TO_CANCEL) and loop is self._loop:
            self._loop = self._started()

    @staticmethod
    def _started() -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_Daemons())

        def run() -> None:
            while True:
                with suppress(SystemExit, KeyboardInterrupt):  # from a task that the user's code has started
                    loop.run_forever()

        threading.Thread(target=run, name="episodes", daemon=True).start()
        return loop


shared_loop = cache(_SharedLoop)


class Lane:
    """A thread that calls functions in order. An environment keeps one, as an SQLite connection requires."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] | None = None
        self.has_hung = False  # If so, later calls ran on another thread.

    def start(self, function: Callable[[], Any], seconds: float) -> Script[Outcome]:
        """Call a function, which may be async, and return the script that waits so long for it."""
        future, loop, deadline = (
            Future[Outcome](),
            shared_loop(),
            time.monotonic() + seconds + _SECONDS_TO_CANCEL,
        )
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_work, args=[self._jobs], daemon=True).start()
        self._jobs.put(lambda: future.set_result(call_here(function, seconds, loop)))
        return self._outcome(future, seconds, deadline)

    def close(self) -> None:
        """Let the thread end after its calls. A later call gets a new one."""
        if self._jobs:
            self._jobs.put(None)
        self._jobs = None

    def _outcome(self, future: Future[Outcome], seconds: float, deadline: float) -> Script[Outcome]:
        yield Wait(future, lambda: deadline)
        if future.done():
            return future.result()
        self.close()
        self.has_hung = True
        return _late(seconds)


class Places:
    """Lets at most so many of a stage's scripts run at once, in the order in which they came."""

    def __init__(self, count: int) -> None:
        self._free, self._waiting = count, deque[Future[None]]()

    def run(self, start: Callable[[], Script[T]]) -> Script[T]:
        if self._free:
            self._free -= 1
        else:
            self._waiting.append(turn := Future[None]())
            yield Wait(turn, lambda: math.inf)
        try:
            return (yield from start())
        finally:
            if self._waiting:
                self._waiting.popleft().set_result(None)
            else:
                self._free += 1


def _work(jobs: SimpleQueue[Callable[[], object] | None]) -> None:
    for job in iter(jobs.get, None):
        job()


def call_here(function: Callable[[], Any], seconds: float, loop: _SharedLoop) -> Outcome:
    """Call a function on this thread, and any coroutine that it returns on the loop."""
    began = time.monotonic()
    try:
        outcome = Outcome(
            supervised(function, seconds)
        )  # An endless loop would keep the GIL from the engine.
    except Stalled:
        outcome = _late(seconds)
    except BaseException as error:  # The user's function may raise anything.
        outcome = Outcome(error=error)
    if inspect.isawaitable(outcome.value):
        started = loop.start(outcome.value)
        try:
            outcome = started.result(seconds)
        except TimeoutError:
            loop.give_up(started)
            outcome = _late(seconds)
    return outcome._replace(seconds=time.monotonic() - began)


def _late(seconds: float) -> Outcome:
    return Outcome(error=TimeoutError(f"no result in {seconds:g} s"), seconds=seconds)
