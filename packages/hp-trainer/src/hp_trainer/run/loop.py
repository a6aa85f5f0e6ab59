"""The training loop. It knows an algorithm only through the Algorithm interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from hp_trainer.algorithms.base import Algorithm
from hp_trainer.checkpoint.state import Progress
from hp_trainer.data.schedule import Schedule
from hp_trainer.events import StepEnded
from hp_trainer.run.best import Best
from hp_trainer.run.callbacks import Callbacks
from hp_trainer.run.evaluation import Evaluator
from hp_trainer.run.saver import Saver
from hp_trainer.run.step.guard import Guard
from hp_trainer.run.step.stats import StepMeter
from hp_trainer.run.step.update import Updater
from hp_trainer.telemetry.sinks import Sinks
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
    callbacks: Callbacks
    saver: Saver
    best: Best

    def run(self, schedule: Schedule, batches: Iterator[Any], progress: Progress) -> Ending:
        """Take the schedule's steps, each on the next of `batches`."""
        if self.best.out_of_patience(progress):  # A kill came between the last save and the export.
            return Ending(progress.step, out_of_patience=True)
        for step in schedule:
            with self.meter.measuring(step):
                output = self.algorithm.step(self.trainer, self.meter.load(batches))
                stats = self.meter.collect(step, output)
                verdict = self.guard.judge(step, stats, progress)
                self.updater.apply(step, update=verdict.update)
                metrics = self.meter.finish(step, stats, updated=verdict.update)
                progress = verdict.progress
                if not verdict.error:
                    metrics |= self.evaluator.after(step)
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
                    return Ending(step.number, stats.exit_status, by_callback, out_of_patience)
        return Ending(schedule.stop)
