"""The config, the one training loop, checkpoints, and the commands that hp's apps share.

Importing this loads no torch, so that `--help` and a config's errors come at once.
"""

from hp_trainer.app import App, Example
from hp_trainer.cli import main
from hp_trainer.entry import train
from hp_trainer.errors import InputError, TrainingError
from hp_trainer.events import CheckpointSaved, Event, Result, StepEnded

__all__ = [
    "App",
    "CheckpointSaved",
    "Event",
    "Example",
    "InputError",
    "Result",
    "StepEnded",
    "TrainingError",
    "main",
    "train",
]
