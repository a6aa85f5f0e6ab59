"""Where hp keeps what it can make again."""

import os
from pathlib import Path


def cache_root() -> Path:
    """Return `HP_CACHE`, or else `hp` in the user's cache folder. The folder need not exist yet."""
    if chosen := os.environ.get("HP_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hp").expanduser().absolute()
