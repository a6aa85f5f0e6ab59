"""A run at work: its Trainer, its list of callbacks, and its loop, which starts again after a rollback."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

from hp_mesh import HostGroup
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.data.loader import DataLoader, prepared
from hp_trainer.errors import AbnormalStep, RollBack, ScoringFailed, StreamFailed
from hp_trainer.evaluation.scorers import StateKeeper
from hp_trainer.events import Callback, Result
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.resume import roll_back
from hp_trainer.run.callbacks.endpoint import AdapterOwner
from hp_trainer.run.callbacks.evaluator import Evaluator
from hp_trainer.run.callbacks.guard import Guard
from hp_trainer.run.callbacks.invariants import Invariants
from hp_trainer.run.callbacks.left_out import LeftOut
from hp_trainer.run.callbacks.meter import StepMeter
from hp_trainer.run.callbacks.monitor import LocalMonitor
from hp_trainer.run.callbacks.precompute import Precompute, precomputes
from hp_trainer.run.callbacks.resources import Housekeeping, Profiling
from hp_trainer.run.callbacks.saver import Saver
from hp_trainer.run.callbacks.sinks import Sinks
from hp_trainer.run.callbacks.user import UserCallbacks
from hp_trainer.run.loop import Loop
from hp_trainer.run.prepare import RunSpec
from hp_trainer.run.result import with_findings
from hp_trainer.runtime.signals import OUT_OF_TIME
from hp_trainer.trainer.trainer import Trainer

C = TypeVar("C", bound=RunCallback)
_TOWER_CACHE_SHARE = 0.1  # of a rank's host memory


class Session:
    """Making it lays the model out and loads its weights. It writes nothing until `train`."""

    def __init__(self, run: RunSpec, users: Sequence[Callback]) -> None:
        self._run, self._mesh = run, run.setup.mesh
        self._profiling = Profiling(run.config, run.folder.path, self._mesh)
        self._trainer = Trainer(run.setup)
        if run.schedule.repeats_records or precomputes(run):
            self._trainer.module.keep_tower_results(int(_TOWER_CACHE_SHARE * (run.device.host_memory or 0)))
        self._profiling.module = self._trainer.module
        self._invariants = Invariants(self._trainer.module, run.folder.path / "model_integration.json")
        self._user = UserCallbacks(users, run.supervisor)
        self._saving_ranks = HostGroup(self._mesh, run.config.training.timeout_seconds)
        # A thread may read a step ahead, so its collectives need a group of their own.
        is_streamed, seconds = run.config.data.streaming, run.config.training.timeout_seconds
        self._reading_ranks = HostGroup(self._mesh, seconds) if is_streamed else None
        self.total = run.schedule.total  # the run's steps, as they were last estimated
        self.history: dict[str, tuple[float, float]] = {}  # each metric's first and last value

    def train(self) -> Result:
        """Run the loop to its end."""
        if self._run.config.model_integration.mode != "off":
            self._invariants.check_build()
        with closing(self._profiling):
            state = self._with_rollbacks()
        self.total = state.progress.planned_steps
        self._user.notify(result := with_findings(self._result(state), self._mesh))
        if error := self._user.heeded(state).error:
            raise error
        for group in filter(None, (self._saving_ranks, self._reading_ranks, self._run.supervisor.ranks)):
            group.close()
        return result

    def _callbacks(self, stack: ExitStack) -> list[RunCallback]:
        """Return the run's callbacks. Each sees the metrics and the decisions of those before it."""
        run, trainer, module, mesh = self._run, self._trainer, self._trainer.module, self._mesh
        # The user's code may change the working directory.
        folder = RunFolder(run.folder.path.absolute())

        def opened(callback: C) -> C:
            stack.callback(callback.close)
            return callback

        run_id = str(folder.noted("run_id")) if mesh.rank == 0 else None
        sinks = opened(
            Sinks(run.config, folder.path, run_id, done=run.progress.step, total=run.schedule.total)
        )
        self.history = sinks.history
        return [
            self._profiling,
            StepMeter(run, module),
            *([Precompute(run, trainer)] if module.spec.frozen.asks_reference else []),
            opened(LocalMonitor(module, folder.path, sinks)),
            Guard(module, folder, run.data.dataset),
            *([LeftOut(run.data.dataset.longest, mesh.rank)] if run.config.data.streaming else []),
            self._invariants,
            StateKeeper(run.scorers.state, run.data.dataset.epoch_size),
            Housekeeping(run.config.training, mesh.device),
            *([opened(AdapterOwner(trainer.remote.adapters, folder))] if trainer.remote and run_id else []),
            *map(opened, run.algorithm.callbacks(folder.path)),
            *([Evaluator(run, trainer)] if run.held_out or len(run.data.dataset.eval_records) else []),
            sinks,
            self._user,
            run.best,
            opened(Saver(run, trainer, self._saving_ranks, self._user)),
        ]

    def _with_rollbacks(self) -> RunState:
        algorithm = self._run.algorithm
        at_first = copy.deepcopy(algorithm.state_dict())
        if start := self._run.setup.start:
            algorithm.load_state_dict(start.algorithm)
        while True:
            try:
                return self._attempt()
            except RollBack as back:
                start = roll_back(
                    self._run.folder, self._run.config.checkpoint.resume, back.args[0], self._mesh
                )
            except Exception as error:
                # The others leave soon after they hear of it, so all that takes time comes first.
                self._profiling.close()
                if not isinstance(error, AbnormalStep | ScoringFailed | StreamFailed):
                    self._run.supervisor.watchdog.tell_failure()
                raise
            self._run = replace(self._run, setup=replace(self._run.setup, start=start), damaged={})
            self._trainer.module.restore(start)
            algorithm.load_state_dict(start.algorithm if start else copy.deepcopy(at_first))

    def _attempt(self) -> RunState:
        run, schedule, dataset = self._run, self._run.schedule, self._run.data.dataset
        with ExitStack() as stack:
            loop = Loop(self._trainer, run.algorithm, self._callbacks(stack))
            # On a CPU, a thread would only take cores from the step, unless it has images to decode.
            prefetch = dataset.config.media is not None or not self._mesh.traits.is_host
            prepare = partial(run.algorithm.prepare, self._trainer)
            loader = DataLoader(dataset, self._mesh.dp if run.algorithm.takes_shares else None)
            steps = loader.steps(schedule, run.data.vocabulary, self._reading_ranks)
            batches = stack.enter_context(closing(prepared(steps, prepare, prefetch=prefetch)))
            stack.enter_context(run.supervisor.watchdog.watching())
            return loop.run(run.schedule_after, batches, replace(run.progress, planned_steps=schedule.total))

    def _result(self, state: RunState) -> Result:
        folder, step = self._run.folder, state.progress.step
        if state.exit_status and not state.early:
            signal = 0 if state.exit_status == OUT_OF_TIME else state.exit_status - 128
            return Result("interrupted" if signal else "out of time", step, folder.path, None, signal)
        finished = self._run.best.is_finished(state.progress, self.total)
        exported = (finished or state.early) and self._run.config.checkpoint.export
        return Result(
            "finished" if finished else "stopped", step, folder.path, folder.model if exported else None
        )
