"""What hp's calls return, and what a run tells its user. All ranks get the same."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NotRequired, TypedDict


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
    # The mean scores of the exported model's answers, by name. Without an export, those of `step`.
    scores: Mapping[str, float] = field(default_factory=dict, hash=False)
    # The rows of metrics.jsonl. A notebook shows a cell's value, and they would fill it.
    history: Sequence[Mapping[str, float]] = field(default_factory=list, hash=False, repr=False)
    verdict: str = ""  # the text with which report.html opens


Event = StepEnded | CheckpointSaved | Result
Callback = Callable[[Event], object]


class Prediction(TypedDict):
    """`predict` returns one of these for each record."""

    answer: str  # without the template's markup
    finish_reason: str  # `stop`, or `length` if the answer was cut off
    reasoning: NotRequired[str]
    confidence: NotRequired[float]  # for a classifier, the probability of its answer
    probabilities: NotRequired[dict[str, float]]  # those of all labels, the likeliest first


@dataclass(frozen=True)
class StepOutput:
    """The result of `forward_backward` or `evaluate`."""

    loss: float
    # A custom loss's own metrics, or the default loss's terms, which add up to it.
    metrics: Mapping[str, float] = field(default_factory=dict)
    # The mean cross-entropy of each `Sample.source` that had targets. A custom loss leaves this empty.
    loss_by_source: Mapping[int, float] = field(default_factory=dict)

    def named(self, prefix: str, loss_name: str, sources: Sequence[str]) -> dict[str, float]:
        """Return the loss, its metrics and the loss of each of several sources, as they are logged."""
        found = {loss_name: self.loss, **self.metrics}
        if len(sources) > 1:
            found |= {f"loss/{sources[source]}": loss for source, loss in self.loss_by_source.items()}
        return {f"{prefix}/{name}": value for name, value in found.items()}


@dataclass(frozen=True)
class UpdateOutput:
    """The result of `optimizer_step`."""

    grad_norm: float  # from before clipping
    lr: float  # the largest among the parameter groups
