"""Ends a chat template that never returns. Jinja's sandbox bounds each loop, but not loops within loops."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hp_data.errors import DataError

MAX_SECONDS = 3.0  # of processor time, for one conversation
_TICK = 0.25


class _Overdue(BaseException):
    """Jinja's optimizer would swallow an Exception."""


@contextmanager
def time_limit() -> Iterator[None]:
    """Raise DataError if the body computes for too long. Only the main thread can be interrupted."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    ticks: list[float] = []

    def tick(*_: object) -> None:
        # The timer also counts other threads. Starting at its first tick forgives one garbage collection.
        ticks.append(time.thread_time())
        if ticks[-1] - ticks[0] > MAX_SECONDS - _TICK:
            raise _Overdue

    # Unlike an alarm, this timer stands still while the process waits or is suspended.
    handler = signal.signal(signal.SIGVTALRM, tick)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _TICK, _TICK)
    try:
        yield
    except _Overdue:
        raise DataError(
            f"the chat template takes over {MAX_SECONDS:g} s to write one conversation.\n"
            "Give another model.chat_template."
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        # A last tick may be on its way, and by default it would end the process.
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_IGN)
