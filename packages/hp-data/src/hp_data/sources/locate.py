"""Finds the files or the table behind an address."""

import glob
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple, Protocol

import fsspec

from hp_data.errors import DataError
from hp_data.schema.records import Origin
from hp_data.sources import saved
from hp_data.sources.files import SUFFIXES, DataFile, suffix_of
from hp_data.sources.rows import Row
from hp_data.wording import first_line

if TYPE_CHECKING:
    from hp_data.sources.iceberg import IcebergSnapshot

_NOT_DATA = {
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "license.txt",
    "readme.txt",
}
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


class Part(Protocol):
    """One file or table of a source."""

    @property
    def origin(self) -> Origin:
        """The place of the part itself, to which a row adds its line and number."""

    def identity(self) -> str:
        """Return a string that changes whenever the rows do."""

    def rows(self, known_columns: Collection[str]) -> Iterator[Row]:
        """Yield the rows in order. `known_columns` helps to find a table's header."""


class LocatedSource(NamedTuple):
    """What an address leads to."""

    name: str  # what messages call the source
    parts: list[Part]
    left_out: list[str]  # a folder's files of another split


def pin_source(address: str) -> str:
    """Return an address that stays on the present data. Only an Iceberg table's changes, by its snapshot."""
    return _iceberg(address).pinned if address.startswith("iceberg://") else address


@contextmanager
def locate(address: str, *, evaluation: bool = False) -> Iterator[LocatedSource]:
    """Find the parts of a source, in order. Remote files are fetched, and last as long as the context."""
    if address.startswith("iceberg://"):
        yield LocatedSource(address, [_iceberg(address)], [])
    elif "://" in address:
        with tempfile.TemporaryDirectory(prefix="hp-data-") as scratch:
            yield _remote(address, Path(scratch), evaluation)
    else:
        yield _local(address, evaluation)


def _iceberg(address: str) -> "IcebergSnapshot":
    try:
        from hp_data.sources.iceberg import IcebergSnapshot
    except ImportError:
        raise DataError(f"{address} needs pyiceberg.\nInstall the extra: hp-data[iceberg].") from None
    return IcebergSnapshot(address)


def _local(address: str, evaluation: bool) -> LocatedSource:
    path, left_out = Path(address).expanduser(), list[str]()
    if path.suffix == saved.SUFFIX:
        records = saved.SavedRecords(path)
        return LocatedSource(records.origin.file, [records], [])
    if path.is_dir():
        inside = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        chosen, left_out = _data_files(address, inside, evaluation)
        files = [path / name for name in chosen]
    elif path.is_file():
        files = [path]
    elif path.exists():
        raise DataError(
            f"{address} is a pipe or a device, and data is read more than once.\nSave it to a file."
        )
    else:
        matches = sorted(glob.glob(str(path), recursive=True), key=_natural_key)  # noqa: PTH207
        files = [file for file in map(Path, matches) if file.is_file()]
    if not files:
        hub = (
            f" A data set on the Hub is hf://datasets/{address}."
            if re.fullmatch(r"[\w-]+/[\w-]+", address)
            else ""
        )
        raise DataError(
            f"{address}: no such file or folder.\nCheck the path; it starts from {Path.cwd()}.{hub}"
        )
    return LocatedSource(address, [DataFile(str(file), file) for file in files], left_out)


def _remote(address: str, scratch: Path, evaluation: bool) -> LocatedSource:
    on_hub, on_web = address.startswith("hf://"), address.startswith(("http://", "https://"))
    if on_hub and not address.startswith("hf://datasets/"):
        address = address.replace("hf://", "hf://datasets/", 1)
    # A URL may hold a password or a signature, which no message should.
    shown = re.sub(r"//[^/]*@", "//", address.partition("?")[0] if on_web else address)
    try:
        system, root = fsspec.url_to_fs(address, **({"client_kwargs": {"trust_env": True}} if on_web else {}))
        paths, left_out = [root], list[str]()
        if not on_web and glob.has_magic(root):
            paths = sorted(filter(system.isfile, system.glob(root)), key=_natural_key)
        elif not on_web and system.isdir(root):
            root = root.rstrip("/") + "/"
            chosen, left_out = _data_files(
                shown, [p.removeprefix(root) for p in system.find(root)], evaluation
            )
            paths = [root + name for name in chosen]
            subsets = sorted({str(PurePosixPath(path).parent) for path in paths})
            if on_hub and len(subsets) > 1:
                raise DataError(
                    f"{shown} has several subsets.\nName one: " + ", ".join(f"hf://{s}" for s in subsets)
                )
        if not paths:
            raise FileNotFoundError("no file matches")
        parts: list[Part] = []
        for index, path in enumerate(paths):
            if on_hub:
                local = _from_hub(system, path)
            else:
                system.get_file(path, str(local := scratch / str(index)))
            parts.append(DataFile(shown if path == root else system.unstrip_protocol(path), local))
        return LocatedSource(shown, parts, left_out)
    except DataError:
        raise
    except Exception as error:  # each file system has its own
        cause = f"{type(error).__name__}: {first_line(error)}".replace(address, shown)
        raise DataError(
            f"{shown} cannot be fetched ({cause}).\nCheck the address, and your access to it."
        ) from None


def _from_hub(system: fsspec.AbstractFileSystem, path: str) -> Path:
    """Download a file into the Hub's cache, so that a second start fetches nothing."""
    from huggingface_hub import hf_hub_download

    file = system.resolve_path(path)
    return Path(hf_hub_download(file.repo_id, file.path_in_repo, repo_type="dataset", revision=file.revision))


def _data_files(folder: str, names: list[str], evaluation: bool) -> tuple[list[str], list[str]]:
    """Return a folder's data files, and those left out because they are named for the other split."""
    files = [
        name
        for name in sorted(names, key=_natural_key)
        if suffix_of(name) in SUFFIXES
        and PurePosixPath(name).name.lower() not in _NOT_DATA
        and not any(part.startswith((".", "__")) for part in name.split("/"))
    ]
    if not files:
        raise DataError(f"{folder} holds no data files.\nThey end in {', '.join(SUFFIXES)}, or that and .gz.")
    splits = {name: set(_SPLIT.findall(name.lower())) for name in files}
    train = {name for name in files if "train" in splits[name]}
    held_out = {name for name in files if splits[name]} - train
    if not train or not held_out:
        return files, []
    wanted = held_out if evaluation else set(files) - held_out
    return [name for name in files if name in wanted], [name for name in files if name not in wanted]


def _natural_key(name: str) -> list[int | str]:
    """Return a sort key that puts part2 before part10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", name))]
