"""The Trainer, the run around it, and the commands that hp's apps share.

Importing this loads no torch, so that `--help` and a config's errors come at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

from hp_base import InputError, TrainingError
from hp_trainer.app import App, Example
from hp_trainer.cli.main import main
from hp_trainer.config.schema import Config
from hp_trainer.config.values import AppSection
from hp_trainer.errors import ScoringFailed, StopTraining
from hp_trainer.events import CheckpointSaved, Event, Prediction, Result, StepEnded, StepOutput, UpdateOutput
from hp_trainer.inference.entry import evaluate, predict
from hp_trainer.needs import Needs, OtherModel
from hp_trainer.run.entry import train

if TYPE_CHECKING:
    from hp_trainer.algorithm import Algorithm, RunContext
    from hp_trainer.callback import RunCallback, RunState
    from hp_trainer.trainer.losses import GroupLoss
    from hp_trainer.trainer.teacher import Distillation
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
    "Prediction",
    "Result",
    "RunCallback",
    "RunContext",
    "RunState",
    "ScoringFailed",
    "StepEnded",
    "StepOutput",
    "StopTraining",
    "Trainer",
    "TrainingError",
    "UpdateOutput",
    "evaluate",
    "main",
    "predict",
    "train",
]

_NEEDING_TORCH = {
    "Algorithm": "hp_trainer.algorithm",
    "RunContext": "hp_trainer.algorithm",
    "RunCallback": "hp_trainer.callback",
    "RunState": "hp_trainer.callback",
    "Distillation": "hp_trainer.trainer.teacher",
    "GroupLoss": "hp_trainer.trainer.losses",
    "Trainer": "hp_trainer.trainer.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEEDING_TORCH[name]), name)
