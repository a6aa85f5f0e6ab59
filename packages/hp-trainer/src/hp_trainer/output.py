"""What a command prints."""

import logging
import os
import re
import sys
import warnings


def note(text: str) -> None:
    """Something that the user may want to act on. It goes to stderr, which keeps `--json` clean."""
    print(labelled("note", text), file=sys.stderr, flush=True)


def labelled(label: str, text: str) -> str:
    return f"{label}: " + without_secrets(text).replace("\n", "\n" + " " * (len(label) + 2))


def without_secrets(text: str) -> str:
    """A URL may hold a password, a token or a signature. A table's query holds none."""
    text = re.sub(r"(?<=://)[^/\s'\"]*@", "", text)
    return re.sub(r"(\b(?!iceberg:)[a-z][a-z0-9]*://[^\s?'\"]+)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


def quieten_if_asked() -> None:
    """DISABLE_WARNINGS=1 silences other libraries, here and in the ranks started from here."""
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
