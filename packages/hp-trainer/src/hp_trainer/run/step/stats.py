"""Measuring a step. All that the ranks must agree on shares the gradient norm's collective."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from hp_base import InputError
from hp_profiler import section
from hp_trainer.data.schedule import Step
from hp_trainer.run.saver import Saver
from hp_trainer.runtime.signals import Stopper
from hp_trainer.runtime.watchdog import Watchdog
from hp_trainer.telemetry.metrics import named_metrics
from hp_trainer.telemetry.monitor import LocalMonitor
from hp_trainer.telemetry.profiling import Profiling
from hp_trainer.telemetry.throughput import RankWork, Throughput
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import EngineOutput
from hp_trainer.trainer.module import BackwardPass, TrainModule
from hp_trainer.trainer.outputs import StepOutput

T = TypeVar("T")


class _Votes(NamedTuple):
    """What one rank adds to the sums over all ranks, beside its RankWork."""

    embedding_over_threshold: Tensor
    save_is_due: Tensor
    stop: Tensor  # as from `Stopper.votes`
    routed_tokens: Tensor  # [layers, experts]


@dataclass(frozen=True)
class StepStats:
    """A step between its backward pass and its update.

    Only `passes` and `local_norms` differ between ranks.
    """

    loss: float
    grad_norm: float
    metrics: dict[str, float]
    passes: Sequence[BackwardPass]
    local_norms: dict[str, float]  # by parameter, where they were measured
    embedding_over_threshold: bool  # on any rank
    save_is_due: bool  # by any rank's clock
    exit_status: int  # 0 unless a signal or the deadline ends the run

    @classmethod
    def joined(cls, updates: Sequence["StepStats"]) -> "StepStats":
        """Return the last update's stats, with the passes of all and the mean of each metric."""
        names = dict.fromkeys(name for one in updates for name in one.metrics)
        metrics = {name: fmean(one.metrics[name] for one in updates if name in one.metrics) for name in names}
        passes = [own for one in updates for own in one.passes]
        return replace(updates[-1], metrics=metrics, passes=passes) if len(updates) > 1 else updates[0]


@dataclass(frozen=True)
class StepMeter:
    """It wraps each step in the profiler and the clocks, and collects the step's stats and metrics."""

    module: TrainModule
    source_names: Sequence[str]
    monitor: LocalMonitor
    throughput: Throughput
    profiling: Profiling
    stopper: Stopper
    saver: Saver
    watchdog: Watchdog
    with_first_step: dict[str, float] = field(default_factory=dict)  # metrics of what came before training

    @contextmanager
    def measuring(self, step: Step) -> Iterator[None]:
        with self.profiling.step(step.number):
            self.watchdog.beat()
            self.stopper.begin_step()
            self.throughput.meter.restart_clock()
            self.monitor.begin(step.number)
            self.module.also_sum = self._of_this_rank
            self.module.before_repeat = lambda: self.monitor.begin(step.number)
            yield

    def load(self, batches: Iterator[T]) -> T:
        """Return the next batch, and time the wait for it."""
        with section("data"):
            batch = next(batches)
        self.throughput.data_loaded()
        return batch

    def collect(self, step: Step, output: StepOutput) -> StepStats:
        """Return the stats of the backward passes that the algorithm has just made."""
        if not (isinstance(output, StepOutput) and (passes := self.module.passes)):
            raise InputError(
                f"the algorithm left no gradients in step {step.number}, or returned no StepOutput.\n"
                "End its `step` with `return trainer.forward_backward(...)`."
            )
        self.watchdog.beat()
        self.throughput.ranks_synchronized()
        norm, votes = passes[-1].grad_norm, _Votes(*(passes[-1].extra_sums[name] for name in _Votes._fields))
        metrics = named_metrics("training", "total_loss", output, self.source_names)
        metrics["training/grad_norm"] = norm
        metrics["training/lr"] = max(self.module.optimizer.learning_rates(factor=step.lr_factor))
        if self.module.spec.parallel.compute_dtype == torch.float16:
            metrics["training/loss_scale"] = self.module.counters.loss_scale
        metrics |= self.monitor.write(step.number, output.loss, norm, votes.routed_tokens)
        status = 0 if step.last else self.stopper.exit_status(votes.stop.tolist())
        over, save = bool(votes.embedding_over_threshold), bool(votes.save_is_due)
        return StepStats(output.loss, norm, metrics, passes, self.monitor.norms, over, save, status)

    def finish(self, step: Step, stats: StepStats, *, updated: bool) -> dict[str, float]:
        """Stop the step's clock, and return all of its metrics."""
        work = [RankWork(*(one.extra_sums[name] for name in RankWork._fields)) for one in stats.passes]
        speed = self.throughput.metrics(step.records, [one.batch for one in stats.passes], work)
        speed |= self.with_first_step if step.number == 1 else {}
        return stats.metrics | ({} if updated else {"training/skipped": 1}) | speed

    def _of_this_rank(self, batch: GlobalBatch, output: EngineOutput) -> dict[str, Tensor]:
        self.profiling.after_backward(self.module)
        work, routed = self.throughput.of_this_rank(batch, output), self.monitor.measure(batch, output)
        threshold = self.module.spec.config.monitor.embedding_local_norm_threshold or math.inf
        votes = _Votes(
            torch.tensor(self.monitor.norms.get(self.module.model.embedding_name, 0) > threshold),
            torch.tensor(self.saver.time_is_up()),
            torch.tensor(self.stopper.votes(self.saver.seconds_to_stop)),
            routed,
        )
        return work._asdict() | votes._asdict()
