"""Runs async scoring functions together, from code that is not async."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Collection, Mapping
from contextlib import suppress
from typing import Any

_POLL_SECONDS, _SECONDS_TO_CANCEL = 0.2, 0.3


class EventLoop:
    """One loop serves all calls, since a function's client may be bound to the first."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, awaitables: Mapping[str, Awaitable[Any]]) -> dict[str, asyncio.Future[Any]]:
        """Return a task for each awaitable. They run in `finish`."""
        if self._loop is None or self._loop.is_running():  # A task that blocks has kept the last one.
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, _close, self._loop)
        return {name: asyncio.ensure_future(one, loop=self._loop) for name, one in awaitables.items()}

    def finish(self, tasks: Collection[asyncio.Future[Any]]) -> None:
        """Run the tasks until all have ended or one has failed."""

        async def wait() -> None:
            # It wakes often, so that an interruption arrives on any thread.
            while not (all(task.done() for task in tasks) or any(map(has_failed, tasks))):
                await asyncio.wait(tasks, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_EXCEPTION)

        self._run(wait())

    def cancel(self) -> None:
        """Cancel whatever is unfinished, and give it a moment to clean up."""
        if self._loop and (tasks := asyncio.all_tasks(self._loop)):
            for task in tasks:
                self._loop.call_soon_threadsafe(task.cancel)
            if not self._loop.is_running():
                self._run(asyncio.wait(tasks, timeout=_SECONDS_TO_CANCEL))

    def _run(self, awaitable: Awaitable[Any]) -> None:
        loop = self._loop
        assert loop
        future = asyncio.ensure_future(awaitable, loop=loop)

        def run() -> None:
            while not future.done():
                # asyncio stops the loop when a task exits, and the task keeps the exception as well.
                with suppress(SystemExit, asyncio.CancelledError):
                    loop.run_until_complete(future)

        if not _has_running_loop():
            run()
            return
        # A notebook's thread has a running loop of its own.
        (thread := threading.Thread(target=run, daemon=True)).start()
        while thread.is_alive():
            thread.join(_POLL_SECONDS)


def has_failed(task: asyncio.Future[Any]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _close(loop: asyncio.AbstractEventLoop) -> None:
    if not loop.is_running():
        loop.close()
