"""The files of a streamed source: which they are when a run begins, and whether they still are."""

import io
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar

from hp_base import digest, first_line
from hp_data.config import DataConfig
from hp_data.errors import DataError
from hp_data.parsing.reading import refuse_stray_text
from hp_data.sources import remote
from hp_data.sources.files import DataFile, decompressing, is_compressed, suffix_of
from hp_data.sources.locate import iceberg_table, locate, request_for
from hp_data.sources.readers.json_rows import has_one_record_a_line

if TYPE_CHECKING:
    from hp_data.sources.iceberg import IcebergSnapshot

T = TypeVar("T")
_PARQUET_SUFFIXES, _JSON_SUFFIXES = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
_GO_ON = "Restore it, or set checkpoint.allow_changed_data=true to go on with the files as they are now."
_BLOCK, _SNIFFED = 1 << 19, 1 << 20
_PAUSES, _LOCAL_PAUSES = (0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30), (0.1, 1)  # seconds
_NO_SUCH_SOURCE = (FileNotFoundError, PermissionError, ImportError, ValueError)


class File(NamedTuple):
    """A file as it was listed."""

    name: str  # without secrets
    size: int
    version: str  # what changes with its content, where anything can
    path: str = ""  # in its file system. It may hold a secret, so it is never stored


@dataclass(frozen=True)
class Pin:
    """What a run keeps of a source, so that it reads the same to its end."""

    name: str
    asked: str  # a digest of the address, which chose the files
    files: list[File]
    left_out: dict[str, list[str]]
    by_line: Sequence[str] = ()  # the suffixes of the files that hold a JSON record a line
    ratio: float = 1.0  # by which its compressed files unpack

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def digest(self) -> str:
        """It survives a move of the whole folder."""
        return digest([(PurePosixPath(file.name).name, file.size, file.version) for file in self.files])

    def within(self, now: "Pin") -> "Pin":
        """Return this pin with the paths of a new listing. A file that is gone matters once it is read."""
        present = {file.name: file for file in now.files}
        for file in self.files:
            if present.get(file.name, file)[:3] != file[:3]:
                raise _changed(file)
        return replace(self, files=[present.get(file.name, file) for file in self.files])


class Store:
    """The place of a source's files: a disk, an object store, the Hub or an Iceberg table."""

    def __init__(self, address: str) -> None:
        self._address, self._request = request_for(address, evaluation=False, old_rules=False)
        self._given, self.is_local = address, "://" not in self._address
        self.is_table = address.startswith("iceberg://")
        self.name = remote.without_secrets(self._address)
        if (wanted := self._request.selection) and (wanted.start or wanted.stop or wanted.sample):
            raise DataError(
                f"{address}: a slice or a sample needs the records counted, and a stream's are not.\n"
                "Remove it, and set the run's length with training.train_samples."
            )

    @cached_property
    def table(self) -> "IcebergSnapshot":
        return iceberg_table(self._address)

    def pin(self, config: DataConfig) -> Pin:
        """List the files. Of their content, only the start of one or two is read."""
        if self.is_table:
            asked = digest(self.table.identity())  # The snapshot and the filter decide a file's rows.
            files = [File(path, size, asked, path) for path, size in self.table.data_files().items()]
            return Pin(self.table.name, asked, files, {})
        files, left_out = self._local(config) if self.is_local else self.retrying(self.name, self._remote)
        files = [file for file in files if file.size]
        kinds = {one: [file for file in files if suffix_of(file.name) == one] for one in _JSON_SUFFIXES}
        by_line = [one for one, some in kinds.items() if some and _is_by_line(*self._sniff(some)[:2])]
        packed = [file for file in files if is_compressed(file.name)]
        place = str(Path(self._address).expanduser().absolute()) if self.is_local else self.name.rstrip("/")
        asked = digest([place, repr(self._request.selection)])
        pin = Pin(self.name, asked, files, left_out, by_line, self._sniff(packed)[2] if packed else 1.0)
        for file in () if self.is_local else files:
            if not (is_parquet(file) or suffix_of(file.name) in by_line):
                raise DataError(
                    f"{file.name} is neither Parquet nor JSON Lines, and only those are streamed from afar.\n"
                    "Convert it, download it, or remove data.streaming."
                )
        return pin

    @contextmanager
    def open(self, file: File) -> Iterator[IO[bytes]]:
        if self.is_table:
            raw: Any = self.table.open(file.path)
        elif self.is_local:
            raw = io.FileIO(file.path)
        else:
            raw = self._system.open(file.path, cache_type="none", size=file.size)
        with raw:
            yield (
                raw
                if self.is_table
                else io.BufferedReader(raw, _BLOCK * (4 if is_compressed(file.name) else 1))
            )

    def check(self, file: File) -> None:
        """Raise if the file is no longer the one that was listed."""
        if not file.path:
            raise _changed(file, "is gone")
        if self.is_table or not file.version:  # A commit's files never change, nor do a snapshot's.
            return
        try:
            if self.is_local:
                now = _stamp(Path(file.path))
            else:
                self._system.invalidate_cache()
                info, key = _lower(self._system.info(file.path)), file.version.partition("=")[0]
                now = info["size"], f"{key}={info[key]}" if info.get(key) else file.version
        except FileNotFoundError:
            if self.is_local:  # From afar, fsspec says the same of a connection that was dropped.
                raise _changed(file, "is gone") from None
            raise
        if now != (file.size, file.version):
            raise _changed(file)

    def retrying(self, name: str, read: Callable[[], T], progress: Callable[[], object] | None = None) -> T:
        """Call `read` until it succeeds. It fails for good if `progress` stays the same through all tries.

        Without `progress`, the source is being opened, and a wrong address is given up on soon.
        """
        pauses, reached = iter(list[float]()), object()
        while True:
            try:
                return read()
            except DataError:
                raise
            except Exception as error:  # each file system has its own
                if reached != (reached := progress and progress()):
                    is_brief = self.is_local or (progress is None and isinstance(error, _NO_SUCH_SOURCE))
                    pauses = iter(_LOCAL_PAUSES if is_brief else _PAUSES)
                if (pause := next(pauses, None)) is None:
                    cause = first_line(error, named=True).replace(self._address, self.name)
                    raise DataError(
                        f"{name} cannot be read, in several tries ({cause}).\n"
                        "Check that it is whole, and your access to it."
                    ) from None
                time.sleep(pause)

    @cached_property
    def _system(self) -> Any:
        return remote.file_system(self._address)[0]

    def _local(self, config: DataConfig) -> tuple[list[File], dict[str, list[str]]]:
        with locate(self._given) as found:
            refuse_stray_text(found, config)
        if not (parts := [part for part in found.parts if isinstance(part, DataFile)]):
            raise DataError(f"{found.name} is in memory already.\nRemove data.streaming.")
        return [
            File(str(Path(part.name).absolute()), *_stamp(part.path), str(part.path.absolute()))
            for part in parts
        ], found.left_out

    def _remote(self) -> tuple[list[File], dict[str, list[str]]]:
        self._system.invalidate_cache()
        listing, files = remote.list_files(self._address, self._request), []
        for name, path in listing.files.items():
            info = _lower(listing.infos[path])
            if info.get("size") is None:
                raise DataError(f"{name}: the server states no size.\nDownload it, or remove data.streaming.")
            keys = (
                () if remote.is_at_a_commit(self._address) else (*remote.VERSIONS, "last-modified", "blob_id")
            )
            version = next((f"{key}={info[key]}" for key in keys if info.get(key)), "")
            files.append(File(name, int(info["size"]), version, path))
        return files, listing.left_out

    def _sniff(self, files: list[File]) -> tuple[File, bytes, float]:
        """Return the largest file, its first bytes, and the ratio by which they unpacked."""
        file = max(files, key=lambda file: file.size)

        def read() -> tuple[File, bytes, float]:
            with self.open(file) as stored:
                stream = decompressing(stored)
                start = stream.read(_SNIFFED if stream is stored else 8 * _SNIFFED)
                return file, start, len(start) / max(stored.tell(), 1) or 1.0

        return self.retrying(file.name, read)


def is_parquet(file: File) -> bool:
    return suffix_of(file.name) in _PARQUET_SUFFIXES and not is_compressed(file.name)


def _is_by_line(file: File, start: bytes) -> bool:
    text = start.decode("utf-8-sig", "replace").strip()
    if "\0" in text or not text.startswith(("{", "[")) or ("\r" in text and "\n" not in text):
        return False
    # One line may also be an object that wraps all records.
    return has_one_record_a_line(text) and ("\n" in text or suffix_of(file.name) != ".json")


def _stamp(path: Path) -> tuple[int, str]:
    status = path.stat()
    return status.st_size, str(status.st_mtime_ns)


def _lower(info: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lower(): value for key, value in info.items()}


def _changed(file: File, how: str = "has changed") -> DataError:
    return DataError(f"{file.name} {how} since the run began.\n{_GO_ON}")
