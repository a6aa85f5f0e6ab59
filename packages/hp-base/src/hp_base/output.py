"""The output streams: which can show a bar, and keeping a closed pipe from ending a run."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


def shows_bars(stream: TextIO) -> bool:
    """Return whether a stream can redraw its last line, as a terminal or a notebook's cell can."""
    # A Jupyter kernel's stream is no tty. Bars of text need no widgets there, and are saved with the cell.
    return stream.isatty() or hasattr(stream, "pub_thread")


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
