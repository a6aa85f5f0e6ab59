"""A GraphCompiler with Adam and a loop."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor, nn

from hp_graph._compat import foreach_mul_, pytree
from hp_graph.compiler import GraphCompiler
from hp_graph.config import GraphParallelPlan, PassConfig, TrainerConfig
from hp_graph.sharding import DTensorLayout
from hp_graph.signature import Dims
from hp_mesh import MeshContext, MeshError, gradient_norm, local_part

_OPTIMIZER_KEYS = ("lr", "grad_clip", "betas", "eps", "weight_decay")


class GraphTrainer:
    """Trains a model with a GraphCompiler and Adam.

    `optimizer_config` has `lr` (by default 1e-4), `grad_clip`, and Adam's `betas`, `eps` and `weight_decay`.
    """

    def __init__(
        self,
        model: nn.Module,
        train_fn: Callable[..., Any],
        pass_config: PassConfig | None = None,
        parallel_plan: GraphParallelPlan | None = None,
        trainer_config: TrainerConfig | None = None,
        optimizer_config: Mapping[str, Any] | None = None,
        device: torch.device | str | None = None,
        mesh_context: MeshContext | None = None,
        dynamic: bool | None = None,
        dynamic_arg_dims: Dims | None = None,
    ) -> None:
        settings = {"lr": 1e-4, **(optimizer_config or {})}
        for key in settings.keys() - _OPTIMIZER_KEYS:
            raise ValueError(f"optimizer_config has no key {key!r}.\nIt has {', '.join(_OPTIMIZER_KEYS)}.")
        self.model, self._clip = model, settings.pop("grad_clip", None)
        self.compiler = GraphCompiler(
            model,
            train_fn,
            pass_config,
            parallel_plan,
            trainer_config,
            device,
            mesh_context,
            dynamic,
            dynamic_arg_dims,
        )
        # A fused kernel takes the tensors of one mesh.
        groups: dict[object, list[nn.Parameter]] = {}
        for parameter in model.parameters():
            groups.setdefault((layout := DTensorLayout.of(parameter)) and layout.mesh, []).append(parameter)
        self.optimizer = torch.optim.Adam(
            [{"params": group} for group in groups.values()], fused=True, **settings
        )

    @property
    def pass_config(self) -> PassConfig:
        return self.compiler.pass_config

    @property
    def device(self) -> torch.device:
        return self.compiler.device

    def compile(self, /, **inputs: Any) -> None:
        """Capture a graph for such inputs, unless there is one. Nothing is computed."""
        self.compiler.compile(**inputs)

    def train_step(self, /, **inputs: Any) -> tuple[Tensor, dict[str, Any]]:
        """Add one batch's gradients to the parameters', capturing a graph if it needs one."""
        return self.compiler.forward_backward(**inputs)

    def optimizer_step(self) -> None:
        """Clip by the global norm, update, and clear the gradients."""
        if self._clip:
            norm, _ = gradient_norm(self.model.parameters(), self.compiler.mesh)
            if not math.isfinite(norm):
                raise FloatingPointError(f"the gradient norm is {norm}; the weights were not updated")
            if norm + 1e-6 > self._clip:
                gradients = [local_part(p.grad) for p in self.model.parameters() if p.grad is not None]
                foreach_mul_(gradients, self._clip / (norm + 1e-6))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def to(self, device: torch.device | str) -> Self:
        """Move the model and the optimizer's state. The next step captures anew."""
        device, mesh = torch.device(device), self.compiler.mesh
        if mesh.size > 1 and device.type != self.device.type:
            raise MeshError(
                f"the ranks' mesh is on {self.device.type}.\nGive GraphTrainer the device instead."
            )
        self.model.to(device)
        self.compiler.device = mesh.device = device
        # Loading puts the state where each parameter is.
        self.optimizer.load_state_dict(self.optimizer.state_dict())
        return self

    def train(
        self,
        data_iterable: Iterable[Mapping[str, Any]],
        max_steps: int | None = None,
        log_interval: int | None = None,
        log_fn: Callable[[int, float], object] | None = None,
    ) -> list[float]:
        """Make one update for each dict of inputs, and return this rank's losses.

        Rank 0 calls `log_fn(step, loss)` every `log_interval` steps, by default 1. An interval alone prints.
        """
        losses, report = [], log_fn or (lambda step, loss: print(f"step {step}  loss {loss:.4f}"))
        for step, inputs in enumerate(islice(data_iterable, max_steps), 1):
            placed = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self.device), dict(inputs))
            losses.append(self.train_step(**placed)[0])
            self.optimizer_step()
            if (log_fn or log_interval) and step % (log_interval or 1) == 0 and self.compiler.mesh.rank == 0:
                report(step, losses[-1].item())
        return [loss.item() for loss in losses]
