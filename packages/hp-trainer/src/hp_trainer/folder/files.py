"""What lies where in a run's folder."""

import itertools
import os
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from hp_base import PRIVATE, draft_of, sync
from hp_models import OutputFolder
from hp_trainer.checkpoint.state import read_versioned, write_versioned
from hp_trainer.folder.ownership import ANSWERS, checkpoint_files

SWEEP = "sweep.json"  # in the folder that holds a sweep's runs
_NOTING = threading.Lock()  # A save in the background notes things too.


class RunFolder:
    """A run's `output_dir`, which need not exist yet. Its run.json holds the notes."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.config, self.metrics, self.model = (
            self.path / name for name in ("config.yaml", "metrics.jsonl", "model")
        )
        self.scores = self.path / "eval" / "scores.json"

    @property
    def data_mode(self) -> int:
        """The mode for the run's files that quote its data. Where the run noted none, they are private."""
        return int(self.noted("data_mode") or PRIVATE)

    def answers(self, step: int) -> Path:
        return self.scores.with_name(f"step_{step:06}.jsonl")

    def evaluation_files(self) -> dict[Path, str]:
        """Return what stands under the names that evaluations in training write, each with its kind."""
        found = dict.fromkeys(self.path.glob("eval/step_[0-9][0-9][0-9][0-9][0-9][0-9]*.jsonl"), ANSWERS)
        return found | ({self.scores: self.scores.name} if os.path.lexists(self.scores) else {})

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06}"

    def epoch_export(self, epoch: int) -> Path:
        return self.path / "exports" / f"epoch_{epoch}"

    def output(self, path: Path) -> OutputFolder:
        """Return one of the run's exports. Its manifest lies outside it, which keeps it like the source."""
        name = path.relative_to(self.path)
        # Version 0.1 kept no manifests. A link may lead to anybody's model, so nothing is assumed there.
        exported = name.parent.name == "exports" or self.noted("exported_step") is not None
        old = not self.noted("has_manifests") and path.resolve() == self.path.resolve() / name
        manifest = self.path / ".manifests" / f"{name.name}.json"
        return OutputFolder(path, manifest, assumed=() if old and exported else None)

    def nearest(self) -> Path:
        """Return the folder itself, or the first path above it that exists."""
        return next(path for path in (self.path.absolute(), *self.path.absolute().parents) if path.exists())

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first."""
        names = (
            re.fullmatch(r"step_([0-9]{6,})", path.name) for path in self.path.glob("checkpoints/step_*")
        )
        steps = {int(name[1]) for name in names if name}
        # The user's files keep a folder in being after its checkpoint has gone.
        return sorted(step for step in steps if checkpoint_files(self.checkpoint(step)))

    def set_aside(self, steps: Iterable[int], reason: str = "damaged") -> None:
        """Rename checkpoints, so that they are kept but never used."""
        for step in steps:
            names = (
                self.checkpoint(step).with_name(f"{reason}_{n}_step_{step:06}") for n in itertools.count(1)
            )
            self.checkpoint(step).rename(next(name for name in names if not os.path.lexists(name)))

    def publish(self, checkpoint: Path, keep: int, logs: Iterable[str] = ()) -> None:
        """Give a whole draft its checkpoint's name, and then remove all but the newest `keep`."""
        for log in filter(Path.is_file, (self.metrics, *(self.path / name for name in logs))):
            sync(log)
        draft = draft_of(checkpoint)
        if checkpoint.is_dir():
            for file in checkpoint_files(draft):
                file.rename(checkpoint / file.name)
            sync(checkpoint)
            self.delete(draft)
        else:
            draft.rename(checkpoint)
        sync(checkpoint.parent)
        if not self.noted("saved"):
            self.note(saved=True)
        self.remove(step for step in self.steps()[:-keep] if not self.checkpoint(step).is_symlink())

    def remove(self, steps: Iterable[int]) -> None:
        """Remove checkpoints, and leave the user's files in their folders where they are."""
        for step in steps:
            folder = self.checkpoint(step)
            if folder.is_symlink():  # It may be another run's.
                self.set_aside([step], "abandoned")
            elif set(folder.iterdir()) - set(checkpoint_files(folder)) or draft_of(folder).exists():
                self.delete(folder)
            else:
                # It is renamed first, since a half-deleted checkpoint should not stand under its name.
                self.delete(folder.rename(draft_of(folder)))

    @staticmethod
    def delete(folder: Path) -> None:
        """Delete a checkpoint's or a draft's own files, and then its folder if that is empty."""
        for file in checkpoint_files(folder):
            file.unlink()
        with suppress(OSError):
            folder.rmdir()

    def owes_export(self, step: int, export: Literal["best"] | bool) -> bool:
        """Return whether a run that ends at `step` has yet to write model/, given `checkpoint.export`."""
        exported = self.exported_step()
        return exported is None if export == "best" else export and exported != step

    def exported_step(self) -> int | None:
        """Return the step that model/ holds."""
        has_weights = any(self.model.glob("model.safetensors*"))
        step: int | None = self.noted("exported_step") if has_weights else None
        return step

    def noted(self, key: str) -> Any:
        return self._notes().get(key)

    def note(self, **facts: Any) -> None:
        with _NOTING:
            write_versioned(self.path / "run.json", self._notes() | facts)

    def _notes(self) -> dict[str, Any]:
        return read_versioned(self.path / "run.json") if (self.path / "run.json").exists() else {}
