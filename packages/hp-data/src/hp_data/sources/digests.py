"""Hashes files. A large file's hash is cached, since hashing it would take most of a second start."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from hp_base import cache_root, private_cache

_WORTH_REMEMBERING = 1 << 24
# Some file systems keep times to two seconds, so a second write that soon might not show.
_SETTLED_SECONDS = 3


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    stamp, status = _stamp(path), path.stat()
    settled = time.time() - max(status.st_mtime, status.st_ctime) > _SETTLED_SECONDS
    # Only on POSIX is ctime the last change, which no tool can set back.
    remember = status.st_size >= _WORTH_REMEMBERING and settled and os.name == "posix"
    note = cache_root() / "digests" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    with suppress(OSError, ValueError):
        before, digest = note.read_text(encoding="ascii").split()
        if remember and before == stamp and len(digest) == 64:
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if remember and _stamp(path) == stamp:
        with suppress(OSError):
            private_cache("digests")
            note.write_text(f"{stamp} {digest}", encoding="ascii")
    return digest


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
