"""When a run saves and exports."""

import json
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from hp_base import InputError, TrainingError, draft_of, note
from hp_parallel import LocalShard
from hp_profiler import section
from hp_trainer.algorithms.base import Algorithm
from hp_trainer.checkpoint import tensors
from hp_trainer.checkpoint.planners import TensorShards
from hp_trainer.checkpoint.state import Checkpoint, Progress, RunRecord
from hp_trainer.data.schedule import Step, is_due
from hp_trainer.events import CheckpointSaved, Event
from hp_trainer.memory.estimate import MOST_STAGED
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.runtime.mesh import HostGroup
from hp_trainer.runtime.watchdog import Watchdog
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.storage import Storage

_SLOW_DISK = 100e6  # bytes a second, assumed until a save has been timed


class Saver:
    """It writes a run's exports and checkpoints, the latter in the background if the host has room."""

    def __init__(
        self,
        module: TrainModule,
        algorithm: Algorithm,
        storage: Storage,
        ranks: HostGroup,
        folder: RunFolder,
        record: RunRecord,
        host_memory: int | None,
        watchdog: Watchdog,
        notify: Callable[[Event], None],
    ) -> None:
        self._module, self._storage, self._folder, self._record = module, storage, folder, record
        self._algorithm, self._ranks = algorithm, ranks
        self._watchdog, self._notify, config, mesh = watchdog, notify, module.spec.config, module.mesh
        self._config, self._rolls_back = config.checkpoint, config.monitor.on_abnormal == "rollback"
        own = sum(shard.values.nbytes for tensor in self._shards().values() for shard in tensor.shards)
        self._saved_at, self._saved_step, self._seconds = (
            time.monotonic(),
            max(ranks.broadcast(folder.steps()), default=0),
            own / _SLOW_DISK,
        )
        fits = all(mesh.gather_objects(own <= MOST_STAGED * (host_memory or math.inf)))
        if self._config.async_save and not fits and mesh.rank == 0:
            note("checkpoints block, since the host has no room for a copy of the weights and moments")
        self._in_background = self._config.async_save and fits
        self._thread, self._copies = ThreadPoolExecutor(1), dict[str, TensorShards]()
        self._pending: Future[Checkpoint] | None = None

    @property
    def seconds_to_stop(self) -> float:
        """The time for a last save, after any that is under way."""
        return self._seconds * (2 if self._pending else 1)

    def time_is_up(self) -> bool:
        """Return whether a save is due by this rank's clock. The ranks act on that only together."""
        return 0 < self._config.every_minutes * 60 <= time.monotonic() - self._saved_at

    def export_if_due(self, step: Step, *, is_best: bool) -> None:
        """Export the best model or an epoch's. This comes before the checkpoint, so a resume misses none."""
        if self._config.export == "best" and is_best:
            self.export(step.number)
        if step.ends_epoch and is_due(step.ends_epoch, self._config.export_every_epochs):
            self._watchdog.beat(writing=True)
            self._storage.write_model(self._folder.epoch_export(step.ends_epoch), self._folder.output)

    def save_if_due(self, progress: Progress, *, by_the_clock: bool = False, last: bool = False) -> None:
        """Save this step, unless it is saved already. The `last` save is whole when this returns."""
        self._watchdog.beat(writing=True)
        due = (
            last or by_the_clock or is_due(progress.step, self._config.every_steps)
        ) and progress.step != self._saved_step
        with section("checkpoint"):
            if due or last or (self._pending and self._pending.done()):
                self.wait()
            if not due:
                return
            path, module = self._folder.checkpoint(progress.step), self._module
            checkpoint = Checkpoint(
                path,
                self._record,
                progress,
                list(module.parameters.shapes),
                module.counters,
                _as_json(self._algorithm.state_dict()),
                dithered=module.dithered,
            )
            if self._in_background and not last:
                self._pending = self._thread.submit(self._save, checkpoint, self._staged())
            else:
                # Where a background save has left its memory, an accelerator's copies need no more.
                shards = self._staged() if self._copies and not module.mesh.traits.is_host else self._shards()
                self._notify(CheckpointSaved(progress.step, self._save(checkpoint, shards).path))
        self._saved_at, self._saved_step = time.monotonic(), progress.step

    def export(self, step: int) -> None:
        """Write model/, with the adapter and the MTP modules beside it."""
        self._watchdog.beat(writing=True)
        self._storage.write_model(self._folder.model, self._folder.output, beside=self._folder.path)
        self._storage.ranks.on_first_rank(lambda: self._folder.note(exported_step=step))

    def wait(self) -> None:
        """Wait for the save that is under way, if any, and raise its failure."""
        pending, self._pending = self._pending, None
        if pending:
            checkpoint = pending.result()
            self._notify(CheckpointSaved(checkpoint.progress.step, checkpoint.path))

    def close(self) -> None:
        """Finish the save that is under way. A run that has failed already gets its failure as a note."""
        try:
            self.wait()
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
        publish, discard = partial(folder.publish, checkpoint.path, keep), partial(folder.delete, draft)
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
