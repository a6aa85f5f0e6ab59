"""Which checkpoint a run goes on from, when it starts and after a rollback."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from hp_base import InputError
from hp_mesh import MeshContext, World
from hp_trainer.checkpoint import checksums
from hp_trainer.checkpoint.state import Checkpoint, refuse_newer_format
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.ownership import is_foreign

_OURS = (
    *("run.json", "metrics.jsonl", "report.html", "held_out.jsonl", "sweep.json"),
    *("checkpoints", "model", "adapter", "mtp", "exports", "tensorboard"),
)
_PATIENCE_SECONDS = 3.0  # A network disk takes a moment to show a new file.


def find_start(folder: RunFolder, resume: str, mesh: MeshContext) -> tuple[Checkpoint | None, dict[int, str]]:
    """Return the checkpoint to go on from, and what is wrong with each newer one. This changes nothing."""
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
    start = mesh.on_first_rank(lambda: _starting_point(folder, resume, sound))
    if start and sound is None:
        checksums.require_sound(start.path, mesh)
    if start and start.standalone:
        raise InputError(
            f"{start.path} is from Trainer.save, and has no place in a run's data.\n"
            "Load it with Trainer.load, export it, and train that model."
        )
    return start, damaged


def roll_back(folder: RunFolder, resume: str, offending: list[int], mesh: MeshContext) -> Checkpoint | None:
    """Remove the checkpoints from the first offending step on, and return the newest sound one left."""

    def forget() -> None:
        folder.remove([step for step in folder.steps() if step >= offending[0]])
        folder.note(
            rolled_back_over=[*folder.noted("rolled_back_over"), offending], saved=bool(folder.steps())
        )

    mesh.on_first_rank(forget)
    start, damaged = find_start(folder, "auto" if resume == "never" else resume, mesh)
    mesh.on_first_rank(lambda: folder.set_aside(damaged))
    return start


def _starting_point(folder: RunFolder, resume: str, sound: int | None) -> Checkpoint | None:
    """Return the checkpoint to start from, and refuse a folder where the run would overwrite others' files.

    `sound` is the newest step whose checkpoint is whole.
    """
    nearest = folder.nearest()
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written to.\nGive another --out.")
    used = [name for name in _OURS if os.path.lexists(folder.path / name)]
    if used and resume == "never":
        raise InputError(
            f"{folder.path} is in use, and checkpoint.resume=never.\nGive another --out, or remove it."
        )
    own = None if sound is None else Checkpoint.read(folder.checkpoint(sound))
    is_run = (folder.path / "run.json").exists() and not is_foreign(folder.path / "run.json")
    if own is None and used and (not is_run or (folder.noted("saved") and folder.model.is_dir())):
        raise InputError(
            f"{folder.path} holds {', '.join(used)}, and no checkpoint to go on from.\n"
            "Give another --out, so that nothing is overwritten."
        )
    if resume in ("auto", "never"):
        return own
    asked = Path(resume).expanduser().resolve()
    if own and (
        asked in (own.path.resolve(), folder.path.resolve()) or own.record.resumed_from == str(asked)
    ):
        return own
    if own:
        raise InputError(
            f"checkpoint.resume={resume}, but {folder.path} has its own run, at step {own.progress.step}.\n"
            "To branch off, give another --out. To go on, set checkpoint.resume=auto."
        )
    other = RunFolder(asked)
    path = other.checkpoint(other.steps()[-1]) if other.steps() else asked
    if not (path / "state.json").is_file():
        raise InputError(
            f"checkpoint.resume={resume} is no checkpoint.\nGive auto, never, a checkpoint or a run."
        )
    return Checkpoint.read(path)


def _check_shared(folder: RunFolder, mesh: MeshContext) -> None:
    """Refuse a folder that some machine does not see."""
    if World.current().local_size == mesh.size:
        return

    def leave_mark() -> Path | None:
        with suppress(OSError):  # Such a folder is refused later, with a better message.
            return Path(tempfile.mkdtemp(prefix=".hp-shared-", dir=folder.nearest()))
        return None

    if (mark := mesh.on_first_rank(leave_mark)) is None:
        return
    until = time.monotonic() + _PATIENCE_SECONDS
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
