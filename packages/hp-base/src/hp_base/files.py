"""Files that neither a kill nor a power cut leaves half written, and hp's cache."""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

PRIVATE, PUBLIC = 0o600, 0o666  # The umask applies to both modes.


def draft_of(path: Path) -> Path:
    """Return the name under which a file or folder is written until it is whole."""
    return path.with_name(f".{path.name}.draft")


def write_atomically(file: Path, content: str | bytes, mode: int = PUBLIC) -> None:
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
