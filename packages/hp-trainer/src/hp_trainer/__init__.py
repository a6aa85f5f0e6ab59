"""The Trainer, the run around it, and the commands that hp's apps share.

Importing this loads no torch, so that `--help` and a config's errors come at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hp_base import InputError, TrainingError
from hp_trainer.app import App, Example
from hp_trainer.cli.main import main
from hp_trainer.config.needs import Needs, OtherModel, Rewards
from hp_trainer.config.schema import Config
from hp_trainer.config.values import AppSection
from hp_trainer.errors import StopTraining
from hp_trainer.events import CheckpointSaved, Event, Result, StepEnded
from hp_trainer.run.entry import train
from hp_trainer.trainer.outputs import Rollout, StepOutput, UpdateOutput

if TYPE_CHECKING:
    from hp_trainer.algorithms.base import Algorithm, Score
    from hp_trainer.trainer.frozen.teacher import Distillation
    from hp_trainer.trainer.losses.groups import GroupLoss
    from hp_trainer.trainer.trainer import Trainer

__all__ = [
    "Algorithm",
    "App",
    "AppSection",
    "CheckpointSaved",
    "Config",
    "Distillation",
    "Event",
    "Example",
    "GroupLoss",
    "InputError",
    "Needs",
    "OtherModel",
    "Result",
    "Rewards",
    "Rollout",
    "Score",
    "StepEnded",
    "StepOutput",
    "StopTraining",
    "Trainer",
    "TrainingError",
    "UpdateOutput",
    "main",
    "train",
]

_NEEDING_TORCH = {
    "Algorithm": "hp_trainer.algorithms.base",
    "Score": "hp_trainer.algorithms.base",
    "Distillation": "hp_trainer.trainer.frozen.teacher",
    "GroupLoss": "hp_trainer.trainer.losses.groups",
    "Trainer": "hp_trainer.trainer.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEEDING_TORCH[name]), name)
