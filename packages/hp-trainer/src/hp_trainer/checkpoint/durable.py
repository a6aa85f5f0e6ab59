"""Writing small files so that neither a kill nor a power cut leaves half of one."""

import json
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hp_trainer.errors import InputError

FORMAT_VERSION = 1  # of the run folder and the checkpoint


def draft_of(path: Path) -> Path:
    """Return the name under which a file or folder is written until it is whole."""
    return path.with_name(f".{path.name}.draft")


def write_atomically(file: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Replace a file with one of `mode`, less the umask. A file that it links to stays as it is."""
    draft_of(file).unlink(missing_ok=True)
    with open(draft_of(file), "xb", opener=partial(os.open, mode=mode)) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)
        stream.flush()
        os.fsync(stream.fileno())
    draft_of(file).replace(file)
    sync(file.parent)


def sync(path: Path) -> None:
    """Flush a file, or the names in a folder, to the disk. Windows cannot do so, and need not."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with suppress(OSError):  # Some file systems cannot either.
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_versioned(file: Path, content: dict[str, Any], mode: int = 0o666) -> None:
    write_atomically(file, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n", mode)


def read_versioned(file: Path) -> dict[str, Any]:
    """Read a JSON file of hp's, and refuse one of another format version."""
    try:
        content = dict(json.loads(file.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read ({error}).\nRestore it, or move its folder away.") from None
    if content.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {content.get('format_version')}, and this hp reads "
            f"{FORMAT_VERSION}.\nUpgrade hp."
        )
    return content
