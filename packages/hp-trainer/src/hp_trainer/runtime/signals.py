"""What ends a run early and in good order: a signal, or the clock."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import _exit  # `os._exit` raises SystemExit while a scoring function runs.

import psutil

from hp_trainer.errors import ScoringInterrupted

SIGNALS = [
    signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGUSR1") if name in signal.Signals.__members__
]
LAUNCHER = "HP_LAUNCHER"  # in a rank's environment: the launcher's process id
OUT_OF_TIME = 75
_SPARE_SECONDS = 30
_SECONDS_FOR_SCORING = 3  # after a signal, at the least


class Signalled(KeyboardInterrupt):
    """A signal arrived outside the training loop."""

    def __init__(self, number: int) -> None:
        self.number = number


def raise_signalled(number: int) -> None:
    raise Signalled(number)


@contextmanager
def handling(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` on each of SIGNALS. Off the main thread, where Python allows no handler, do nothing."""
    on_main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, lambda number, _: handle(number)) for number in SIGNALS if on_main
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Stopper:
    """It tracks whether this rank wants to stop. The ranks vote, and stop only together."""

    def __init__(self, max_minutes: float | None, began: float, *, owns_process: bool) -> None:
        self._owns_process = owns_process
        self._signal, self._signalled_at, self._longest_step, self._evaluation = 0, 0.0, 0.0, 0.0
        self._last_vote = self._step_began = time.time()
        self._longest_scoring, self._gives_up, self._insists = 0.0, False, False
        self.save_seconds = 0.0  # what a last save would take
        self._deadline = began + 60 * max_minutes if max_minutes else None
        if not max_minutes and os.environ.get("SLURM_JOB_END_TIME", "").isdecimal():
            self._deadline = int(os.environ["SLURM_JOB_END_TIME"]) - _SPARE_SECONDS

    def on_signal(self, number: int) -> None:
        if self._gives_up:
            self._gives_up = False
            raise Signalled(self._signal)
        # One Ctrl-C may reach a rank twice: by itself, and through the launcher.
        echo = LAUNCHER in os.environ and time.time() - self._signalled_at < 1
        if number == self._signal == signal.SIGINT and not echo:
            if not self._owns_process:
                self._insists = True
                raise KeyboardInterrupt
            _exit(128 + number)
        if not self._signal and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(2, b"\nfinishing the step, then saving; a second Ctrl-C leaves at once\n")
        self._signal, self._signalled_at = self._signal or number, time.time()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Time an evaluation apart from the steps, since one may come before the last save."""
        began = time.time()
        yield
        self._evaluation = time.time() - began
        self._last_vote += self._evaluation

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """After a signal, raise ScoringInterrupted once this takes twice as long as it ever did."""
        began, done, thread = time.time(), threading.Event(), threading.get_ident()

        def watch() -> None:
            while not done.wait(0.5):
                due = max(
                    max(began, self._signalled_at) + _SECONDS_FOR_SCORING, began + 2 * self._longest_scoring
                )
                if self._signal and time.time() > due and sys.platform != "win32":
                    self._gives_up = True
                    signal.pthread_kill(thread, self._signal)

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            try:
                yield
            finally:
                done.set()
                watcher.join()
        except KeyboardInterrupt:
            if self._insists:
                raise
            raise ScoringInterrupted(self._signal or signal.SIGINT.value) from None
        self._longest_scoring = max(time.time() - began, self._longest_scoring)

    def restart_clock(self) -> None:
        """Leave all that has come so far, such as loading the weights, out of the first step's time."""
        self._last_vote = time.time()

    def begin_step(self) -> None:
        """Start timing a step, which counts from the last vote before it."""
        # A slow first step is gradually forgotten.
        self._step_began, self._longest_step = self._last_vote, 0.9 * self._longest_step

    def votes(self) -> list[bool]:
        """Return whether each of SIGNALS has come, and then whether one more step would end too late."""
        self._last_vote = now = time.time()
        self._longest_step = max(now - self._step_began, self._longest_step)
        needed = 1.5 * (self._longest_step + self._evaluation + self.save_seconds)
        late = self._deadline is not None and now + needed > self._deadline
        return [*(self._signal == number for number in SIGNALS), late]

    @staticmethod
    def exit_status(votes: list[float]) -> int:
        """Return the exit status that the sum of all ranks' votes asks for, or 0 to go on."""
        statuses = [*(128 + number for number in SIGNALS), OUT_OF_TIME]
        return next((status for status, count in zip(statuses, votes, strict=True) if count), 0)


def process_began() -> float:
    """Return when this process, or its launcher, started. psutil's answer may be a second off."""
    # torchrun starts the ranks again when they run out of time, which must not give them that time anew.
    first = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid()
    return float(psutil.Process(int(os.environ.get(LAUNCHER, first))).create_time())


def end_with_parent() -> None:
    """End this rank as soon as its launcher has gone."""
    parent = int(os.environ.get(LAUNCHER, os.getppid()))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        _exit(1)

    threading.Thread(target=watch, daemon=True).start()
