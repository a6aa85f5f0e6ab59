"""A step's metrics: its losses, how much it computed and how fast, and which rank was slowest."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from hp_monitor import Consumed, Meter, StepSizes, peak_tflops
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.data.schedule import Step
from hp_trainer.run.prepare import RunSpec
from hp_trainer.trainer.module import BackwardPass, TrainModule
from hp_trainer.trainer.tally import RADIX, Sums

_PEAK_SECONDS, _TOY_BYTES = 0.4, 1 << 24


class StepMeter(RunCallback):
    """It also reads the ranks' votes to save or stop, which travel with the gradient norm."""

    def __init__(self, run: RunSpec, module: TrainModule) -> None:
        assert module.tally
        self._module, self._tally, self._stopper = module, module.tally, run.supervisor.stopper
        self._sources, self._passes = run.data.dataset.corpus.names, list[BackwardPass]()
        mesh, dtype = module.mesh, module.spec.parallel.compute_dtype
        # A toy model's run is too short to spend long on measuring.
        seconds = _PEAK_SECONDS if run.setup.loader.nbytes > _TOY_BYTES else 0
        peak = run.config.metrics.peak_tflops or peak_tflops(mesh.device, dtype, seconds=seconds)
        consumed = Consumed(run.progress.records, run.progress.tokens)
        self._meter = Meter(mesh.device, consumed, peak_tflops=sum(mesh.gather_objects(peak)))
        self._tally.synchronized = time.perf_counter()

    @contextmanager
    def around_step(self, step: Step) -> Iterator[None]:
        self._module.beat()
        self._stopper.begin_step()
        self._meter.restart_clock()
        self._began = time.perf_counter()
        yield

    def on_batch(self, state: RunState) -> RunState:
        self._tally.loaded = time.perf_counter()
        return state.logging({"performance/data_time": self._tally.loaded - self._began})

    def on_gradient(self, state: RunState) -> RunState:
        module, step, last = self._module, state.step, self._module.passes[-1]
        module.beat()
        self._tally.synchronized = time.perf_counter()
        self._passes += module.passes
        metrics = state.output.named("training", "total_loss", self._sources)
        metrics["training/grad_norm"] = last.grad_norm
        metrics["training/lr"] = max(module.optimizer.learning_rates(factor=step.lr_factor))
        if module.spec.parallel.compute_dtype == torch.float16:
            metrics["training/loss_scale"] = module.counters.loss_scale
        sums = Sums.among(last.extra_sums)
        status = 0 if step.last else self._stopper.exit_status(sums.stop.tolist())
        return replace(state.logging(metrics), exit_status=status, save_is_due=bool(sums.save_is_due))

    def on_step_end(self, state: RunState) -> RunState:
        batches = [one.batch for one in self._passes]
        sums = [Sums.among(one.extra_sums) for one in self._passes]
        self._passes, metrics = [], dict[str, float]({} if state.update else {"training/skipped": 1})
        if len(busy := sums[0].busy_seconds) > 1:
            metrics["performance/slowest_rank"] = int(busy.argmax())
            metrics["performance/slowest_rank_lag"] = float(busy.max() - busy.min())
        sizes = StepSizes(
            state.step.records,
            sum(batch.tokens for batch in batches),
            sum(batch.targets for batch in batches),
            sum(float(one.flops) for one in sums),
            sum(int(high) * RADIX + int(low) for high, low in (one.shared_tokens.tolist() for one in sums)),
        )
        return state.logging(metrics | self._meter.record(sizes))
