"""What a command prints."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


def note(text: str) -> None:
    """Something that the user may want to act on. It goes to stderr, which keeps `--json` clean."""
    print(labelled("note", text), file=sys.stderr, flush=True)


def labelled(label: str, text: str) -> str:
    return f"{label}: " + without_secrets(text).replace("\n", "\n" + " " * (len(label) + 2))


def without_secrets(text: str) -> str:
    """A URL may hold a password, a token or a signature. A table's query holds none."""
    text = re.sub(r"(?<=://)[^/\s'\"]*@", "", text)
    return re.sub(r"(\b(?!iceberg:)[a-z][a-z0-9]*://[^\s?'\"]+)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


class _Unbreakable:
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
            # Or the flush at exit would change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        except OSError:
            pass


@contextmanager
def unbreakable_output() -> Iterator[None]:
    """Ctrl-C also ends the `tee` that a run writes to, and its save must still come."""
    with (
        redirect_stdout(cast(TextIO, _Unbreakable(sys.stdout))),
        redirect_stderr(cast(TextIO, _Unbreakable(sys.stderr))),
    ):
        yield


def _is_not_about_constants(record: logging.LogRecord) -> bool:
    return "register_constant()" not in str(record.msg)


def quieten_if_asked() -> None:
    """DISABLE_WARNINGS=1 silences other libraries, here and in the ranks started from here."""
    # transformers imports torchao wherever it is installed, and torch scolds that at every start.
    logging.getLogger("torch.utils._pytree").addFilter(_is_not_about_constants)
    if os.environ.get("DISABLE_WARNINGS", "").lower() in ("", "0", "false", "no"):
        return
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.update(
        PYTHONWARNINGS="ignore",
        TORCH_CPP_LOG_LEVEL="ERROR",
        TRANSFORMERS_VERBOSITY="error",
        HF_HUB_VERBOSITY="error",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
    )
