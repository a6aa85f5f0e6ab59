"""What a method of training needs of a run. It follows from the config alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class OtherModel:
    """A frozen model that reads the same tokens as the one that is trained."""

    key: str  # the dotted key that names it
    name_or_path: str
    quantization: Literal["auto", "none", "nf4"] = "auto"


@dataclass(frozen=True)
class Rewards:
    """The scoring functions whose weighted sum is a completion's reward."""

    key: str  # the dotted key that lists them
    functions: Sequence[str]
    weights: Sequence[float]


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The defaults are those of supervised fine-tuning.

    Attributes:
        learn_from: What the records give, as in `hp_data.DataConfig`.
        group_size: How many consecutive samples a loss looks at together.
        reference: Whether a reference's log-probabilities are used. True stands for the initial weights.
        teacher: The model that `Distillation` compares with.
        sampling: The key because of which the steps sample, as the `generation` section says.
        completions: How many answers they sample for each record.
        rewards: What scores those answers, and the held-out ones in each evaluation.
    """

    learn_from: Literal["answers", "pairs", "labels", "prompts"] = "answers"
    group_size: int = 1
    reference: bool | OtherModel = False
    teacher: OtherModel | None = None
    sampling: str | None = None
    completions: int = 1
    rewards: Rewards | None = None

    @property
    def other_models(self) -> list[OtherModel]:
        return [model for model in (self.reference, self.teacher) if isinstance(model, OtherModel)]
