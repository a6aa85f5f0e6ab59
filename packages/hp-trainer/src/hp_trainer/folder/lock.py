"""The lock that keeps two runs out of one folder."""

import sys
import time
from pathlib import Path
from typing import BinaryIO

from hp_base import InputError

_PATIENCE_SECONDS = 3.0  # The ranks of a killed launcher take a moment to go.


class Lock:
    """It is the operating system's own lock, so it is released when its process ends."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.expanduser() / ".lock"
        self._file: BinaryIO | None = None

    def take(self, *, create: bool) -> None:
        """Take the lock. Without `create`, do so only if an earlier run has left its file."""
        if self._file or not (create or self._path.exists()):
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file, until = self._path.open("ab"), time.monotonic() + _PATIENCE_SECONDS
        while not _locks(self._file):
            if time.monotonic() > until:
                raise InputError(
                    f"{self._path.parent} is in use by a run that is still going.\n"
                    "Wait for it, or give another --out."
                )
            time.sleep(0.1)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _locks(file: BinaryIO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # This file system has no locks.
        pass
    return True
