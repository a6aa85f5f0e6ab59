"""What the Trainer's calls return. Every rank gets the same values."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepOutput:
    """The result of `forward_backward` or `evaluate`."""

    loss: float
    # A custom loss's own metrics, or the default loss's terms, which add up to it.
    metrics: Mapping[str, float] = field(default_factory=dict)
    # The mean cross-entropy of each `Sample.source` that had targets. A custom loss leaves this empty.
    loss_by_source: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class UpdateOutput:
    """The result of `optimizer_step`."""

    grad_norm: float  # from before clipping
    lr: float  # the largest among the parameter groups
