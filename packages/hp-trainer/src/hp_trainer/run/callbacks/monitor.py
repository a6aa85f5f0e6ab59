"""The training-state monitor: each rank's own losses, gradient norms and routing, before any reduction."""

from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist

from hp_mesh import to_device
from hp_monitor import Forgiving, Sink, TensorBoard, expert_metrics
from hp_trainer.callback import RunCallback, RunState
from hp_trainer.run.callbacks.sinks import Sinks
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import EngineOutput
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.tally import Sums


class LocalMonitor(RunCallback):
    """It tells the module's Tally what to measure, and writes that out."""

    def __init__(self, module: TrainModule, run_folder: Path, sinks: Sinks) -> None:
        assert module.tally
        config, rank, settings = module.spec.config, module.mesh.rank, module.spec.config.monitor
        self._module, self._tally, self._mesh, self._settings = module, module.tally, module.mesh, settings
        self._guard_needs_norms = bool(
            settings.check_for_nan_in_loss_and_grad
            or config.debug.check_nan_inf
            or settings.embedding_local_norm_threshold
        )
        self._boards: dict[str, Sink] = {}
        self._global: Sink | None = None
        if settings.monitor_on:
            folder = Path(settings.dump_path or run_folder).expanduser() / "tensorboard"
            names = [f"rank_{rank}"]
            # Two writers in one folder would hide each other's events.
            if rank == 0 and not (sinks.board and folder.resolve().parent == run_folder.resolve()):
                names.append("global")
            for name in names:
                board = partial(TensorBoard, folder / name, first_step=sinks.first_step)
                self._boards[name] = Forgiving("TensorBoard", board)
            self._global = self._boards.get("global", sinks.board)
        self._due = False

    def on_batch(self, state: RunState) -> RunState:
        self._due = self._settings.monitor_on and state.step.number % self._settings.step_interval == 0
        self._tally.watch(gradients=self._due or self._guard_needs_norms, routes=self._due)
        return state

    def on_gradient(self, state: RunState) -> RunState:
        if not self._due:
            return state
        step, passes = state.step.number, self._module.passes
        experts = expert_metrics(Sums.among(passes[-1].extra_sums).routed_tokens.tolist())
        loads = {name: value for name, value in experts.items() if "/load/" in name}
        if self._global:
            found = {"loss/global_loss": state.output.loss, "grad/global_grad_norm": passes[-1].grad_norm}
            self._global.write(step, found | loads)
        losses = [loss for one in passes for loss in self._local_losses(one.batch, one.output)]
        means = {"loss/device_accum_local_loss": fmean(losses)} if losses else {}
        for tag, value in [
            *(("loss/local_loss", own) for own in losses),
            *(means | self._tally.gradient_stats).items(),
        ]:
            self._write_local(step, tag, value)
        return state.logging({name: value for name, value in experts.items() if name not in loads})

    def on_step_end(self, state: RunState) -> RunState:
        self._module.model.on_routing = None  # Evaluation's tokens do not count.
        return state

    def close(self) -> None:
        for board in self._boards.values():
            board.close()

    def _local_losses(self, batch: GlobalBatch, output: EngineOutput) -> list[float]:
        """Return each micro-batch's mean cross-entropy.

        The ranks that compute one each hold a part of its sum.
        """
        # A custom loss's weights may be negative.
        mesh, weights = self._mesh, [micro_batch.weights.abs() for micro_batch in batch.micro_batches]
        own = [float(losses.cpu() @ w) for w, losses in zip(weights, output.per_row, strict=True)]
        totals = to_device(torch.tensor(own), mesh.device)
        for axis in (axis for axis in (mesh.tp, mesh.cp, mesh.pp) if axis.size > 1 and own):
            dist.all_reduce(totals, group=axis.group)
        return [total / float(w.sum()) for total, w in zip(totals.tolist(), weights, strict=True) if w.any()]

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
            # One write keeps the ranks' lines from mixing.
            print(f"step {step}  rank {self._mesh.rank}  {tag} {value:.6g}\n", end="", flush=True)
