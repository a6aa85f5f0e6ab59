"""What a run tells its callbacks and its caller."""

import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hp_trainer.errors import InputError


@dataclass(frozen=True)
class StepEnded:
    step: int
    metrics: Mapping[str, float]  # the step's line of metrics.jsonl


@dataclass(frozen=True)
class CheckpointSaved:
    step: int
    path: Path


@dataclass(frozen=True)
class Result:
    """How `train` ended, and a run's last event."""

    status: Literal[
        "finished", "stopped", "already finished", "already stopped", "interrupted", "out of time"
    ]
    step: int
    output_dir: Path
    model_dir: Path | None  # the export, if there is one
    signal: int = 0  # that interrupted it


Event = StepEnded | CheckpointSaved | Result
Callback = Callable[[Event], object]


def import_callback(path: str) -> Callback:
    """A function that takes an event, or a class whose instances do: `module:name` or `module.name`."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), name)
        callback: Callback = found() if isinstance(found, type) else found
    except Exception as error:  # the user's module may raise anything
        raise InputError(f"training.callbacks: {path} does not load ({error}).\nWrite module:name.") from None
    if not callable(callback):
        raise InputError(
            f"training.callbacks: {path} cannot be called.\nName a function that takes one event."
        )
    return callback
