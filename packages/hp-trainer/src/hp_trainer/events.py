"""What a run tells its callbacks and its caller."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class StepEnded:
    """A step's metrics have been written. `metrics` is its line of metrics.jsonl."""

    step: int
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class CheckpointSaved:
    """A step's checkpoint is complete on disk."""

    step: int
    path: Path


@dataclass(frozen=True)
class Result:
    """`train` returns this to say how it ended. It is also a run's last event."""

    status: Literal[
        "finished", "stopped", "already finished", "already stopped", "interrupted", "out of time"
    ]
    step: int
    output_dir: Path
    model_dir: Path | None  # the export, if there is one
    signal: int = 0  # the number of the signal that interrupted the run


Event = StepEnded | CheckpointSaved | Result
Callback = Callable[[Event], object]
