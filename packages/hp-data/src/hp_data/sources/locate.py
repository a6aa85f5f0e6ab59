"""Finds the files or the table behind an address."""

import glob
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from hp_data.errors import DataError
from hp_data.schema import Origin
from hp_data.sources import remote, saved
from hp_data.sources.archives import ARCHIVE_SUFFIXES, unpacked
from hp_data.sources.files import SUFFIXES, DataFile, suffix_of
from hp_data.sources.folders import Listing, choose, files_in, natural_key, outside_runs
from hp_data.sources.rows import ReadOptions, Row
from hp_data.sources.selection import DEFAULT_SUBSET, FileRequest, Selection, is_training, split_address

if TYPE_CHECKING:
    from hp_data.sources.iceberg import IcebergSnapshot

_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@[\w.-]+)?")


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
    selection: Selection | None = None


def pin_source(address: str) -> str:
    """Return an address that stays on the present data: an Iceberg snapshot, or a commit on the Hub."""
    if (address := _with_scheme(address)).startswith("hf://"):
        place = split_address(address)[0]
        return remote.pinned_to_commit(place) + address.removeprefix(place)
    return iceberg_table(address).pinned if address.startswith("iceberg://") else address


def request_for(address: str, *, evaluation: bool, old_rules: bool) -> tuple[str, FileRequest]:
    """Return an address with its scheme and without its selection, and what is wanted of its files."""
    address, wanted = _with_scheme(address.removeprefix("file://")), None
    if address.startswith("hf://") or not ("://" in address or Path(address).exists()):
        address, wanted = split_address(address)
    if wanted and wanted.split:
        evaluation = is_training(wanted.split) is False
    return address, FileRequest(evaluation, wanted, old_rules)


@contextmanager
def locate(
    address: str | LocatedSource, *, evaluation: bool = False, old_rules: bool = False
) -> Iterator[LocatedSource]:
    """Find the parts of a source, in order. Remote files are fetched, and last as long as the context.

    `old_rules` is that of `DataConfig`.
    """
    if isinstance(address, LocatedSource):
        yield address
        return
    if address.startswith("iceberg://"):
        yield LocatedSource(address, [iceberg_table(address)], {}, evaluation)
        return
    address, request = request_for(address, evaluation=evaluation, old_rules=old_rules)
    evaluation, wanted = request.evaluation, request.selection
    if "://" not in address:
        yield _local(address, request)
        return
    with tempfile.TemporaryDirectory(prefix="hp-data-") as scratch:
        fetched = remote.fetch(address, Path(scratch), request)
        found = LocatedSource(fetched.name, [], fetched.left_out, evaluation, fetched.is_folder, wanted)
        files = [DataFile(shown, Path(local)) for shown, local in fetched.files.items()]
        yield _with_files(found, files, request)


def looks_like_address(text: str) -> bool:
    """Return whether a string that may also be a prompt names data. A mistyped file name still does."""
    if text.startswith(("hf://", "iceberg://", "file://")) or os.path.lexists(os.path.expanduser(text)):  # noqa: PTH111
        return True
    is_hub_id = _HUB_ID.fullmatch(text.partition("?")[0]) and any(map(str.isalpha, text))  # and no fraction
    return bool(is_hub_id) or (len(text.split()) == 1 and _names_a_file(text))


def _names_a_file(address: str) -> bool:
    return suffix_of(address) in (*SUFFIXES, *ARCHIVE_SUFFIXES, saved.SUFFIX)


def _with_scheme(address: str) -> str:
    """Spell out a Hub id, which is `owner/name` where no folder `owner` exists and `name` is no file's."""
    place, _, query = address.partition("?")
    found = _HUB_ID.fullmatch(place)
    if not found or _names_a_file(place) or Path(found[1]).exists():
        return address
    if not query or re.fullmatch("sample=[^&]*", query):
        query = f"subset={DEFAULT_SUBSET}&{query}".removesuffix("&")
    return f"hf://datasets/{place}?{query}"


def iceberg_table(address: str) -> "IcebergSnapshot":
    try:
        from hp_data.sources.iceberg import IcebergSnapshot
    except ImportError:
        raise DataError(f"{address} needs pyiceberg.\nInstall the extra: hp-data[iceberg].") from None
    return IcebergSnapshot(address)


def _local(address: str, request: FileRequest) -> LocatedSource:
    path, left_out = Path(address).expanduser(), dict[str, list[str]]()
    if path.suffix == saved.SUFFIX:
        records = saved.SavedRecords(path)
        return LocatedSource(records.origin.file, [records], {}, request.evaluation)
    if path.is_dir():
        chosen, left_out = _choose_in(path, address, request)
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
        hub = ""
        if named := re.fullmatch(r"([\w-]+/[\w-]+)([/:, ][\w:/, \[\]%-]+)?", address):
            rest = "?subset=SUBSET&split=SPLIT" if named[2] else ""
            hub = f" A data set on the Hub is 'hf://datasets/{named[1]}{rest}'."
        raise DataError(
            f"{address}: no such file or folder.\nCheck the path; it starts from {Path.cwd()}.{hub}"
        )
    found = LocatedSource(address, [], left_out, request.evaluation, path.is_dir(), request.selection)
    return _with_files(found, [DataFile(str(file), file) for file in files], request)


def _choose_in(folder: Path, name: str, request: FileRequest) -> Listing:
    return choose(name, files_in(folder), lambda file: (folder / file).read_bytes(), request)


def _with_files(found: LocatedSource, files: list[DataFile], request: FileRequest) -> LocatedSource:
    """Add files to a source. An archive counts as a folder."""
    wanted = None if found.is_folder else found.selection  # A folder's selection has chosen these files.
    in_archive = request._replace(selection=None if request.old_rules else wanted)
    for file in files:
        if folder := unpacked(file.path, file.name):
            chosen, left_out = _choose_in(folder, file.name, in_archive)
            found.parts.extend(DataFile(f"{file.name}/{name}", folder / name) for name in chosen)
            for reason, names in left_out.items():
                found.left_out.setdefault(reason, []).extend(names)
            found = found._replace(is_folder=True)
        elif wanted and (wanted.subset or wanted.split not in (None, "train")):
            raise DataError(
                f"{found.name} names files, whose one split is train.\nName their folder, or remove the rest."
            )
        else:
            found.parts.append(file)
    return found
