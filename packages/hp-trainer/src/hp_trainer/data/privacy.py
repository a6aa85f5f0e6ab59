"""The mode of files that quote the data, which must be no more readable than the data."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from hp_base import PRIVATE, PUBLIC


def mode_for(data_files: Iterable[str], destination: Path) -> int:
    """Return the mode for a file at or under `destination` that quotes these files, as `Origin` names them.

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
