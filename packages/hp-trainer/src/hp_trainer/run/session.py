"""A run at work: its Trainer, and its loop, which starts again after a rollback."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from hp_mesh import Device, MeshContext
from hp_monitor import Consumed
from hp_sampling import Completion
from hp_trainer.algorithms.base import AlgorithmFactory
from hp_trainer.data.loader import DataLoader
from hp_trainer.errors import RewardError, ScoringInterrupted
from hp_trainer.evaluation.rewards import Scores
from hp_trainer.events import Result
from hp_trainer.run.ahead import compute_ahead
from hp_trainer.run.callbacks import Callbacks
from hp_trainer.run.evaluation import Evaluator
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.run.folder.resume import roll_back
from hp_trainer.run.loop import Ending, Loop
from hp_trainer.run.prepare import RunSpec
from hp_trainer.run.rollouts import RolloutLog
from hp_trainer.run.saver import Saver
from hp_trainer.run.step.guard import AbnormalStep, Guard, RollBack
from hp_trainer.run.step.stats import StepMeter
from hp_trainer.run.step.update import Updater
from hp_trainer.run.user_scoring import score_on_first_rank
from hp_trainer.runtime.mesh import HostGroup
from hp_trainer.runtime.signals import OUT_OF_TIME, Stopper
from hp_trainer.runtime.watchdog import Watchdog
from hp_trainer.telemetry.flops import FlopCounter
from hp_trainer.telemetry.monitor import LocalMonitor
from hp_trainer.telemetry.profiling import Profiling
from hp_trainer.telemetry.sinks import Sinks
from hp_trainer.telemetry.throughput import Throughput
from hp_trainer.trainer.frozen.reference import Reference
from hp_trainer.trainer.module import TrainModule, pretrained
from hp_trainer.trainer.storage import Storage
from hp_trainer.trainer.trainer import Trainer
from hp_trainer.verify.invariants import Invariants


class Session:
    """Making it lays the model out and loads its weights. It writes nothing until `train`."""

    def __init__(self, run: RunSpec, mesh: MeshContext, device: Device, watchdog: Watchdog) -> None:
        self._run, self._mesh, self._device, self._watchdog = run, mesh, device, watchdog
        self._profiling, self._flops = (
            Profiling(run.config, run.folder.path, mesh),
            FlopCounter(run.model.model),
        )
        self._module = TrainModule(run.model, mesh, pretrained(run.model, run.weights), run.start)
        self._module.on_progress, preprocessor = watchdog.beat, run.data.preprocessor
        self._storage = Storage(self._module, preprocessor, run.weights, run.data.profile.edits)
        self._reference = Reference(self._module)
        self._trainer = Trainer.from_module(self._module, preprocessor, self._storage, self._reference)
        # Background saves have a group of their own, whose collectives cannot come between an export's.
        self._saving_ranks = HostGroup(mesh, run.config.training.timeout_seconds)
        self.history: dict[str, tuple[float, float]] = {}  # each metric's first and last value

    def train(self, make_algorithm: AlgorithmFactory, callbacks: Callbacks, stopper: Stopper) -> Result:
        """Run the loop to its end, and export if that is due."""
        mode = self._run.config.model_integration.mode
        invariants = Invariants(self._module, self._run.folder.path / "model_integration.json")
        if mode != "off":
            invariants.check_build()
        attempt = partial(self._attempt, make_algorithm, callbacks, stopper)
        first_step_checks = invariants if mode == "runtime" else None
        with closing(self._profiling):
            while True:
                try:
                    ending = attempt(first_step_checks)
                    break
                except ScoringInterrupted as stop:
                    ending = Ending(stop.step, 128 + stop.signal)
                    break
                except RollBack as back:
                    start = roll_back(
                        self._run.folder, self._run.config.checkpoint.resume, back.offending, self._mesh
                    )
                except Exception as error:
                    # The others leave soon after they hear of it, so all that takes time comes first.
                    self._profiling.close()
                    if not isinstance(error, AbnormalStep | RewardError):
                        self._watchdog.tell_failure()
                    raise
                self._run, first_step_checks = replace(self._run, start=start, damaged={}), None
                self._module.restore(start)
        callbacks.notify(result := self._result(ending))
        callbacks.raise_failure()
        for group in (self._saving_ranks, self._storage.ranks):
            group.close()
        return result

    def _attempt(
        self,
        make_algorithm: AlgorithmFactory,
        callbacks: Callbacks,
        stopper: Stopper,
        invariants: Invariants | None,
    ) -> Ending:
        run, module, trainer, mesh, watchdog = (
            self._run,
            self._module,
            self._trainer,
            self._mesh,
            self._watchdog,
        )
        config, dataset, schedule = run.config, run.data.dataset, run.schedule
        # Threads write in the background, also while the user's code is in another directory.
        folder = RunFolder(run.folder.path.absolute())
        progress, algorithm = replace(run.progress, planned_steps=schedule.total), make_algorithm(config)
        if run.start:
            algorithm.load_state_dict(run.start.algorithm)
        if run.rewards:
            algorithm.start(partial(self._score, stopper))
        with ExitStack() as stack:
            run_id = str(folder.noted("run_id")) if mesh.rank == 0 else None
            sinks = Sinks(config, folder.path, run_id, done=progress.step, total=schedule.total)
            stack.callback(sinks.close)
            rollouts = RolloutLog(config, folder.rollouts, self._storage.ranks, progress.step)
            stack.callback(rollouts.close)
            saver = Saver(
                module,
                algorithm,
                self._storage,
                self._saving_ranks,
                folder,
                run.record,
                self._device.host_memory,
                watchdog,
                callbacks.notify,
            )
            stack.callback(saver.close)
            monitor = stack.enter_context(closing(LocalMonitor(module, folder.path, sinks)))
            consumed = Consumed(progress.records, progress.tokens)
            throughput = Throughput(module, self._flops, consumed, run.weights.nbytes)
            meter = StepMeter(
                module, dataset.corpus.names, monitor, throughput, self._profiling, stopper, saver, watchdog
            )
            guard = Guard(module, folder, dataset.corpus)
            updater = Updater(trainer, config.training, mesh.device, invariants)
            evaluator = Evaluator(run, module, trainer, algorithm, self._storage, stopper, watchdog)
            # On a CPU, a thread would only take cores from the step, unless it has images to decode.
            prefetch = dataset.config.media is not None or not mesh.traits.is_host
            batches = DataLoader(dataset).batches(
                schedule, partial(algorithm.prepare, trainer), prefetch=prefetch
            )
            stack.enter_context(closing(batches))
            stack.enter_context(module.model.register_forward_pre_hook(lambda *_: watchdog.beat()))
            stack.enter_context(watchdog.watching())
            began = time.perf_counter()
            if status := compute_ahead(run, module, trainer, self._reference, algorithm, stopper):
                return Ending(progress.step, status)
            if config.needs.reference:
                meter.with_first_step["performance/reference_time"] = time.perf_counter() - began
            if run.start is None and (metrics := evaluator.evaluate(0)):
                run.best.check_logged(metrics)
                sinks.write(0, metrics)
            loop = Loop(
                trainer,
                algorithm,
                meter,
                guard,
                updater,
                evaluator,
                sinks,
                rollouts,
                callbacks,
                saver,
                run.best,
            )
            try:
                ending = loop.run(schedule, batches, progress)
            except RollBack:
                watchdog.beat(writing=True)
                saver.wait()
                raise
            complete = ending.step >= schedule.total or ending.early
            if complete and mesh.on_first_rank(
                lambda: folder.owes_export(ending.step, config.checkpoint.export)
            ):
                saver.export(ending.step)
            if run.held_out and mesh.rank == 0:
                best = folder.exported_step() if config.checkpoint.export == "best" else None
                run.held_out.summarize(folder, best or ending.step)
        self.history = sinks.history
        return ending

    def _score(self, stopper: Stopper, records: Sequence[int], completions: Sequence[Completion]) -> Scores:
        assert self._run.rewards
        work = partial(self._run.rewards.score, records, completions)
        return score_on_first_rank(work, self._storage.ranks, stopper, self._watchdog)

    def _result(self, ending: Ending) -> Result:
        run, step = self._run, ending.step
        if ending.exit_status and not ending.early:
            signal = 0 if ending.exit_status == OUT_OF_TIME else ending.exit_status - 128
            return Result("interrupted" if signal else "out of time", step, run.folder.path, None, signal)
        finished = step >= run.schedule.total
        exported = (finished or ending.early) and run.config.checkpoint.export
        return Result(
            "finished" if finished else "stopped",
            step,
            run.folder.path,
            run.folder.model if exported else None,
        )
