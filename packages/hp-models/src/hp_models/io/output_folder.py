"""Replaces what was written to a folder before, and leaves every other file in it where it is."""

import functools
import itertools
import json
import os
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from hp_base import write_atomically
from hp_models.errors import ModelError
from hp_models.io.file_names import CARD, stays_inside

Checksums = dict[str, list[int]]  # each file's size and CRC-32, by its path inside the folder

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Nothing loads a folder without its config, so that is absent while the other files are of two exports.
_CONFIGS = ("config.json", "adapter_config.json", "mtp_config.json")
_LARGE = 1 << 26  # A file of so many bytes is read once for its checksum, unless its time changes.


class OutputFolder:
    """A folder that is written as a whole, again and again, and in which its owner may keep other files.

    The file `manifest` lists what was written, by checksum, so it holds for a copy too. Only those files
    are replaced or deleted, and any other that is in the way raises ModelError. Until there is a manifest,
    `assumed` stands for it if given: the earlier files are then those with a new file's name or with one of
    these names. Weights among them are replaced, and any other that would be lost is kept as `NAME.orig`.
    A README.md is never in the way: one that its owner wrote or edited stays, and the new one is dropped.
    """

    def __init__(
        self, path: Path, manifest: Path | None = None, *, assumed: Collection[str] | None = None
    ) -> None:
        self.path, self._assumed = path.resolve(), assumed
        self._manifest = manifest and manifest.parent.resolve() / manifest.name
        # The draft is inside a folder that exists, since that may be a mount point.
        self.draft = (self.path if self.path.is_dir() else self.path.parent) / f".{self.path.name}.draft"

    def check(self, names: Iterable[str] = ()) -> None:
        """Refuse a folder in which another's file has one of these names, or one that the manifest lists."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise ModelError(f"{self.path} is a file.\nMove it away, or give the path of a folder.")
        names = {name for name in (*names, *self.listed()) if not _is_card(name)}
        if _INDEX in names:  # transformers would load that in place of the shards.
            names.add(_WEIGHTS)
        parents = {str(parent) for name in names for parent in PurePosixPath(name).parents}
        taken = names | {parent for parent in parents if not (self.path / parent).is_dir()}
        own = self._own_files(names)
        if others := sorted(n for n in taken if n not in own and os.path.lexists(self.path / n)):
            listed = ", ".join(others[:8]) + (" and more" if len(others) > 8 else "")
            raise ModelError(
                f"{self.path} holds files that would be overwritten, and that hp did not write or that have "
                f"changed since: {listed}.\nMove them away, or the whole folder."
            )

    def listed(self) -> set[str]:
        """Return the names in the manifest."""
        return set(itertools.chain(*self._read_manifest().values()))

    def holds_anothers(self, name: str) -> bool:
        """Return whether a file of this name is there, other than as the manifest lists it."""
        sums = self._checksums([name]).get(name)
        is_own = sums and any(sums == one.get(name) for one in self._read_manifest().values())
        return os.path.lexists(self.path / name) and not is_own

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty draft folder, whose files take their places if the block ends without an error."""
        try:
            yield self.begin()
            self.commit()
        finally:
            self.discard()

    def begin(self) -> Path:
        """Return an empty draft folder."""
        self.recover()
        self.discard()
        self.draft.mkdir(parents=True)
        return self.draft

    def commit(self) -> None:
        """Put the draft's files in their places, and delete the earlier ones that have no successor."""
        draft = self.draft
        self._drop_unwanted_cards()
        files = {file.relative_to(draft).as_posix(): file for file in draft.rglob("*") if file.is_file()}
        for file in files.values():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        self.check(files)
        new = {name: _checksum(file) for name, file in files.items()}
        if draft.parent != self.path:
            inside = self._manifest and self._manifest.parent == self.path
            self._write_manifest({"files": new}, draft if inside else None)
            draft.rename(self.path)
            return
        old = self._own_files(new)
        for name in () if self._read_manifest() else old:
            if old[name] != new.get(name) and not name.endswith((".safetensors", _INDEX)):
                _keep_copy(self.path / name)
        self._write_manifest({"files": old, "next": new})
        self._replace(old, new)

    def discard(self) -> None:
        """Remove the draft, unless its commit has begun."""
        if "next" not in self._read_manifest():
            for place in (self.path.parent, self.path):
                shutil.rmtree(place / self.draft.name, ignore_errors=True)

    def recover(self) -> None:
        """Complete a commit that a kill has cut short."""
        if new := self._read_manifest().get("next"):
            self.check()
            self._drop_unwanted_cards()
            self._replace(self._own_files(()), new)

    def _drop_unwanted_cards(self) -> None:
        for card in list(self.draft.rglob(CARD)):
            if self.holds_anothers(card.relative_to(self.draft).as_posix()):
                card.unlink()

    def _replace(self, old: Checksums, new: Checksums) -> None:
        draft, path = self.draft, self.path
        waiting = [name for name in new if (draft / name).is_file()]
        configs = [name for name in waiting if PurePosixPath(name).name in _CONFIGS]
        # Where only one file changes that a loader reads, its rename is the whole commit.
        if sum(old.get(name) != new.get(name) for name in old | new if not _is_card(name)) > 1:
            for name in configs:
                (path / name).unlink(missing_ok=True)
        for name in old.keys() - new.keys():
            (path / name).unlink()
            for parent in PurePosixPath(name).parents[:-1]:
                with suppress(OSError):  # It holds other files.
                    (path / parent).rmdir()
        for name in sorted(waiting, key=configs.__contains__):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(path / name)
        self._write_manifest({"files": new})
        shutil.rmtree(draft, ignore_errors=True)

    def _own_files(self, names: Collection[str]) -> Checksums:
        """Return the files that may be replaced by a commit of `names`."""
        lists = self._read_manifest().values()
        if lists or self._assumed is None:
            found = self._checksums(itertools.chain(*lists))
            return {name: sums for name, sums in found.items() if any(sums == one.get(name) for one in lists)}
        shards: Iterable[str] = ()
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            shards = json.loads((self.path / _INDEX).read_bytes())["weight_map"].values()
        weights = (_WEIGHTS, _INDEX, *shards) if {_WEIGHTS, _INDEX} & set(names) else ()
        return self._checksums({*names, *self._assumed, *weights})

    def _checksums(self, names: Iterable[str]) -> Checksums:
        files = {name: self.path / name for name in names if stays_inside(name)}
        return {name: _checksum(file) for name, file in files.items() if file.is_file()}

    def _read_manifest(self) -> dict[str, Checksums]:
        """Return the `files` that were written, and during a commit the `next` ones."""
        try:
            content = json.loads(self._manifest.read_bytes()) if self._manifest else {}
            lists = {key: dict(content[key]) for key in ("files", "next") if key in content}
        except (OSError, ValueError, TypeError):
            return {}
        return {key: {name: one[name] for name in one if stays_inside(name)} for key, one in lists.items()}

    def _write_manifest(self, lists: dict[str, Checksums], folder: Path | None = None) -> None:
        if self._manifest is None:
            return
        file = (folder or self._manifest.parent) / self._manifest.name
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps({"format_version": 1} | lists, sort_keys=True))


def _is_card(name: str) -> bool:
    return PurePosixPath(name).name == CARD


def _keep_copy(file: Path) -> None:
    """Copy a file to `NAME.orig`, or to a numbered name where that is taken."""
    names = (file.with_name(f"{file.name}.orig{number or ''}") for number in itertools.count())
    shutil.copy(file, next(name for name in names if not os.path.lexists(name)))


def _checksum(file: Path) -> list[int]:
    status = file.stat()
    if status.st_size < _LARGE:
        return [status.st_size, zlib.crc32(file.read_bytes())]
    return [status.st_size, _large_crc(file, status.st_ino, status.st_size, status.st_mtime_ns)]


@functools.lru_cache(4096)
def _large_crc(file: Path, *_state: int) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(_LARGE):
            crc = zlib.crc32(block, crc)
    return crc
