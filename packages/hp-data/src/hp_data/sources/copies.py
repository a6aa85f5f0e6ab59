"""Keeps local copies in hp's cache: unpacked archives, and files that were fetched."""

import hashlib
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from hp_base import cache_root, first_line, private_cache
from hp_data.errors import DataError
from hp_data.sources.digests import file_digest
from hp_data.sources.files import decompressed
from hp_data.sources.limits import check_room, check_unpacked_size

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz")
_BY_HAND = "Unpack it yourself, and give the folder."
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError, OSError)


def cached_folder(key: str, fill: Callable[[Path], object]) -> Path:
    """Return the cache's folder for a key. Of the processes that find none, one calls `fill` to make it."""
    folder = cache_root() / "copies" / hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]
    if not folder.is_dir():
        private_cache("copies")
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                draft = folder.with_suffix(".draft")
                shutil.rmtree(draft, ignore_errors=True)
                try:
                    draft.mkdir()
                    fill(draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    return folder


def unpacked(path: Path, name: str) -> Path | None:
    """Return a folder with the files of a zip or tar archive, or None if the file is neither."""
    start = b""
    # The file's reader explains whatever keeps it from being opened.
    with suppress(*_DAMAGE), decompressed(path) as stream:
        start = stream.read(262)
    is_tar = start[256:] == b"\0ustar"
    if not is_tar and not (start.startswith(b"PK") and zipfile.is_zipfile(path)):
        return None
    try:
        if is_tar:
            return cached_folder(file_digest(path), lambda folder: _untar(path, name, folder))
        with zipfile.ZipFile(path) as archive:
            if {"[Content_Types].xml", "mimetype"}.intersection(archive.namelist()):
                return None  # a workbook

            def unzip(folder: Path) -> None:
                size = sum(member.file_size for member in archive.infolist())
                check_unpacked_size(name, path.stat().st_size, size, _BY_HAND)
                check_room(name, size, folder.parent)
                archive.extractall(folder)

            return cached_folder(file_digest(path), unzip)
    except _DAMAGE as error:
        raise DataError(
            f"{name} cannot be unpacked into {cache_root()} ({first_line(error):.200}).\n{_BY_HAND}"
        ) from None


def _untar(path: Path, name: str, folder: Path) -> None:
    size = 0
    with decompressed(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            size += member.size
            check_unpacked_size(name, path.stat().st_size, size, _BY_HAND)
            check_room(name, member.size, folder.parent)
            archive.extract(member, folder, filter="data")
