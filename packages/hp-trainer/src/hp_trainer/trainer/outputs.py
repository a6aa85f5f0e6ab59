"""What the Trainer's calls return. Every rank gets the same values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rollout:
    """A sampled and scored completion, as a line of a run's rollouts.jsonl has it."""

    record: int
    prompt_ids: list[int]
    completion_ids: list[int]
    text: str
    rewards: Mapping[str, float | None]  # by function
    reward: float | None  # None if no function scored it
    advantage: float
    finish_reason: str  # `length` if it was cut off


@dataclass(frozen=True)
class StepOutput:
    """The result of `forward_backward` or `evaluate`."""

    loss: float
    # A custom loss's own metrics, or the default loss's terms, which add up to it.
    metrics: Mapping[str, float] = field(default_factory=dict)
    # The mean cross-entropy of each `Sample.source` that had targets. A custom loss leaves this empty.
    loss_by_source: Mapping[int, float] = field(default_factory=dict)
    rollouts: Sequence[Rollout] = ()  # an Algorithm may add those that its step learned from


@dataclass(frozen=True)
class UpdateOutput:
    """The result of `optimizer_step`."""

    grad_norm: float  # from before clipping
    lr: float  # the largest among the parameter groups
