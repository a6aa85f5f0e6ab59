"""When a run saves and exports."""

import json
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hp_base import InputError, TrainingError, draft_of, note
from hp_mesh import HostGroup
from hp_parallel import LocalShard
from hp_parallel.checkpoint import TensorShards
from hp_profiler import section
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.checkpoint import tensors
from hp_trainer.checkpoint.state import Checkpoint, Progress
from hp_trainer.data.schedule import is_due
from hp_trainer.errors import RollBack
from hp_trainer.evaluation.card import card_of
from hp_trainer.events import CheckpointSaved
from hp_trainer.folder.files import RunFolder
from hp_trainer.memory.estimate import MOST_STAGED
from hp_trainer.run.callbacks.user import UserCallbacks
from hp_trainer.run.prepare import RunSpec
from hp_trainer.trainer.trainer import Trainer

_SLOW_DISK = 100e6  # bytes a second, assumed until a save has been timed


class Saver(RunCallback):
    """It writes a run's exports and checkpoints, the latter in the background if the host has room.

    `ranks` is a group for checkpoints alone, whose collectives cannot come between an export's.
    """

    def __init__(self, run: RunSpec, trainer: Trainer, ranks: HostGroup, user: UserCallbacks) -> None:
        self._run, self._module, self._storage = run, trainer.module, trainer.storage
        self._ranks, self._user, self._watchdog = ranks, user, run.supervisor.watchdog
        # Threads write in the background, also while the user's code is in another directory.
        self._folder, config, mesh = RunFolder(run.folder.path.absolute()), run.config, run.setup.mesh
        self._config, self._rolls_back = config.checkpoint, config.monitor.on_abnormal == "rollback"
        own = sum(shard.values.nbytes for tensor in self._shards().values() for shard in tensor.shards)
        self._seconds = own / _SLOW_DISK
        fits = all(mesh.gather_objects(own <= MOST_STAGED * (run.device.host_memory or math.inf)))
        if self._config.async_save and not fits and mesh.rank == 0:
            note("checkpoints block, since the host has no room for a copy of the weights and moments")
        self._in_background = self._config.async_save and fits
        self._thread, self._copies = ThreadPoolExecutor(1), dict[str, TensorShards]()
        self._pending: Future[Checkpoint] | None = None
        self._stop = config.training.stop_at_step
        self._saved(max(ranks.broadcast(self._folder.steps()), default=0))

    def on_batch(self, state: RunState) -> RunState:
        # A last save would come after any that is under way.
        self._run.supervisor.stopper.save_seconds = self._seconds * (2 if self._pending else 1)
        return state

    def on_step_end(self, state: RunState) -> RunState:
        if state.abnormal:
            return state
        step = state.step
        # Exports come before the checkpoint, so that a resume misses none.
        if self._config.export == "best" and state.is_best:
            self._export(step.number)
        if step.ends_epoch and is_due(step.ends_epoch, self._config.export_every_epochs):
            self._write_model(self._folder.epoch_export(step.ends_epoch), step.number)
        last = state.stopping or step.last or step.number == self._stop
        self._save_if_due(state.progress, by_the_clock=state.save_is_due, last=last)
        return self._user.heeded(state)

    def on_run_end(self, state: RunState) -> RunState:
        step = state.progress.step
        if state.abnormal:
            self._watchdog.beat(writing=True)
            if isinstance(state.error, RollBack):  # It may go back to the save that is under way.
                self._wait()
        elif state.stopping and step:
            self._save_if_due(state.progress, last=True)
            state = self._user.heeded(state)
        complete = state.early or (step >= state.progress.planned_steps and not state.exit_status)
        owed = partial(self._folder.owes_export, step, self._config.export)
        if complete and not state.error and self._module.mesh.on_first_rank(owed):
            self._export(step)
        return state

    def _saved(self, step: int) -> None:
        assert self._module.tally
        self._saved_step = step
        self._module.tally.save_at = time.monotonic() + (60 * self._config.every_minutes or math.inf)

    def _save_if_due(self, progress: Progress, *, by_the_clock: bool = False, last: bool = False) -> None:
        """Save this step, unless it is saved already. The `last` save is whole when this returns."""
        self._watchdog.beat(writing=True)
        due = (
            last or by_the_clock or is_due(progress.step, self._config.every_steps)
        ) and progress.step != self._saved_step
        with section("checkpoint"):
            if due or last or (self._pending and self._pending.done()):
                self._wait()
            if not due:
                return
            path, module = self._folder.checkpoint(progress.step), self._module
            checkpoint = Checkpoint(
                path,
                self._run.record,
                progress,
                list(module.parameters.shapes),
                module.counters,
                _as_json(self._run.algorithm.state_dict()),
                dithered=module.masters.dithered,
            )
            if self._in_background and not last:
                self._pending = self._thread.submit(self._save, checkpoint, self._staged())
            else:
                # Where a background save has left its memory, an accelerator's copies need no more.
                shards = self._staged() if self._copies and not module.mesh.traits.is_host else self._shards()
                self._user.notify(CheckpointSaved(progress.step, self._save(checkpoint, shards).path))
        self._saved(progress.step)

    def _export(self, step: int) -> None:
        """Write model/, with the adapter and the MTP modules beside it."""
        self._write_model(self._folder.model, step, beside=self._folder.path)
        self._storage.ranks.on_first_rank(lambda: self._folder.note(exported_step=step))

    def _write_model(self, to: Path, step: int, beside: Path | None = None) -> None:
        self._watchdog.beat(writing=True)
        # The sinks come before this callback, so the step's scores are in the folder.
        card = partial(card_of, self._folder, self._run.config, step)
        self._storage.write_model(to, self._folder.output, card, beside)

    def _wait(self) -> None:
        """Wait for the save that is under way, if any, and raise its failure."""
        pending, self._pending = self._pending, None
        if pending:
            checkpoint = pending.result()
            self._user.notify(CheckpointSaved(checkpoint.progress.step, checkpoint.path))

    def close(self) -> None:
        """Finish the save that is under way. A run that has failed already gets its failure as a note."""
        try:
            self._wait()
        except TrainingError as error:
            note(str(error))
        finally:
            self._thread.shutdown()

    def _shards(self) -> dict[str, TensorShards]:
        return tensors.owned_shards(self._module.parameters, self._module.optimizer)

    def _save(self, checkpoint: Checkpoint, shards: Mapping[str, TensorShards]) -> Checkpoint:
        began, keep = time.monotonic(), self._config.keep
        if self._rolls_back:  # A spike that goes on may need the checkpoint from before it began.
            keep += checkpoint.progress.spikes_in_a_row
        folder, draft = self._folder, draft_of(checkpoint.path)
        publish = partial(folder.publish, checkpoint.path, keep, self._run.algorithm.logs)
        discard = partial(folder.delete, draft)
        tensors.save(checkpoint, shards, self._ranks, draft, publish, discard)
        self._seconds = time.monotonic() - began
        return checkpoint

    def _staged(self) -> Mapping[str, TensorShards]:
        """Copy this rank's shards to the host, into memory that the next save uses again."""
        for key, (shape, shards) in self._shards().items():
            if key not in self._copies:
                empty = [
                    LocalShard(at, torch.empty(values.shape, dtype=values.dtype)) for at, values in shards
                ]
                self._copies[key] = TensorShards(shape, empty)
            for copy, shard in zip(self._copies[key].shards, shards, strict=True):
                copy.values.copy_(shard.values)
        return self._copies


def _as_json(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of an algorithm's state, which the next step cannot change under a background save."""
    try:
        return dict(json.loads(json.dumps(state)))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the algorithm's state_dict cannot be saved ({error}).\nReturn JSON values only."
        ) from None
