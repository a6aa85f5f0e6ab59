"""The limits on what a source may hold, unpack to or download, with their messages."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from hp_base import cache_root, note
from hp_data.errors import DataError, RecordError

MAX_RECORD_CHARACTERS = 1 << 24
# Of a JSON object that wraps the records, and of a line that `on_error=skip` is to pass over.
MAX_DOCUMENT_CHARACTERS = 1 << 29
MAX_DEPTH = 100
MAX_SHEET_CELLS = 1 << 25  # from A1 to the last row and column with a value, each of which takes memory
MAX_UNSTATED_DOWNLOAD = 1 << 30
# Real data packs to a fifth or a fiftieth. Smaller results than this may have any ratio.
MAX_PACKING_RATIO, ANY_RATIO_BELOW = 200, 1 << 28
_SLOW_TO_READ = 1 << 30

_STREAM = "set data.streaming=true, which reads it while it trains"
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters.\nSplit it into several."
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep.\nFlatten it."


def check_unpacked_size(name: str, packed: int, unpacked: int, fix: str) -> None:
    """Raise DataError if so many bytes unpack to far more than real data does."""
    if unpacked > max(ANY_RATIO_BELOW, MAX_PACKING_RATIO * packed):
        raise DataError(
            f"{name} unpacks from {packed:,} bytes to {unpacked:,} or more, which is over the limit of "
            f"{MAX_PACKING_RATIO} times its size.\n{fix}"
        )


def check_room(
    name: str, size: int, folder: Path, variable: str = "HP_CACHE", *, can_stream: bool = False
) -> None:
    """Raise DataError if so many bytes would take most of the disk at `folder`, which `variable` sets."""
    if size > (room := _free(folder) // 2):
        ways = f"set {variable} to a folder that has it"
        ways = f"{ways}, or {_STREAM}" if can_stream else f"or {ways}"
        raise DataError(
            f"{name} takes {size:,} bytes, which is over the limit of half the free disk in {folder} "
            f"({room:,} bytes).\nMake room, {ways}."
        )


def check_worth_holding(name: str, size: int, kind: str) -> None:
    """Refuse a source that the cache's folder `kind` could not hold, and note one that takes long."""
    if size < _SLOW_TO_READ:
        return
    folder, held = cache_root() / kind, 0
    for file in folder.glob("*/*"):  # The source may be among these.
        with suppress(OSError):  # Another process has moved its draft.
            held += file.stat().st_size
    if size > (room := _free(folder) + held):
        raise DataError(
            f"{name} takes {size / 1e9:,.1f} GB, which is too large to tokenize ahead: {folder} has room for "
            f"{room / 1e9:,.1f} GB.\nSet HP_CACHE to a folder with room, or {_STREAM}."
        )
    if size > held:
        note(f"{name} takes {size / 1e9:,.1f} GB, all of which is read before training. Or {_STREAM}.")


def _free(folder: Path) -> int:
    return shutil.disk_usage(next(one for one in (folder, *folder.absolute().parents) if one.exists())).free


def check_depth(value: Any, text: str) -> None:
    """Raise RecordError if `value`, which was parsed from `text`, is nested too deeply."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise RecordError(TOO_DEEP)
