"""The training-state monitor: each rank's own losses, gradient norms and routing, before any reduction."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from hp_models import ModelInputs, RouterOutputs
from hp_monitor import Forgiving, Sink, StateMonitor, TensorBoard, expert_metrics
from hp_trainer.telemetry.sinks import Sinks
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import EngineOutput
from hp_trainer.trainer.module import TrainModule


class LocalMonitor:
    """In each step, call `begin`, then `measure` after each backward pass, and then `write`."""

    def __init__(self, module: TrainModule, run_folder: Path, sinks: Sinks) -> None:
        config, rank = module.spec.config, module.mesh.rank
        self._module, self._mesh, self._settings = module, module.mesh, config.monitor
        settings = self._settings
        self._state = StateMonitor(settings.target, invert=settings.invert)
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
        self._due, self._losses = False, list[float]()
        self._routed, self._local = dict[str, Tensor](), dict[str, float]()

    @property
    def norms(self) -> dict[str, float]:
        """This rank's gradient norms by parameter, if they were measured in this step."""
        return self._state.norms

    def begin(self, step: int) -> None:
        model, routers = self._module.model, self._module.model.routers
        self._due = self._settings.monitor_on and step % self._settings.step_interval == 0
        self._module.parameters.on_local_gradient = (
            self._add if self._due or self._guard_needs_norms else None
        )
        names = routers.names if self._due else ()
        self._routed = {name: torch.zeros(routers.experts, device=self._mesh.device) for name in names}
        self._losses, model.on_routing = [], self._count_routes if self._routed else None

    def measure(self, batch: GlobalBatch, output: EngineOutput) -> Tensor:
        """Measure this rank's numbers, and return its count of tokens for each expert [layers, experts]."""
        if self._due:
            self._losses += self._local_losses(batch, output)
        self._local = self._state.measure(self._losses)
        return torch.stack(list(self._routed.values())) if self._routed else torch.zeros(0)

    def write(self, step: int, loss: float, grad_norm: float, routed: Tensor) -> dict[str, float]:
        """Write the monitor's tags if they are due, and return those that belong in the step's metrics."""
        self._module.model.on_routing = None
        if not self._due:
            return {}
        experts = expert_metrics(routed.tolist())
        loads = {name: value for name, value in experts.items() if "/load/" in name}
        if self._global:
            self._global.write(step, {"loss/global_loss": loss, "grad/global_grad_norm": grad_norm} | loads)
        for tag, value in [*(("loss/local_loss", own) for own in self._losses), *self._local.items()]:
            self._write_local(step, tag, value)
        return {name: value for name, value in experts.items() if name not in loads}

    def close(self) -> None:
        for board in self._boards.values():
            board.close()

    def _add(self, name: str, gradient: Tensor) -> None:
        scale = self._module.counters.loss_scale
        self._state.add(name, gradient if scale == 1 else gradient.float() / scale)

    def _local_losses(self, batch: GlobalBatch, output: EngineOutput) -> list[float]:
        """Return each micro-batch's mean cross-entropy.

        The ranks that compute one each hold a part of its sum.
        """
        # A custom loss's weights may be negative.
        mesh, weights = self._mesh, [micro_batch.weights.abs() for micro_batch in batch.micro_batches]
        own = [float(losses.cpu() @ w) for w, losses in zip(weights, output.per_row, strict=True)]
        parts = [sums for rank, sums in mesh.gather_objects((mesh.dp.rank, own)) if rank == mesh.dp.rank]
        totals = map(sum, zip(*parts, strict=True))
        return [total / float(w.sum()) for total, w in zip(totals, weights, strict=True) if w.any()]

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

    def _count_routes(self, inputs: ModelInputs, routers: RouterOutputs) -> None:
        assert inputs.routed
        if not torch.is_grad_enabled():  # A custom loss runs each token once more, without gradients.
            return
        real = inputs.routed.real.to(self._mesh.device, torch.float32)
        for name, chosen in routers.chosen.items():
            picks = chosen.flatten(0, -2).long()[inputs.routed.rows]
            self._routed[name].index_add_(0, picks.flatten(), real.repeat_interleave(picks.shape[1]))
