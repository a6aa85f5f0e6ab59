"""A step's update, with the checks and the housekeeping that the config puts around it."""

import gc

import torch

from hp_profiler import section
from hp_trainer.config.sections.training import Training
from hp_trainer.data.schedule import Step, is_due
from hp_trainer.trainer.engine import empty_cache
from hp_trainer.trainer.trainer import Trainer
from hp_trainer.verify.invariants import Invariants


class Updater:
    """With `invariants`, the first step's gradients and its updated replicas are checked."""

    def __init__(
        self, trainer: Trainer, training: Training, device: torch.device, invariants: Invariants | None
    ) -> None:
        self._trainer, self._training, self._device, self._invariants = trainer, training, device, invariants

    def apply(self, step: Step, *, update: bool) -> None:
        """Update the weights at the step's rate, or only drop the gradients."""
        invariants, self._invariants = self._invariants, None
        if invariants:
            invariants.check_gradients()
        with section("optimizer"):
            if update:
                self._trainer.optimizer_step(lr_factor=step.lr_factor)
            else:
                self._trainer.zero_grad()
        if invariants:
            invariants.check_replicas()
        if is_due(step.number, self._training.gc_steps):
            gc.collect()
        if is_due(step.number, self._training.empty_cache_steps):
            empty_cache(self._device)
