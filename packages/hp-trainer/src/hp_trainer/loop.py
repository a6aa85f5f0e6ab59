"""The one training loop."""

import gc
import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from hp_mesh import MeshContext
from hp_monitor import Consumed, Meter
from hp_trainer.config.schema import Training
from hp_trainer.engine import Engine, empty_cache
from hp_trainer.errors import TrainingError
from hp_trainer.feed import Feed, Work, by_source
from hp_trainer.job import Job
from hp_trainer.optimizer import AdamW, clip_divisor
from hp_trainer.proof.integration import Integration
from hp_trainer.reporting import Reporter
from hp_trainer.saving import Saver, is_due
from hp_trainer.schedule import Step


@dataclass(frozen=True)
class Loop:
    job: Job
    mesh: MeshContext
    engine: Engine
    optimizer: AdamW
    feed: Feed
    saver: Saver
    reporter: Reporter

    def run(self, evidence: Integration | None = None) -> None:
        """`evidence` is taken on the first step."""
        training, weights, mesh = self.job.config.training, self.engine.weights, self.mesh
        evaluates = len(self.feed.dataset.eval_records) > 0
        if evaluates and self.job.start is None:
            self.reporter.write(0, self._evaluate())
        meter = Meter(mesh.device, Consumed(self.job.progress.records, self.job.progress.tokens))
        for step, work in self.feed.steps(self.job.schedule):
            _seed_dropout(training.seed, step.number, mesh)
            reported = self.engine.forward_backward(work.batches, work.totals)
            shared = work.sums(reported, mesh.device) | {"save": torch.tensor(self.saver.time_is_up())}
            norm, totals = weights.gradient_norm(also_sum=shared)
            metrics = self._losses(work, totals) | {"training/grad_norm": norm}
            if evidence:
                evidence.check_gradients()
            self._refuse_non_finite(step, work, metrics)
            clip = clip_divisor(norm, training.max_grad_norm)
            metrics["training/lr"] = self.optimizer.step(step.number, step.lr_factor, clip)
            weights.after_update()
            if evidence:
                evidence.check_replicas()
                evidence = None
            _tidy(step, training, mesh.device)
            metrics |= meter.record(work.sizes)
            if evaluates and _evaluation_is_due(step, training):
                metrics |= self._evaluate()
            self.reporter.write(step.number, metrics)
            self.saver.after(
                step, meter.consumed.tokens, metrics.get("eval/loss"), time_is_up=bool(totals["save"])
            )
            meter.restart_clock()

    def _losses(self, work: Work, totals: dict[str, torch.Tensor]) -> dict[str, float]:
        names = self.feed.dataset.corpus.names
        return work.losses(totals) | by_source("training/loss", names, totals["sources"], work.weights)

    def _evaluate(self) -> dict[str, float]:
        names, device = self.feed.dataset.eval_corpus.names, self.mesh.device
        sums, weights = torch.zeros(len(names), device=device), torch.zeros(len(names), dtype=torch.float64)
        for work in self.feed.evaluation():
            sums += work.sums(self.engine.evaluate(work.batches), device)["sources"]
            weights += work.weights
        sums = self.mesh.sum({"losses": sums})["losses"]
        return {"eval/loss": float(sums.sum() / weights.sum())} | by_source("eval/loss", names, sums, weights)

    def _refuse_non_finite(self, step: Step, work: Work, metrics: dict[str, float]) -> None:
        loss, norm = metrics["training/total_loss"], metrics["training/grad_norm"]
        if not (math.isfinite(loss) and math.isfinite(norm)):
            self.reporter.write(step.number, metrics)
            origins = "; ".join(str(self.feed.dataset.corpus.origin(record)) for record in work.records[:8])
            raise TrainingError(
                f"step {step.number} has the loss {loss} and the gradient norm {norm}; the weights were "
                "not updated.\n"
                f"Its records include {origins}.\nTry a lower optimizer.lr, or training.precision=fp32."
            )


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
