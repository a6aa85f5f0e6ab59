"""Supervised fine-tuning: the weighted mean cross-entropy of the targets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from hp_data import Sample
from hp_losses import rank_average_scales
from hp_mesh import World
from hp_trainer.algorithms.base import Algorithm
from hp_trainer.runtime.mesh import layout_of
from hp_trainer.trainer.outputs import StepOutput
from hp_trainer.trainer.trainer import Trainer


class SFT(Algorithm):
    """The algorithm of every app that names no other."""

    def prepare(self, trainer: Trainer, records: Sequence[Sequence[Sample]]) -> Sequence[Sample]:
        if self.config.training.loss_aggregation == "rank_average":
            records = _rank_averaged(records, layout_of(self.config, World.current().size).dp)
        return trainer.pack([sample for record in records for sample in record])

    def step(self, trainer: Trainer, records: Sequence[Sample]) -> StepOutput:
        return trainer.forward_backward(records)


def _rank_averaged(records: Sequence[Sequence[Sample]], ranks: int) -> list[list[Sample]]:
    """Scale the weights so that the loss is the mean of the data-parallel ranks' means, as under DDP."""
    totals = [sum(float(sample.weights.sum(dtype=np.float64)) for sample in record) for record in records]
    scales = rank_average_scales(torch.tensor(totals, dtype=torch.float64), ranks).tolist()
    return [
        [replace(sample, weights=sample.weights * np.float32(scale)) for sample in record]
        for record, scale in zip(records, scales, strict=True)
    ]
