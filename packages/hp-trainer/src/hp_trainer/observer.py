"""What a step is measured by beside its loss: work done, the ranks' pace, and the training-state monitor."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hp_mesh import MeshContext
from hp_models import Inputs
from hp_monitor import (
    Consumed,
    Forgiving,
    Meter,
    Sink,
    StateMonitor,
    TensorBoard,
    expert_metrics,
    peak_tflops,
)
from hp_parallel import Weights
from hp_trainer.costs import Costs
from hp_trainer.engine import Reported
from hp_trainer.feed import Work
from hp_trainer.job import Job
from hp_trainer.reporting import Reporter
from hp_trainer.schedule import Step

_RADIX = 4096
_PEAK_SECONDS, _TOY_BYTES = 0.4, 1 << 24


class Observer:
    """For each step: `before`, `shared` after the backward, and `after` with the ranks' sums of that."""

    def __init__(
        self, job: Job, costs: Costs, weights: Weights, mesh: MeshContext, reporter: Reporter
    ) -> None:
        config, self._settings, self._stage = job.config, job.config.monitor, job.stage
        self._costs, self._weights, self._mesh = costs, weights, mesh
        # A toy model's run is too short to spend long on measuring.
        seconds = _PEAK_SECONDS * (job.weights.nbytes > _TOY_BYTES)
        dtype = job.laid_out.parallel.compute_dtype
        peak = config.metrics.peak_tflops or peak_tflops(mesh.device, dtype, seconds=seconds)
        consumed = Consumed(job.progress.records, job.progress.tokens)
        self.meter = Meter(mesh.device, consumed, peak_tflops=sum(mesh.gather_objects(peak)))
        self.state = StateMonitor(self._settings.target, invert=self._settings.invert)
        self._checks = any(
            (
                self._settings.check_for_nan_in_loss_and_grad,
                config.debug.check_nan_inf,
                self._settings.embedding_local_norm_threshold,
            )
        )
        self._boards: dict[str, Sink] = {}
        self._global: Sink | None = None
        if self._settings.monitor_on:
            folder = Path(self._settings.dump_path or job.folder.path).expanduser() / "tensorboard"
            # Two writers in one folder would hide each other's events.
            shares = reporter.board and folder.resolve().parent == job.folder.path.resolve()
            for name in [f"rank_{mesh.rank}"] + ["global"] * (mesh.rank == 0 and not shares):
                self._boards[name] = Forgiving(
                    "TensorBoard", partial(TensorBoard, folder / name, first_step=reporter.first_step)
                )
            self._global = self._boards.get("global", reporter.board)
        self._due, self._losses = False, list[float]()
        self._since = self._began = time.perf_counter()
        self._routed, self._local = dict[str, Tensor](), dict[str, float]()

    def before(self, step: Step) -> None:
        self._began = time.perf_counter()
        self._due = self._settings.monitor_on and step.number % self._settings.step_interval == 0
        self._weights.on_local_gradient = self.state.add if self._due or self._checks else None
        routers = self._stage.routers
        self._routed = {
            name: torch.zeros(routers.experts, device=self._mesh.device)
            for name in routers.names
            if self._due
        }
        self._stage.on_routing = self._count_routes if self._routed else None

    def shared(self, work: Work, reported: Reported) -> dict[str, Tensor]:
        mesh, self._stage.on_routing = self._mesh, None
        busy = torch.zeros(mesh.size)
        # Ranks that wait for each other in every block all end together.
        together = self._weights.in_lockstep or mesh.layout.splits_the_model
        busy[mesh.rank] = (self._began if together else reported.ended) - self._since
        reports = not (mesh.tp.rank or mesh.cp.rank or mesh.pp.rank)
        self._losses = self._local_losses(work, reported) if self._due else []
        self._local = self.state.measure(self._losses)
        shared_tokens = sum(int(batch.shared.sum()) for batch in work.batches)
        routed = {"routed": torch.stack(list(self._routed.values()))} if self._routed else {}
        return {
            "busy": busy,
            "other_flops": torch.tensor(
                float(self._costs.of_media(work) - self._costs.saved(work)) * reports
            ),
            # In two parts, each of which an fp32 sum holds exactly.
            "shared_tokens": torch.tensor(divmod(shared_tokens * reports, _RADIX)),
        } | routed

    def after(
        self, step: Step, totals: Mapping[str, Tensor], metrics: Mapping[str, float]
    ) -> dict[str, float]:
        """Writes the monitor's tags, and returns further metrics."""
        self._since, found = time.perf_counter(), {}
        if len(busy := totals["busy"]) > 1:
            found = {
                "performance/slowest_rank": int(busy.argmax()),
                "performance/slowest_rank_lag": float(busy.max() - busy.min()),
            }
        if self._due:
            experts = expert_metrics(totals["routed"].tolist()) if self._routed else {}
            found |= {name: value for name, value in experts.items() if "/load/" not in name}
            if self._global:
                tags = {
                    "loss/global_loss": metrics["training/total_loss"],
                    "grad/global_grad_norm": metrics["training/grad_norm"],
                }
                self._global.write(
                    step.number, tags | {name: value for name, value in experts.items() if name not in found}
                )
            for tag, value in [*(("loss/local_loss", loss) for loss in self._losses), *self._local.items()]:
                self._write_local(step.number, tag, value)
        return found

    def pace(self, work: Work, totals: Mapping[str, Tensor]) -> dict[str, float]:
        """Call as the step ends."""
        flops = self._costs.of_text(work) + float(totals["other_flops"])
        high, low = map(int, totals["shared_tokens"].tolist())
        return self.meter.record(replace(work.sizes, flops=flops, shared_tokens=high * _RADIX + low))

    def close(self) -> None:
        for board in self._boards.values():
            board.close()

    def _local_losses(self, work: Work, reported: Reported) -> list[float]:
        """Each micro-batch's mean. The ranks that compute one together each have a part of its sum."""
        mesh, rows = self._mesh, zip(work.batches, reported.per_row, strict=True)
        own = [float(per_row.cpu() @ batch.weights) for batch, per_row in rows]
        parts = [sums for rank, sums in mesh.gather_objects((mesh.dp.rank, own)) if rank == mesh.dp.rank]
        pairs = zip(map(sum, zip(*parts, strict=True)), work.batches, strict=True)
        return [total / float(batch.weights.sum()) for total, batch in pairs if batch.documents]

    def _write_local(self, step: int, tag: str, value: float) -> None:
        settings = self._settings
        formats = {
            "loss/local": settings.local_loss_format,
            "loss/": settings.device_local_loss_format,
            "grad/local": settings.local_norm_format,
        }
        chosen = next(
            (formats[start] for start in formats if tag.startswith(start)), settings.device_local_norm_format
        )
        if "tensorboard" in chosen:
            self._boards[f"rank_{self._mesh.rank}"].write(step, {tag: value})
        if "log" in chosen:
            # In one write, so that the ranks' lines do not mix.
            print(f"step {step}  rank {self._mesh.rank}  {tag} {value:.6g}\n", end="", flush=True)

    def _count_routes(self, inputs: Inputs, choices: Any) -> None:
        assert inputs.routed
        real = inputs.routed.real.to(self._mesh.device, torch.float32)
        for name, chosen in choices.chosen.items():
            picks = chosen.flatten(0, -2).long()[inputs.routed.rows]
            self._routed[name].index_add_(0, picks.flatten(), real.repeat_interleave(picks.shape[1]))
