"""When a run saves and exports."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from hp_mesh import Device, MeshContext
from hp_models import ModelError, export_model
from hp_parallel import Piece, Weights
from hp_trainer import checkpoints
from hp_trainer.assembly import DTYPES
from hp_trainer.errors import TrainingError
from hp_trainer.events import CheckpointSaved, Event
from hp_trainer.job import Job
from hp_trainer.optimizer import Optimizer
from hp_trainer.output import note
from hp_trainer.planners import Held
from hp_trainer.run_folder import Checkpoint, Progress
from hp_trainer.schedule import Step

_SLOW_DISK = 100e6  # bytes a second, until a save has been timed
MOST_STAGED = 0.3  # of a rank's share of the host's memory


class Saver:
    def __init__(
        self,
        job: Job,
        weights: Weights,
        optimizer: Optimizer,
        mesh: MeshContext,
        device: Device,
        notify: Callable[[Event], None],
    ) -> None:
        self._job, self._weights, self._optimizer = job, weights, optimizer
        self._mesh, self._notify = mesh, notify
        self._config = job.config.checkpoint
        self._best = job.progress.best_eval_loss
        self._saved_at = time.monotonic()
        own = sum(
            p.values.nbytes for held in checkpoints.written(weights, optimizer).values() for p in held.pieces
        )
        self._seconds = own / _SLOW_DISK
        fits = all(mesh.gather_objects(own <= MOST_STAGED * (device.host_memory or own / MOST_STAGED)))
        if self._config.async_save and not fits and mesh.rank == 0:
            note("checkpoints block, since the host has no room for a copy of the weights and moments")
        self._in_background = self._config.async_save and fits
        # A group of its own, whose collectives cannot come between a step's.
        timeout = timedelta(seconds=max(job.config.training.timeout_seconds, 1800))
        self._group: Any = dist.new_group(backend="gloo", timeout=timeout) if mesh.size > 1 else None
        self._thread, self._copies = ThreadPoolExecutor(1), dict[str, Held]()
        self._pending: Future[Checkpoint] | None = None

    @property
    def seconds_to_stop(self) -> float:
        """For a last save, after any that is under way."""
        return self._seconds * (2 if self._pending else 1)

    def time_is_up(self) -> bool:
        """By this rank's clock. The ranks act on it only together."""
        return 0 < self._config.every_minutes * 60 <= time.monotonic() - self._saved_at

    def after(
        self, step: Step, progress: Progress, eval_loss: float | None, *, time_is_up: bool, stopping: bool
    ) -> None:
        config, folder = self._config, self._job.folder
        if self._pending and self._pending.done():
            self.wait()
        # These exports come before the checkpoint, so that a resume cannot pass one over.
        if (
            config.export == "best"
            and eval_loss is not None
            and eval_loss < (math.inf if self._best is None else self._best)
        ):
            self._best = eval_loss
            self.export(step.number)
        if step.ends_epoch and is_due(step.ends_epoch, config.export_every_epochs):
            self.write_model(folder.path / "exports" / f"epoch_{step.ends_epoch}")
        last = stopping or step.number == self._job.schedule.stop
        if last or time_is_up or is_due(step.number, config.every_steps):
            self.wait()
            progress = replace(progress, best_eval_loss=self._best)
            checkpoint = Checkpoint(
                folder.checkpoint(step.number), self._job.record, progress, list(self._weights.shapes)
            )
            held = checkpoints.written(self._weights, self._optimizer)
            if self._in_background and not last:
                self._pending = self._thread.submit(self._save, checkpoint, self._staged(held))
            else:
                self._notify(CheckpointSaved(step.number, self._save(checkpoint, held).path))
            self._saved_at = time.monotonic()

    def wait(self) -> None:
        """For the save that is under way, if any. Its failure is raised here."""
        pending, self._pending = self._pending, None
        if pending:
            checkpoint = pending.result()
            self._notify(CheckpointSaved(checkpoint.progress.step, checkpoint.path))

    def close(self) -> None:
        """A run that fails still finishes its save."""
        self._thread.shutdown()

    def export(self, step: int) -> None:
        self.write_model(self._job.folder.model, beside=self._job.folder.path)
        self._mesh.on_first_rank(lambda: self._job.folder.note(exported_step=step))

    def write_model(self, to: Path, beside: Path | None = None) -> None:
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
                computed_in=DTYPES[self._job.record.identity["training.precision"]],
            )
        except (OSError, ModelError, SafetensorError) as error:
            raise TrainingError(
                f"{to} cannot be written: {error}\nThe same command goes on from the last checkpoint."
            ) from None

    def _save(self, checkpoint: Checkpoint, held: Mapping[str, Held]) -> Checkpoint:
        began = time.monotonic()
        # A spike that goes on may need the checkpoint from before it began.
        spare = checkpoint.progress.spikes_in_a_row * (self._job.config.monitor.on_abnormal == "rollback")
        checkpoints.save(checkpoint, held, self._job.folder, self._config.keep + spare, self._group)
        self._seconds = time.monotonic() - began
        return checkpoint

    def _staged(self, held: Mapping[str, Held]) -> Mapping[str, Held]:
        """A copy on the host, in memory that the next save uses again."""
        for key, (shape, pieces) in held.items():
            if key not in self._copies:
                self._copies[key] = Held(
                    shape, [Piece(at, torch.empty(v.shape, dtype=v.dtype)) for at, v in pieces]
                )
            for copy, piece in zip(self._copies[key].pieces, pieces, strict=True):
                copy.values.copy_(piece.values)
        return self._copies


def is_due(count: int, every: int) -> bool:
    return every > 0 and count % every == 0
