"""A streamed run's stream.json: its pinned files, their heads, and the prompts that it keeps unseen."""

from pathlib import Path

from hp_data import SavedStream

FILE = "stream.json"


def read(run: Path) -> SavedStream | None:
    return SavedStream.read(run / FILE) if (run / FILE).exists() else None
