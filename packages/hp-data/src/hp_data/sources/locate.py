"""Finds the files or the table behind an address."""

import glob
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hp_data.errors import DataError
from hp_data.schema.records import Origin
from hp_data.sources import remote, saved
from hp_data.sources.copies import unpacked
from hp_data.sources.files import DataFile
from hp_data.sources.folders import Chosen, choose, files_in, natural_key, outside_runs
from hp_data.sources.rows import ReadOptions, Row

if TYPE_CHECKING:
    from hp_data.sources.iceberg import IcebergSnapshot


class Part(Protocol):
    """One file or table of a source."""

    @property
    def origin(self) -> Origin:
        """The place of the part itself, to which a row adds its line and number."""

    def identity(self) -> str:
        """Return a string that changes whenever the rows do."""

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        """Yield the rows in order."""


class LocatedSource(NamedTuple):
    """What an address leads to."""

    name: str  # what messages call the source
    parts: list[Part]
    left_out: dict[str, list[str]]  # a folder's other files, by the reason
    evaluation: bool  # whether the held-out split is the one to read
    is_folder: bool = False  # or an archive: hp chose the files, and the user did not


def pin_source(address: str) -> str:
    """Return an address that stays on the present data: an Iceberg snapshot, or a commit on the Hub."""
    if address.startswith("hf://"):
        return remote.pinned_to_commit(address)
    return _iceberg(address).pinned if address.startswith("iceberg://") else address


@contextmanager
def locate(address: str, *, evaluation: bool = False) -> Iterator[LocatedSource]:
    """Find the parts of a source, in order. Remote files are fetched, and last as long as the context."""
    if address.startswith("iceberg://"):
        yield LocatedSource(address, [_iceberg(address)], {}, evaluation)
    elif "://" in address and not address.startswith("file://"):
        with tempfile.TemporaryDirectory(prefix="hp-data-") as scratch:
            name, fetched, left_out, is_folder = remote.fetch(address, Path(scratch), evaluation=evaluation)
            files = [DataFile(shown, Path(local)) for shown, local in fetched.items()]
            yield _with_files(LocatedSource(name, [], left_out, evaluation, is_folder), files)
    else:
        yield _local(address.removeprefix("file://"), evaluation)


def _iceberg(address: str) -> "IcebergSnapshot":
    try:
        from hp_data.sources.iceberg import IcebergSnapshot
    except ImportError:
        raise DataError(f"{address} needs pyiceberg.\nInstall the extra: hp-data[iceberg].") from None
    return IcebergSnapshot(address)


def _local(address: str, evaluation: bool) -> LocatedSource:
    path, left_out = Path(address).expanduser(), dict[str, list[str]]()
    if path.suffix == saved.SUFFIX:
        records = saved.SavedRecords(path)
        return LocatedSource(records.origin.file, [records], {}, evaluation)
    if path.is_dir():
        chosen, left_out = _choose_in(path, address, evaluation)
        files = [path / name for name in chosen]
    elif path.is_file():
        files = [path]
    elif path.exists():
        raise DataError(
            f"{address} is a pipe or a device, and data is read more than once.\nSave it to a file."
        )
    else:
        matches = sorted(glob.glob(str(path), recursive=True), key=natural_key)  # noqa: PTH207
        start = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
        files = outside_runs([file for file in map(Path, matches) if file.is_file()], start)
    if not files:
        hub = (
            f" A data set on the Hub is hf://datasets/{address}."
            if re.fullmatch(r"[\w-]+/[\w-]+", address)
            else ""
        )
        raise DataError(
            f"{address}: no such file or folder.\nCheck the path; it starts from {Path.cwd()}.{hub}"
        )
    found = LocatedSource(address, [], left_out, evaluation, path.is_dir())
    return _with_files(found, [DataFile(str(file), file) for file in files])


def _choose_in(folder: Path, name: str, evaluation: bool) -> Chosen:
    return choose(name, files_in(folder), lambda file: (folder / file).read_bytes(), evaluation=evaluation)


def _with_files(found: LocatedSource, files: list[DataFile]) -> LocatedSource:
    """Add files to a source. An archive counts as a folder."""
    for file in files:
        if folder := unpacked(file.path, file.name):
            chosen, left_out = _choose_in(folder, file.name, found.evaluation)
            found.parts.extend(DataFile(f"{file.name}/{name}", folder / name) for name in chosen)
            for reason, names in left_out.items():
                found.left_out.setdefault(reason, []).extend(names)
            found = found._replace(is_folder=True)
        else:
            found.parts.append(file)
    return found
