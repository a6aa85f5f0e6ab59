"""Where hp keeps what it can make again."""

import os
from contextlib import suppress
from pathlib import Path


def cache_root() -> Path:
    """Return `HP_CACHE`, or else `hp` in the user's cache folder. The folder need not exist yet."""
    if chosen := os.environ.get("HP_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hp").expanduser().absolute()


def private_cache(name: str) -> Path:
    """Return a folder of the cache that only its owner can enter, and make it if need be."""
    # A root that exists keeps its mode, since `HP_CACHE` may name a folder with other uses.
    cache_root().mkdir(0o700, parents=True, exist_ok=True)
    (folder := cache_root() / name).mkdir(0o700, exist_ok=True)
    with suppress(OSError):  # An earlier release left it open. Some file systems have no modes.
        folder.chmod(0o700)
    return folder
