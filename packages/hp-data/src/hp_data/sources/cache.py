"""Keeps what is slow to get again in hp's cache: copies of files, large files' hashes and small values."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from hp_base import cache_root, draft_of, private_cache, write_atomically

NO_ROOM = "Set HP_CACHE to a folder with room."
# Some file systems keep times to two seconds, and HTTP to one, so a second write that soon might not show.
SETTLED_SECONDS = 3
_WORTH_REMEMBERING = 1 << 24


def cached_folder(key: str, fill: Callable[[Path], object]) -> Path:
    """Return the cache's folder for a key. Of the processes that find none, one calls `fill` to make it."""
    folder = _entry("copies", key)
    if not folder.is_dir():
        private_cache("copies")
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                with drafting(folder) as draft:
                    fill(draft)
    return folder


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes `folder` if the body succeeds. The caller holds its lock."""
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(0o700)
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remember(kind: str, key: str, value: Any) -> None:
    """Store a value as JSON in the cache's folder `kind`, unless that cannot be written."""
    with suppress(OSError):
        private_cache(kind)
        write_atomically(_entry(kind, key), json.dumps(value))


def recall(kind: str, key: str) -> Any:
    """Return the value that `remember` stored, or None."""
    with suppress(OSError, ValueError):
        return json.loads(_entry(kind, key).read_bytes())
    return None


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file. A large one's is cached, since it would take most of a second start."""
    key, stamp, status = str(path.resolve()), _stamp(path), path.stat()
    settled = time.time() - max(status.st_mtime, status.st_ctime) > SETTLED_SECONDS
    # Only on POSIX is ctime the last change, which no tool can set back.
    is_cacheable = status.st_size >= _WORTH_REMEMBERING and settled and os.name == "posix"
    if is_cacheable and isinstance(known := recall("digests", key), dict) and stamp in known:
        return str(known[stamp])
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_cacheable and _stamp(path) == stamp:
        remember("digests", key, {stamp: digest})
    return digest


def _entry(kind: str, key: str) -> Path:
    return cache_root() / kind / hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
