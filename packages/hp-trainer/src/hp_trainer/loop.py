"""The one training loop."""

import gc
import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch

from hp_mesh import MeshContext
from hp_profiler import section
from hp_trainer.answers import answer_some
from hp_trainer.config.schema import Training
from hp_trainer.engine import Engine, empty_cache
from hp_trainer.feed import Feed, Work, by_source
from hp_trainer.guard import Guard
from hp_trainer.job import Job
from hp_trainer.observer import Observer
from hp_trainer.optimizer import Optimizer, clip_divisor
from hp_trainer.proof.integration import Integration
from hp_trainer.reporting import Reporter
from hp_trainer.saving import Saver, is_due
from hp_trainer.schedule import Step
from hp_trainer.stopping import Stopper
from hp_trainer.tracing import Tracing
from hp_trainer.watchdog import Watchdog


@dataclass(frozen=True)
class Loop:
    job: Job
    mesh: MeshContext
    engine: Engine
    optimizer: Optimizer
    feed: Feed
    saver: Saver
    reporter: Reporter
    observer: Observer
    guard: Guard
    stopper: Stopper
    tracing: Tracing
    watchdog: Watchdog

    def run(self, evidence: Integration | None = None) -> tuple[int, int]:
        """The last step, and the exit status if it was an early one. `evidence` is taken on the first."""
        training, schedule, observer = self.job.config.training, self.job.schedule, self.observer
        evaluates = len(self.feed.dataset.eval_records) > 0
        if evaluates and self.job.start is None:
            self.reporter.write(0, self._evaluate(0))
        with closing(self.feed.works(schedule)) as works:
            for step in schedule:
                with self.tracing.step(step.number):
                    self.watchdog.beat()
                    observer.meter.restart_clock()
                    with section("data"):
                        work = next(works)
                    metrics, totals = self._learn(step, work, evidence)
                    evidence, status = None, 0 if step.last else self.stopper.status(totals["stop"].tolist())
                    _tidy(step, training, self.mesh.device)
                    metrics |= observer.pace(work, totals)
                    if evaluates and _evaluation_is_due(step, training) and not self.guard.refusal:
                        metrics |= self._evaluate(step.number)
                    self.reporter.write(step.number, metrics)
                    if self.guard.refusal:
                        raise self.guard.refusal
                    progress = self.guard.progress(step, observer.meter.consumed.tokens)
                    self.watchdog.beat(writing=True)
                    with section("checkpoint"):
                        self.saver.after(
                            step,
                            progress,
                            metrics.get("eval/loss"),
                            time_is_up=bool(totals["save"]),
                            stopping=bool(status),
                        )
                if status:
                    return step.number, status
        return schedule.stop, 0

    def _learn(
        self, step: Step, work: Work, evidence: Integration | None
    ) -> tuple[dict[str, float], dict[str, torch.Tensor]]:
        training, weights, mesh = self.job.config.training, self.engine.weights, self.mesh
        self.observer.before(step)
        _seed_dropout(training.seed, step.number, mesh)
        reported = self.engine.forward_backward(work.batches, work.totals)
        self.tracing.after_backward(weights, self.optimizer)
        shared = work.sums(reported, mesh.device) | self.observer.shared(work, reported) | self.guard.shared()
        shared["save"] = torch.tensor(self.saver.time_is_up())
        shared["stop"] = torch.tensor(self.stopper.wishes(self.saver.seconds_to_stop))
        norm, totals = weights.gradient_norm(also_sum=shared)
        self.watchdog.beat()
        metrics = self._losses(work, totals) | {
            "training/grad_norm": norm,
            "training/lr": self.optimizer.rate(step.lr_factor),
        }
        metrics |= self.observer.after(step, totals, metrics)
        if evidence:
            evidence.check_gradients()
        accepted = self.guard.accepts(step, work, reported, metrics, totals)
        with section("optimizer"):
            if accepted:
                self.optimizer.step(
                    step.number - self.guard.counts.skipped,
                    step.lr_factor,
                    clip_divisor(norm, training.max_grad_norm),
                )
            weights.after_update()
        if evidence:
            evidence.check_replicas()
        return metrics | ({} if accepted else {"training/skipped": 1}), totals

    def _losses(self, work: Work, totals: dict[str, torch.Tensor]) -> dict[str, float]:
        names = self.feed.dataset.corpus.names
        return work.losses(totals) | by_source("training/loss", names, totals["sources"], work.weights)

    def _evaluate(self, step: int) -> dict[str, float]:
        names, device = self.feed.dataset.eval_corpus.names, self.mesh.device
        sums, weights = torch.zeros(len(names), device=device), torch.zeros(len(names), dtype=torch.float64)
        with section("evaluation"), self.stopper.evaluating():
            for work in self.feed.evaluation():
                self.watchdog.beat()
                sums += work.sums(self.engine.evaluate(work.batches), device)["sources"]
                weights += work.weights
            sums = self.mesh.sum({"losses": sums})["losses"]
            if self.job.config.monitor.eval_answers:
                self.watchdog.beat(writing=True)
                answer_some(self.job, step, self.saver.write_model, self.mesh)
        return {"eval/loss": float(sums.sum() / weights.sum())} | by_source("eval/loss", names, sums, weights)


@contextmanager
def process_settings(training: Training) -> Iterator[None]:
    """Settings of the whole process, put back afterwards for a caller that goes on."""
    collecting, deterministic = gc.isenabled(), torch.are_deterministic_algorithms_enabled()
    if training.gc_steps:
        # Otherwise each rank pauses at its own moment, and all the others wait.
        gc.disable()
    torch.use_deterministic_algorithms(deterministic or training.enable_full_determinism)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(deterministic)
        if collecting:
            gc.enable()


def _seed_dropout(seed: int, step: int, mesh: MeshContext) -> None:
    """TP ranks hold the same activations, and so get the same seed."""
    place = f"{seed} {step} {mesh.dp_cp.rank} {mesh.pp.rank}"
    value = int.from_bytes(hashlib.blake2b(place.encode(), digest_size=7).digest())
    torch.default_generator.manual_seed(value)
    if mesh.device.type != "cpu":
        torch.get_device_module(mesh.device).manual_seed(value)


def _evaluation_is_due(step: Step, training: Training) -> bool:
    at_epoch = step.ends_epoch is not None and is_due(step.ends_epoch, training.eval_epochs)
    return step.last or at_epoch or is_due(step.number, training.eval_steps)


def _tidy(step: Step, training: Training, device: torch.device) -> None:
    if is_due(step.number, training.gc_steps):
        gc.collect()
    if is_due(step.number, training.empty_cache_steps):
        empty_cache(device)
