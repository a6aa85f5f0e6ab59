"""What a run needs of its folder: to be alone in it, that all ranks see it, room, and a sound start."""

import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from hp_mesh import MeshContext, World
from hp_trainer import checksums
from hp_trainer.errors import InputError
from hp_trainer.run_folder import Checkpoint, RunFolder, refuse_newer_format

_GB = 2**30
_PATIENCE = (
    3.0  # seconds: the ranks of a killed launcher take a moment to go, and a network disk to show a file
)


class Lock:
    """The system's own, so it goes with its process."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.expanduser() / ".lock"
        self._file: BinaryIO | None = None

    def take(self, *, create: bool) -> None:
        if self._file or not (create or self._path.exists()):
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file, until = self._path.open("ab"), time.monotonic() + _PATIENCE
        while not _locks(self._file):
            if time.monotonic() > until:
                raise InputError(
                    f"{self._path.parent} is in use by a run that is still going.\n"
                    "Wait for it, or give another --out."
                )
            time.sleep(0.1)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _locks(file: BinaryIO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # a file system without locks
        pass
    return True


def find_start(folder: RunFolder, resume: str, mesh: MeshContext) -> tuple[Checkpoint | None, dict[int, str]]:
    """The checkpoint to go on from, and what is wrong with each newer one. Changes nothing."""
    _check_shared(folder, mesh)
    sound, damaged = None, {}
    for step in reversed(mesh.on_first_rank(folder.steps)):
        refuse_newer_format(folder.checkpoint(step))
        if not (fault := checksums.damage(folder.checkpoint(step), mesh)):
            sound = step
            break
        damaged[step] = fault
    if damaged and sound is None:
        listed = "".join(f"  {folder.checkpoint(step).name}: {fault}\n" for step, fault in damaged.items())
        raise InputError(
            f"every checkpoint in {folder.path} is damaged:\n"
            f"{listed}Restore one, or start afresh with another --out."
        )
    start = mesh.on_first_rank(lambda: folder.starting_point(resume, sound))
    if start and sound is None:
        checksums.require_sound(start.path, mesh)
    return start, damaged


def check_room(folder: RunFolder, checkpoint: int, export: int, keep: int) -> str | None:
    """Sizes are in bytes. Refuses what cannot end well, and returns a caution about what may not."""
    # What a kill has left half written is about to be removed.
    drafts = (
        file for pattern in (".*.draft/*", "checkpoints/.*.draft/*") for file in folder.path.glob(pattern)
    )
    free = shutil.disk_usage(folder.nearest()).free + sum(file.stat().st_size for file in drafts)
    least, most = checkpoint + export, max(keep + 1 - len(folder.steps()), 1) * checkpoint + export
    if free < least:
        raise InputError(
            f"{folder.path} has {free / _GB:,.2f} GB free, and a checkpoint and the export need "
            f"{least / _GB:,.2f} GB.\n"
            "Make room, give another --out, or train fewer weights with lora.rank=16."
        )
    return (
        f"{folder.path} has {free / _GB:,.2f} GB free, and checkpoint.keep={keep} may need {most / _GB:,.2f}"
        if free < most
        else None
    )


def _check_shared(folder: RunFolder, mesh: MeshContext) -> None:
    if World.current().local_size == mesh.size:
        return

    def leave_mark() -> Path | None:
        with suppress(OSError):  # refused later, with its own words
            return Path(tempfile.mkdtemp(prefix=".hp-shared-", dir=folder.nearest()))
        return None

    if (mark := mesh.on_first_rank(leave_mark)) is None:
        return
    until = time.monotonic() + _PATIENCE
    while not mark.exists() and time.monotonic() < until:
        time.sleep(0.1)
    # A relative path may mean another folder on each machine.
    seen = mesh.gather_objects(mark.exists() and mark.parent.samefile(folder.nearest()))
    mesh.on_first_rank(mark.rmdir)
    if not all(seen):
        raise InputError(
            f"rank {seen.index(False)} does not see the {folder.path} that rank 0 sees.\n"
            "Put output_dir on storage that all machines share."
        )
