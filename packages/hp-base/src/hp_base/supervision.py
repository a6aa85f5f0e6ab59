"""Calls other people's code, so that it cannot hang the process, end it, move it, or write to its stdout."""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout, suppress
from typing import TypeVar

T = TypeVar("T")

_TICK_SECONDS, _FRAMES_SHOWN = 0.5, 4
# The descriptors belong to the whole process, so of several threads only the first diverts them.
_DIVERTING = threading.Lock()


class Stalled(Exception):
    """A function has not returned in time. The message is its innermost frames."""


class _Interrupt(BaseException):
    """It is raised inside the function, where no `except Exception` can swallow it."""


def supervised(function: Callable[[], T], seconds: float | None = None) -> T:
    """Return `function()`, and restore the working directory. After `seconds`, stop it with Stalled.

    It runs on the caller's thread, since it may use signals or thread-local state. Off the main thread and
    on Windows, the interruption arrives only when the function next runs Python.
    """
    with chdir("."):
        if seconds is None:
            return function()
        alarm = _Alarm(seconds)
        try:
            with alarm.ringing():
                try:
                    result = function()
                finally:
                    alarm.is_armed = False
        except _Interrupt:
            pass
        except Exception:
            if alarm.stack is None:
                raise
        # A function that catches everything may have gone on, and its result is not to be trusted.
        if alarm.stack is not None:
            raise Stalled(alarm.stack)
        return result


@contextmanager
def contained() -> Iterator[None]:
    """Send stdout to stderr, for C code and subprocesses too, and let `os._exit` raise SystemExit."""
    with ExitStack() as restore:
        if _DIVERTING.acquire(blocking=False):
            restore.callback(_DIVERTING.release)
            restore.enter_context(_stdout_on_stderr())
            restore.enter_context(_exit_raising())
        yield


class _Alarm:
    """It interrupts the thread that made it, again and again, from a deadline on."""

    def __init__(self, seconds: float) -> None:
        self.is_armed = True
        self.stack: str | None = None  # where the thread was first interrupted
        self._deadline, self._thread = time.monotonic() + seconds, threading.get_ident()
        self._by_signal = threading.current_thread() is threading.main_thread() and sys.platform != "win32"

    @contextmanager
    def ringing(self) -> Iterator[None]:
        done = threading.Event()
        with ExitStack() as restore:
            if self._by_signal:
                # No other thread runs while a regular expression holds the GIL, but a timer of CPU time
                # ticks on. SIGALRM stays free for the function's own time limits.
                handler = signal.signal(signal.SIGVTALRM, self._on_signal)
                restore.callback(signal.signal, signal.SIGVTALRM, handler or signal.SIG_DFL)
                timer = signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
                restore.callback(signal.setitimer, signal.ITIMER_VIRTUAL, *timer)
            (watcher := threading.Thread(target=self._watch, args=[done], daemon=True)).start()
            restore.callback(watcher.join)
            restore.callback(done.set)
            yield

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(_TICK_SECONDS):
            if self._by_signal and time.monotonic() > self._deadline:
                signal.pthread_kill(self._thread, signal.SIGVTALRM)
            elif not self._by_signal and self._rings():
                _interrupt(self._thread)

    def _on_signal(self, *_: object) -> None:
        if self._rings():
            raise _Interrupt

    def _rings(self) -> bool:
        """Return whether the function is overdue, and note where it was when it first was."""
        if self.is_armed and time.monotonic() > self._deadline and self.stack is None:
            frames = traceback.extract_stack(sys._current_frames()[self._thread])
            called = max(at for at, frame in enumerate(frames) if frame.name == supervised.__name__)
            own = [frame for frame in frames[called:] if frame.filename != __file__]
            self.stack = "".join(traceback.format_list(own[-_FRAMES_SHOWN:])).rstrip()
        return self.is_armed and self.stack is not None


def _interrupt(thread: int) -> None:
    """Raise in another thread, once that next runs Python.

    Until some thread takes such an exception, Python 3.11 keeps a flag up on which all threads spin under a
    profiler. That thread may wait for ever, so this one takes one too.
    """
    with suppress(_Interrupt):
        for each in (thread, threading.get_ident()):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(each), ctypes.py_object(_Interrupt))
        while True:
            pass


@contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    def flush() -> None:
        for stream in (sys.stdout, sys.__stdout__):
            if stream and not stream.closed:
                stream.flush()
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)

    with ExitStack() as restore:
        flush()
        restore.callback(os.close, stdout := os.dup(1))
        restore.callback(os.dup2, stdout, 1)
        restore.callback(flush)
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield


@contextmanager
def _exit_raising() -> Iterator[None]:
    real, process = os._exit, os.getpid()

    def raising(status: int) -> None:
        # A forked child has no other way to end, and a module may have kept this function.
        if os.getpid() == process and _DIVERTING.locked():
            raise SystemExit(status)
        real(status)

    os._exit = raising  # type: ignore[assignment]
    try:
        yield
    finally:
        os._exit = real
