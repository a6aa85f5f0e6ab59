"""Asks Math-Verify whether two expressions are equal, in a process of its own.

Math-Verify's own timeout takes over SIGALRM, works only on the main thread, and cannot stop one huge
multiplication. A process can always be ended.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from hp_sampling.errors import ScoringError

SECONDS, LONGEST = 5, 1000  # for one comparison, and in characters for one expression

_PROGRAM = Path(__file__).resolve().with_name("algebra_process.py")


class _Process:
    """The process that compares. It starts at the first question, and again after one that took too long."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: subprocess.Popen[bytes] | None = None

    def equal(self, answer: str, reference: str) -> bool:
        with self._lock:
            reply = b""
            try:
                if not self._running or self._running.poll() is not None:
                    self._start()
                reply = self._ask([answer, reference])
            finally:
                if not reply:  # After an interruption, a late reply would pass for the next question's.
                    self.stop()
            return reply.strip() == b"true"

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            with suppress(BrokenPipeError), running:
                running.kill()

    def _start(self) -> None:
        self.stop()
        # It runs as a file, since importing this package would load torch. Ctrl-C is not meant for it.
        command = [sys.executable, "-P", str(_PROGRAM), str(SECONDS)]
        self._running = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        if self._ask(["1+1", "2"]).strip() != b"true":
            raise ScoringError(
                "Math-Verify, which number_match needs, does not start.\nInstall math-verify again."
            )

    def _ask(self, pair: list[str]) -> bytes:
        """Return the reply's line, which is empty if the process has ended."""
        assert self._running and self._running.stdin and self._running.stdout
        with suppress(BrokenPipeError):
            self._running.stdin.write(json.dumps(pair).encode() + b"\n")
            self._running.stdin.flush()
        return self._running.stdout.readline()


@lru_cache(maxsize=1)
def _process_of(_pid: int) -> _Process:
    """A forked child must not talk through its parent's pipes."""
    return _Process()


atexit.register(lambda: _process_of(os.getpid()).stop())


@lru_cache(maxsize=4096)
def are_equal(answer: str, reference: str) -> bool:
    """Return whether two expressions in LaTeX are shown to be equal within the bounds."""
    return max(len(answer), len(reference)) <= LONGEST and _process_of(os.getpid()).equal(answer, reference)
