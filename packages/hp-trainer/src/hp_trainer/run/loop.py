"""The training loop. It knows an algorithm only through the Algorithm interface."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

from hp_trainer.algorithms.base import Algorithm
from hp_trainer.checkpoint.state import Progress
from hp_trainer.data.schedule import Schedule, Step
from hp_trainer.errors import RewardError, ScoringInterrupted
from hp_trainer.events import StepEnded
from hp_trainer.run.best import Best
from hp_trainer.run.callbacks import Callbacks
from hp_trainer.run.evaluation import Evaluator
from hp_trainer.run.rollouts import RolloutLog
from hp_trainer.run.saver import Saver
from hp_trainer.run.step.guard import Guard, Verdict
from hp_trainer.run.step.stats import StepMeter, StepStats
from hp_trainer.run.step.update import Updater
from hp_trainer.telemetry.sinks import Sinks
from hp_trainer.trainer.outputs import StepOutput
from hp_trainer.trainer.trainer import Trainer


class Ending(NamedTuple):
    """The last step that the loop took, and why it took no more."""

    step: int
    exit_status: int = 0  # set if a signal or the deadline ended the run
    by_callback: bool = False
    out_of_patience: bool = False

    @property
    def early(self) -> bool:
        """Whether the run is complete before its schedule is."""
        return self.by_callback or self.out_of_patience


@dataclass(frozen=True)
class Loop:
    """It hands each step's results from one part to the next, and no part reaches back."""

    trainer: Trainer
    algorithm: Algorithm
    meter: StepMeter
    guard: Guard
    updater: Updater
    evaluator: Evaluator
    sinks: Sinks
    rollouts: RolloutLog
    callbacks: Callbacks
    saver: Saver
    best: Best

    def run(self, schedule: Schedule, batches: Iterator[Any], progress: Progress) -> Ending:
        """Take the schedule's steps, each on the next of `batches`."""
        if self.best.out_of_patience(progress):  # A kill came between the last save and the export.
            return Ending(progress.step, out_of_patience=True)
        for step in schedule:
            with self.meter.measuring(step):
                with self._saving_if_a_reward_fails(progress):
                    output = self.algorithm.step(self.trainer, self.meter.load(batches))
                stats, verdict = self._update(step, output, progress)
                self.rollouts.write(step, output.rollouts)
                metrics = self.meter.finish(step, stats, updated=verdict.update)
                progress = verdict.progress
                with self._saving_if_a_reward_fails(progress, metrics):
                    metrics |= {} if verdict.error else self.evaluator.after(step)
                self.sinks.write(step.number, metrics)
                self.callbacks.notify(StepEnded(step.number, MappingProxyType(metrics)))
                stopping = self.callbacks.ask_to_stop() or bool(stats.exit_status)
                if verdict.error:
                    raise verdict.error
                progress, is_best = self.best.judge(progress, metrics)
                self.saver.export_if_due(step, is_best=is_best)
                stopping |= (out_of_patience := self.best.out_of_patience(progress))
                self.saver.save_if_due(
                    progress, by_the_clock=stats.save_is_due, last=stopping or step.number == schedule.stop
                )
                # A callback may also have raised StopTraining on hearing of that checkpoint.
                if (by_callback := self.callbacks.ask_to_stop()) or stopping:
                    self.saver.save_if_due(progress, last=True)
                    self.callbacks.raise_failure()
                    return Ending(step.number, stats.exit_status, by_callback, out_of_patience)
        return Ending(schedule.stop)

    def _update(self, step: Step, first: StepOutput, progress: Progress) -> tuple[StepStats, Verdict]:
        """Judge and apply each of the step's gradients, up to one that is not applied."""
        each = []
        for output in chain([first], self.algorithm.further_updates(self.trainer)):
            each.append(self.meter.collect(step, output))
            verdict = self.guard.judge(step, each[-1], progress)
            self.updater.apply(step, update=verdict.update)
            progress = replace(progress, tokens=verdict.progress.tokens)
            if not verdict.update:
                break
        return StepStats.joined(each), verdict

    @contextmanager
    def _saving_if_a_reward_fails(
        self, progress: Progress, metrics: Mapping[str, float] | None = None
    ) -> Iterator[None]:
        """The weights are then those of a whole step, whose `metrics` may be yet to write."""
        try:
            yield
        except (RewardError, ScoringInterrupted) as error:
            if metrics:
                self.sinks.write(progress.step, metrics)
            if not progress.step:
                raise
            self.saver.save_if_due(progress, last=True)
            if isinstance(error, ScoringInterrupted):
                raise ScoringInterrupted(error.signal, progress.step) from None
            saved = f"Step {progress.step} is saved{' without its evaluation' if metrics else ''}"
            raise RewardError(f"{error}\n{saved}, and the same command goes on.") from error
