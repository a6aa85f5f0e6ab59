"""What a method of training needs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from hp_trainer.app import App
from hp_trainer.config.schema import Config

if TYPE_CHECKING:
    from hp_data import LearnFrom

Rules = Literal["answers", "preferences", "rewards"]


@dataclass(frozen=True)
class OtherModel:
    """A frozen model that reads the same tokens as the one that is trained."""

    key: str  # the dotted key that names it
    name_or_path: str
    quantization: Literal["auto", "none", "nf4"] = "auto"


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a run must read, load and make room for. The defaults are those of supervised fine-tuning.

    Attributes:
        learn_from: What the records give, as in `hp_data.DataConfig`.
        group_size: How many consecutive samples a loss looks at together.
        reference: Whether a reference's log-probabilities are used. True stands for the initial weights.
        teacher: The model that `Distillation` compares with.
        sampling: The key because of which the steps sample, as the `generation` section says.
        completions: How many answers they sample for each record.
        turns: The most that an answer has if it is an episode, which may then fill `data.max_seq_len`.
        rules: Those by which a run chooses the keys that are not set. With None, it chooses nothing.
    """

    learn_from: "LearnFrom" = "answers"
    group_size: int = 1
    reference: bool | OtherModel = False
    teacher: OtherModel | None = None
    sampling: str | None = None
    completions: int = 1
    turns: int | None = None
    rules: Rules | None = None


def needs_of(app: App, config: Config) -> Needs:
    """Return the needs of the app's algorithm under this config."""
    return app.algorithm(config).needs if app.algorithm else Needs(rules="answers")
