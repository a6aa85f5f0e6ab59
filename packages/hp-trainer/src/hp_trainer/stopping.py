"""What ends a run early and in good order: a signal, or the clock."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

SIGNALS = [
    signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGUSR1") if name in signal.Signals.__members__
]
LAUNCHER = "HP_LAUNCHER"  # in a rank's environment: the launcher's process id
OUT_OF_TIME = 75
_SPARE_SECONDS = 30


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def raise_signalled(number: int) -> None:
    raise Signalled(number)


@contextmanager
def handling(handle: Callable[[int], None]) -> Iterator[None]:
    """Only the main thread can."""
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
    """This rank's wishes. The ranks act on them only together."""

    def __init__(self, max_minutes: float | None, began: float) -> None:
        self._signal, self._signalled_at, self._longest_step, self._evaluation = 0, 0.0, 0.0, 0.0
        self._since, self._deadline = time.time(), began + 60 * max_minutes if max_minutes else None
        if not max_minutes and os.environ.get("SLURM_JOB_END_TIME", "").isdecimal():
            self._deadline = int(os.environ["SLURM_JOB_END_TIME"]) - _SPARE_SECONDS

    def on_signal(self, number: int) -> None:
        # One Ctrl-C may reach a rank twice: by itself, and through the launcher.
        echo = LAUNCHER in os.environ and time.time() - self._signalled_at < 1
        if number == self._signal == signal.SIGINT and not echo:
            os._exit(128 + number)
        if not self._signal and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(2, b"\nfinishing the step, then saving; a second Ctrl-C leaves at once\n")
        self._signal, self._signalled_at = self._signal or number, time.time()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """One may come before the last save, so its time is kept in hand."""
        began = time.time()
        yield
        self._evaluation = time.time() - began
        self._since += self._evaluation

    def wishes(self, save_seconds: float) -> list[bool]:
        """Call once a step. One for each of SIGNALS, then whether a further step would end too late."""
        now = time.time()
        # A slow first step is forgotten by and by.
        self._longest_step, self._since = max(now - self._since, 0.9 * self._longest_step), now
        late = (
            self._deadline is not None
            and now + 1.5 * (self._longest_step + self._evaluation + save_seconds) > self._deadline
        )
        return [*(self._signal == number for number in SIGNALS), late]

    @staticmethod
    def status(wishes: list[float]) -> int:
        """The exit status that the sum of all ranks' wishes asks for, or 0 to go on."""
        statuses = [*(128 + number for number in SIGNALS), OUT_OF_TIME]
        return next((status for status, count in zip(statuses, wishes, strict=True) if count), 0)


def process_began() -> float:
    """With the launcher, if there is one. psutil's clock is the boot's, which may be a second off."""
    return float(psutil.Process(int(os.environ.get(LAUNCHER, os.getpid()))).create_time())


def end_with_parent() -> None:
    """No rank outlives its launcher."""
    parent = int(os.environ.get(LAUNCHER, os.getppid()))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
