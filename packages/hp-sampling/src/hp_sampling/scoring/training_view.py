"""What a scoring function may see of its run, and log to it, under TRL's names."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class TrainerState:
    """The part of transformers' class that hp fills in. Another attribute is an error, and not a default."""

    global_step: int = 0  # the steps that have ended
    max_steps: int = 0
    epoch: float = 0.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass
class Logged:
    """What the functions have logged in one call of a Scorer."""

    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    columns: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns[str(column)].extend(values)
