"""When a run saves and exports."""

import time
from collections.abc import Callable
from pathlib import Path

from hp_mesh import MeshContext
from hp_models import ModelError, export_model
from hp_parallel import Weights
from hp_trainer import checkpoints
from hp_trainer.assembly import DTYPES
from hp_trainer.errors import TrainingError
from hp_trainer.events import CheckpointSaved, Event
from hp_trainer.job import Job
from hp_trainer.optimizer import AdamW
from hp_trainer.run_folder import Checkpoint, Progress
from hp_trainer.schedule import Step


class Saver:
    def __init__(
        self, job: Job, weights: Weights, optimizer: AdamW, mesh: MeshContext, notify: Callable[[Event], None]
    ) -> None:
        self._job, self._weights, self._optimizer = job, weights, optimizer
        self._mesh, self._notify = mesh, notify
        self._config = job.config.checkpoint
        self._best = job.progress.best_eval_loss
        self._saved_at = time.monotonic()

    def time_is_up(self) -> bool:
        """By this rank's clock. The ranks act on it only together."""
        return 0 < self._config.every_minutes * 60 <= time.monotonic() - self._saved_at

    def after(self, step: Step, tokens: int, eval_loss: float | None, *, time_is_up: bool) -> None:
        config, folder = self._config, self._job.folder
        # These exports come before the checkpoint, so that a resume cannot pass one over.
        if (
            config.export == "best"
            and eval_loss is not None
            and (self._best is None or eval_loss < self._best)
        ):
            self._best = eval_loss
            self.export(step.number)
        if step.ends_epoch and is_due(step.ends_epoch, config.export_every_epochs):
            self._write(folder.path / "exports" / f"epoch_{step.ends_epoch}")
        if step.number == self._job.schedule.stop or time_is_up or is_due(step.number, config.every_steps):
            progress = Progress(step.number, step.cursor + step.records, tokens, self._best)
            checkpoint = Checkpoint(
                folder.checkpoint(step.number), self._job.record, progress, list(self._weights.shapes)
            )
            checkpoints.save(checkpoint, self._weights, self._optimizer, self._mesh)
            self._mesh.on_first_rank(lambda: checkpoints.prune(folder, config.keep))
            self._saved_at = time.monotonic()
            self._notify(CheckpointSaved(step.number, checkpoint.path))

    def export(self, step: int) -> None:
        self._write(self._job.folder.model, beside=self._job.folder.path)
        self._mesh.on_first_rank(lambda: self._job.folder.note_export(step))

    def _write(self, to: Path, beside: Path | None = None) -> None:
        dtype = self._config.export_dtype
        try:
            export_model(
                self._job.weights,
                self._weights.shapes,
                self._weights.gather,
                to if self._mesh.rank == 0 else None,
                edits=self._job.inputs.edits,
                dtype=DTYPES[dtype] if dtype else None,
                adapter=self._job.stage.adapter,
                beside=beside,
            )
        except (OSError, ModelError) as error:
            raise TrainingError(
                f"{to} cannot be written: {error}\nThe same command goes on from the last checkpoint."
            ) from None


def is_due(count: int, every: int) -> bool:
    return every > 0 and count % every == 0
