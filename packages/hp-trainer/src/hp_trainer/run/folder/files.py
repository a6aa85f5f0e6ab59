"""What lies where in a run's folder."""

import itertools
import re
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from hp_trainer.checkpoint.durable import draft_of, read_versioned, sync, write_versioned

ABNORMAL_RECORD = "abnormal_training_state.json"
_NOTING = threading.Lock()  # A save in the background notes things too.


class RunFolder:
    """A run's `output_dir`, which need not exist yet. Its run.json holds the notes."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.config, self.metrics, self.model = (
            self.path / name for name in ("config.yaml", "metrics.jsonl", "model")
        )

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06}"

    def nearest(self) -> Path:
        """Return the folder itself, or the first path above it that exists."""
        return next(path for path in (self.path.absolute(), *self.path.absolute().parents) if path.exists())

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first."""
        names = (
            re.fullmatch(r"step_([0-9]{6,})", path.name) for path in self.path.glob("checkpoints/step_*")
        )
        return sorted(int(name[1]) for name in names if name)

    def set_aside(self, damaged: Iterable[int]) -> None:
        """Rename damaged checkpoints, so that they are kept but never used."""
        for step in damaged:
            names = (
                self.checkpoint(step).with_name(f"damaged_{n}_step_{step:06}") for n in itertools.count(1)
            )
            self.checkpoint(step).rename(next(name for name in names if not name.exists()))

    def publish(self, draft: Path, checkpoint: Path, keep: int) -> None:
        """Give a whole checkpoint its name, and then remove all but the newest `keep`."""
        if self.metrics.exists():
            sync(self.metrics)
        draft.rename(checkpoint)
        sync(checkpoint.parent)
        if not self.noted("saved"):
            self.note(saved=True)
        self.remove(self.steps()[:-keep])

    def remove(self, steps: Iterable[int]) -> None:
        for step in steps:
            # It is renamed first, since a half-deleted checkpoint must not stand under its name.
            shutil.rmtree(self.checkpoint(step).rename(draft_of(self.checkpoint(step))))

    def owes_export(self, step: int, export: Literal["best"] | bool) -> bool:
        """Return whether a run that ends at `step` has yet to write model/, given `checkpoint.export`."""
        exported = self.exported_step()
        return exported is None if export == "best" else export and exported != step

    def exported_step(self) -> int | None:
        """Return the step that model/ holds."""
        step: int | None = self.noted("exported_step") if self.model.is_dir() else None
        return step

    def noted(self, key: str) -> Any:
        return self._notes().get(key)

    def note(self, **facts: Any) -> None:
        with _NOTING:
            write_versioned(self.path / "run.json", self._notes() | facts)

    def _notes(self) -> dict[str, Any]:
        return read_versioned(self.path / "run.json") if (self.path / "run.json").exists() else {}
