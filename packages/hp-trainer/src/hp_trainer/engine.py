"""What runs a step's micro-batches through the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from hp_data import Batch
from hp_mesh import MeshContext
from hp_models import Stage
from hp_parallel import ParallelConfig, Weights, distribute
from hp_trainer.config.schema import Config


@dataclass(frozen=True)
class Needs:
    """What an engine asks of the packer."""

    equal_counts: bool
    alone_above: int | None


class Engine(Protocol):
    """Both methods give each batch's [targets] losses on this rank, unweighted and on the device."""

    weights: Weights
    needs: Needs

    def forward_backward(self, batches: Sequence[Batch], normalizer: float) -> list[torch.Tensor]:
        """Leave in `weights` the gradient of all ranks' weighted loss sum over `normalizer`."""

    def evaluate(self, batches: Sequence[Batch]) -> list[torch.Tensor]: ...


EngineFactory = Callable[[Stage, MeshContext, ParallelConfig, Config], Engine]


class EagerEngine:
    def __init__(self, stage: Stage, mesh: MeshContext, parallel: ParallelConfig, config: Config) -> None:
        self._stage, self._device = stage, mesh.device
        self._empty_cache = config.training.empty_cache_before_backward
        self.weights = distribute(stage, stage.blocks, mesh, parallel, names_from=stage.model)
        self.needs = Needs(self.weights.in_lockstep, stage.alone_above)

    def forward_backward(self, batches: Sequence[Batch], normalizer: float) -> list[torch.Tensor]:
        losses: list[torch.Tensor] = []
        for batch in batches:
            self.weights.before_micro_batch(last=len(losses) == len(batches) - 1)
            total, per_row = self._forward(batch, normalizer)
            if self._empty_cache:
                empty_cache(self._device)
            total.backward()
            losses.append(per_row)
        self.weights.finish_gradients()
        return losses

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> list[torch.Tensor]:
        self._stage.eval()
        losses = [self._forward(batch, 1.0)[1] for batch in batches]
        self._stage.train()
        return losses

    def _forward(self, batch: Batch, normalizer: float) -> tuple[torch.Tensor, torch.Tensor]:
        tensors = (
            batch.input_ids,
            batch.positions,
            batch.loss_positions,
            batch.targets,
            batch.weights / normalizer,
        )
        ids, positions, *supervision = (tensor.to(self._device, non_blocking=True) for tensor in tensors)
        total, per_row = self._stage(ids, positions, batch.bounds, *supervision)
        return total, per_row


def empty_cache(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.empty_cache()
