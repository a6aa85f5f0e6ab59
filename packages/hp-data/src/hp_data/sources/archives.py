"""Unpacks zip and tar archives into hp's cache."""

import lzma
import tarfile
import zipfile
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from hp_base import cache_root
from hp_data.errors import as_data_error
from hp_data.sources.cache import cached_folder, file_digest
from hp_data.sources.files import decompressed
from hp_data.sources.limits import check_room, check_unpacked_size

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz")
_BY_HAND = "Unpack it yourself, and give the folder."
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError, OSError)


def unpacked(path: Path, name: str) -> Path | None:
    """Return a folder with the files of a zip or tar archive, or None if the file is neither."""
    start = b""
    # The file's reader explains whatever keeps it from being opened.
    with suppress(*_DAMAGE), decompressed(path) as stream:
        start = stream.read(262)
    is_tar = start[256:] == b"\0ustar"
    if not is_tar and not (start.startswith(b"PK") and zipfile.is_zipfile(path)):
        return None
    with as_data_error(_DAMAGE, f"{name} cannot be unpacked into {cache_root()}", _BY_HAND):
        if not is_tar and _is_workbook(path):
            return None
        return cached_folder(file_digest(path), partial(_untar if is_tar else _unzip, path, name))


def _is_workbook(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())


def _unzip(path: Path, name: str, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_unpacked_size(name, path.stat().st_size, size, _BY_HAND)
        check_room(name, size, folder.parent)
        archive.extractall(folder)


def _untar(path: Path, name: str, folder: Path) -> None:
    size = 0
    with decompressed(path) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            size += member.size
            check_unpacked_size(name, path.stat().st_size, size, _BY_HAND)
            check_room(name, member.size, folder.parent)
            archive.extract(member, folder, filter="data")
