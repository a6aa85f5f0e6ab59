"""Printing notes, and keeping a closed pipe from ending a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from hp_trainer.errors import labelled, printable


def say(text: str, end: str = "\n") -> None:
    """Print text that holds names or answers, whose control characters must not reach the terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def note(text: str) -> None:
    """Print something that the user may want to act on. It goes to stderr, which keeps `--json` clean."""
    print(labelled("note", text), file=sys.stderr, flush=True)


class _Unbreakable:
    """A text stream that ignores errors in writing."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            # Otherwise the flush at exit would change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        except OSError:
            pass


@contextmanager
def unbreakable_output() -> Iterator[None]:
    """Ignore errors in printing.

    Ctrl-C also ends the `tee` that a run writes to, and the run must still save.
    """
    with (
        redirect_stdout(cast(TextIO, _Unbreakable(sys.stdout))),
        redirect_stderr(cast(TextIO, _Unbreakable(sys.stderr))),
    ):
        yield


def counted(count: int, noun: str) -> str:
    """Return a phrase such as "1 step" or "2,000 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def steps_of(steps: int, records: int) -> str:
    return f"{counted(steps, 'step')} of {counted(records, 'record')}"
