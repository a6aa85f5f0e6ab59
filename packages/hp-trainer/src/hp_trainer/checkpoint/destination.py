"""The folders that a Trainer saves and exports to. It replaces only files that it wrote itself."""

import json
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from hp_trainer.checkpoint import checksums
from hp_trainer.checkpoint.durable import read_versioned, sync, write_versioned
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.errors import InputError

_MANIFEST = ".hp_export.json"


def check_checkpoint_folder(folder: Path) -> None:
    """Refuse a folder that holds anything but a checkpoint from `Trainer.save`."""

    def ours() -> Collection[str]:
        standalone = Checkpoint.read(folder).standalone
        return {checksums.FILE, *json.loads((folder / checksums.FILE).read_bytes())} if standalone else ()

    _refuse_other_files(folder, ours)


def check_export_folder(folder: Path) -> None:
    """Refuse a folder that holds anything but the unchanged files of an earlier `Trainer.export`."""

    def ours() -> Collection[str]:
        written = read_versioned(folder / _MANIFEST)["files"]
        return {_MANIFEST, *(name for name, stamp in _stamps(folder).items() if written.get(name) == stamp)}

    _refuse_other_files(folder, ours)


def write_manifest(folder: Path) -> None:
    """List an export's files in it, so that a later export can tell them from the user's."""
    write_versioned(folder / _MANIFEST, {"files": _stamps(folder)})


def replace_folder(draft: Path, folder: Path) -> None:
    """Give a draft its name. What was there goes only once the draft is in its place."""
    old = folder.with_name(f".{folder.name}.old")
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    draft.rename(folder)
    sync(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def _stamps(folder: Path) -> dict[str, list[int]]:
    """Return each file's size and time of change, by its path inside the folder."""
    files = {path: path.lstat() for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}
    return {path.relative_to(folder).as_posix(): [s.st_size, s.st_mtime_ns] for path, s in files.items()}


def _refuse_other_files(folder: Path, ours: Callable[[], Collection[str]]) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file.\nGive the path of a folder.")
    if Path.cwd().is_relative_to(folder):
        raise InputError(
            f"{folder} holds the working directory, and would be replaced.\nGive a folder inside it."
        )
    others = set(_stamps(folder))
    with suppress(InputError, OSError, ValueError, KeyError):  # Then none of the files is known to be ours.
        others -= set(ours())
    if others:
        raise InputError(
            f"{folder} holds {min(others)}, which this call would delete and no earlier one left there.\n"
            "Give a new or empty folder, or move that file away."
        )
