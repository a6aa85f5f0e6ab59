"""Files that neither a kill nor a power cut leaves half written, and hp's cache."""

import os
import stat
import sys
from collections.abc import Iterable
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


def mode_for(data_files: Iterable[str], destination: Path) -> int:
    """Return the mode for a file at or under `destination` that quotes these files, and so may not leak them.

    It is private unless everybody can read them all. A group's access is not passed on, since the new file
    may get another group. What is no local file may have needed credentials, and counts as private.
    """
    destination = Path(os.path.realpath(destination.expanduser()))
    shared = {destination, *destination.parents}  # These folders guard the new file as they guard the data.

    def is_public(name: str) -> bool:
        try:
            file = Path(name).expanduser().resolve(strict=True)
            folders = (folder for folder in file.parents if folder not in shared)
            return bool(file.stat().st_mode & stat.S_IROTH) and all(
                folder.stat().st_mode & stat.S_IXOTH for folder in folders
            )
        except (OSError, ValueError, RuntimeError):
            return False

    return PUBLIC if all(map(is_public, set(data_files))) else PRIVATE
