"""A run's folder: what lies where, and which checkpoint a command goes on from."""

import json
import os
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hp_trainer.errors import InputError

FORMAT_VERSION = 1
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

    def steps(self) -> list[int]:
        """Those with a checkpoint, oldest first."""
        names = (
            re.fullmatch(r"step_([0-9]{6,})", path.name) for path in self.path.glob("checkpoints/step_*")
        )
        return sorted(int(name[1]) for name in names if name)

    def starting_point(self, resume: str) -> Checkpoint | None:
        """Changes nothing. Refuses a folder in which a run would overwrite what is not its own."""
        nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is not a folder that can be written to.\nGive another --out.")
        used = [name for name in _OURS if (self.path / name).exists()]
        if used and resume == "never":
            raise InputError(
                f"{self.path} is in use, and checkpoint.resume=never.\nGive another --out, or remove it."
            )
        steps = self.steps()
        own = Checkpoint.read(self.checkpoint(steps[-1])) if steps else None
        if (
            own is None
            and used
            and (not (self.path / "run.json").exists() or self.exported_step() is not None)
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
            self.note_export(None)
        write_atomically(self.config, config_yaml)
        history = start and start.path.parent.parent / "metrics.jsonl"
        if history and history.is_file() and not self.steps():
            shutil.copyfile(history, self.metrics)
        for leftover in self.path.glob("checkpoints/.*.draft"):
            shutil.rmtree(leftover)

    def exported_step(self) -> int | None:
        """The step that model/ holds."""
        if not (self.model.is_dir() and (self.path / "run.json").exists()):
            return None
        step: int | None = _read_versioned(self.path / "run.json").get("exported_step")
        return step

    def note_export(self, step: int | None) -> None:
        _write_versioned(self.path / "run.json", {"exported_step": step})


def write_atomically(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}.draft")
    with draft.open("w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)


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
