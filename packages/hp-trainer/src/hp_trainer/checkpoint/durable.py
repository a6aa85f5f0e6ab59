"""Writing small files so that neither a kill nor a power cut leaves half of one."""

import json
from pathlib import Path
from typing import Any

from hp_base import InputError, write_atomically

FORMAT_VERSION = 1  # of the run folder and the checkpoint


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
