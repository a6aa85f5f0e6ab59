"""A run's folder: what lies where, and which checkpoint a command goes on from."""

import itertools
import json
import os
import re
import shutil
import sys
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hp_trainer.errors import InputError

FORMAT_VERSION = 1
_NOTING = threading.Lock()  # a save in the background notes things too
_OURS = ("run.json", "metrics.jsonl", "checkpoints", "model", "adapter", "mtp", "exports", "tensorboard")


@dataclass(frozen=True)
class RunRecord:
    """What stays the same through a run. Each checkpoint holds it."""

    identity: dict[str, Any]
    today: str  # for templates that print the date
    model: str  # as it was asked for
    revision: str | None
    pinned_sources: dict[str, str]
    tokenizer_edits: dict[str, Any]
    resumed_from: str | None = None  # a checkpoint outside this folder
    untrained_tokens: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Progress:
    step: int = 0
    records: int = 0  # the cursor into the order
    tokens: int = 0
    best_eval_loss: float | None = None
    planned_steps: int = 0  # the run's length as it then stood
    skipped: int = 0  # steps without an update
    skipped_in_a_row: int = 0
    spikes_in_a_row: int = 0


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: RunRecord
    progress: Progress
    trained: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        state = _read_versioned(path / "state.json")
        try:
            return cls(path, RunRecord(**state["run"]), Progress(**state["progress"]), state["trained"])
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{path / 'state.json'} is damaged ({error}).\nMove that checkpoint away."
            ) from None

    def write_state(self, folder: Path) -> None:
        _write_versioned(
            folder / "state.json",
            {"progress": asdict(self.progress), "run": asdict(self.record), "trained": self.trained},
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.config, self.metrics, self.model = (
            self.path / name for name in ("config.yaml", "metrics.jsonl", "model")
        )

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06}"

    def nearest(self) -> Path:
        """Itself, or the first path above it that exists."""
        return next(path for path in (self.path.absolute(), *self.path.absolute().parents) if path.exists())

    def steps(self) -> list[int]:
        """Those with a checkpoint, oldest first."""
        names = (
            re.fullmatch(r"step_([0-9]{6,})", path.name) for path in self.path.glob("checkpoints/step_*")
        )
        return sorted(int(name[1]) for name in names if name)

    def starting_point(self, resume: str, sound: int | None) -> Checkpoint | None:
        """Changes nothing. Refuses a folder in which a run would overwrite what is not its own.

        `sound` is the newest step whose checkpoint is whole.
        """
        nearest = self.nearest()
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is not a folder that can be written to.\nGive another --out.")
        used = [name for name in _OURS if (self.path / name).exists()]
        if used and resume == "never":
            raise InputError(
                f"{self.path} is in use, and checkpoint.resume=never.\nGive another --out, or remove it."
            )
        own = None if sound is None else Checkpoint.read(self.checkpoint(sound))
        if (
            own is None
            and used
            and (not (self.path / "run.json").exists() or (self.noted("saved") and self.model.is_dir()))
        ):
            raise InputError(
                f"{self.path} holds {', '.join(used)}, and no checkpoint to go on from.\n"
                "Give another --out, so that nothing is overwritten."
            )
        if resume in ("auto", "never"):
            return own
        asked = Path(resume).expanduser().resolve()
        if own and (
            asked in (own.path.resolve(), self.path.resolve()) or own.record.resumed_from == str(asked)
        ):
            return own
        if own:
            raise InputError(
                f"checkpoint.resume={resume}, but {self.path} has its own run, at step {own.progress.step}.\n"
                "To branch off, give another --out. To go on, set checkpoint.resume=auto."
            )
        other = RunFolder(asked)
        path = other.checkpoint(other.steps()[-1]) if other.steps() else asked
        if not (path / "state.json").is_file():
            raise InputError(
                f"checkpoint.resume={resume} is no checkpoint.\nGive auto, never, a checkpoint or a run."
            )
        return Checkpoint.read(path)

    def begin(self, config_yaml: str, start: Checkpoint | None) -> None:
        """The first write, once every check has passed."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / "run.json").exists():
            if self.config.exists():
                shutil.copyfile(self.config, self.path / "config.original.yaml")
            self.note(run_id=uuid.uuid4().hex[:16], exported_step=None)
        write_atomically(self.config, config_yaml)
        history = start and start.path.parent.parent / "metrics.jsonl"
        if history and history.is_file() and not self.steps():
            shutil.copyfile(history, self.metrics)
        for leftover in self.path.glob("checkpoints/.*.draft"):
            shutil.rmtree(leftover)

    def set_aside(self, damaged: Iterable[int]) -> None:
        for step in damaged:
            names = (
                self.checkpoint(step).with_name(f"damaged_{n}_step_{step:06}") for n in itertools.count(1)
            )
            self.checkpoint(step).rename(next(name for name in names if not name.exists()))

    def publish(self, draft: Path, checkpoint: Path) -> None:
        if self.metrics.exists():
            _sync(self.metrics)
        draft.rename(checkpoint)
        _sync(checkpoint.parent)
        if not self.noted("saved"):
            self.note(saved=True)

    def exported_step(self) -> int | None:
        """The step that model/ holds."""
        step: int | None = self.noted("exported_step") if self.model.is_dir() else None
        return step

    def noted(self, key: str) -> Any:
        return self._notes().get(key)

    def note(self, **facts: Any) -> None:
        with _NOTING:
            _write_versioned(self.path / "run.json", self._notes() | facts)

    def _notes(self) -> dict[str, Any]:
        return _read_versioned(self.path / "run.json") if (self.path / "run.json").exists() else {}


def write_atomically(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}.draft")
    with draft.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)
    _sync(file.parent)


def _sync(path: Path) -> None:
    """A folder is synced so that a new name in it outlasts a power cut. Windows cannot, and need not."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some file systems cannot either
                os.fsync(descriptor)
        finally:
            os.close(descriptor)


def refuse_newer_format(checkpoint: Path) -> None:
    """Before its checksums are looked at, which a later format may keep otherwise."""
    try:
        newer = json.loads((checkpoint / "state.json").read_bytes())["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError):
        return
    if newer:
        _read_versioned(checkpoint / "state.json")


def _write_versioned(file: Path, content: dict[str, Any]) -> None:
    write_atomically(file, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def _read_versioned(file: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads(file.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read ({error}).\nRestore it, or move its folder away.") from None
    if content.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {content.get('format_version')}, and this hp reads "
            f"{FORMAT_VERSION}.\nUpgrade hp."
        )
    return content
