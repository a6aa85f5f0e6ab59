"""Keeps a closed pipe from ending a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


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
