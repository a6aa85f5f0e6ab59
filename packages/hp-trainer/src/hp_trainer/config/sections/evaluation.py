"""The sections on generating answers and scoring them."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated

from pydantic import AfterValidator, Field

from hp_base import without_secrets
from hp_trainer.config.values import (
    NUMBER,
    ONE_OR_MANY,
    Auto,
    Count,
    NotNegative,
    Positive,
    Section,
    Text,
    Whole,
)

# These keys of `generation` say where training samples, which a resume may change.
OF_THE_ENDPOINT = {"endpoint", "adapter_dir", "max_logprob_gap"}


def _without_secret(variable: str) -> AfterValidator:
    def check(address: str) -> str:
        if without_secrets(address) != address:
            raise ValueError(f"should have no password or query, which the run would save; use {variable}")
        return address

    return AfterValidator(check)


class Eval(Section):
    """See [Evaluation](evaluation.md)."""

    metrics: Annotated[list[Text], ONE_OR_MANY] = []
    """[Scoring functions](scoring.md), logged in training as `eval/NAME`. Unset, those that suit the
    references. With `[]`, only `eval` scores answers.
    """
    in_training: Whole | None = None
    """How many records each evaluation in training scores; 0 is none. Without evaluation data they are
    training records, and the scores are recall. Unset, all under your `metrics`, and else
    [chosen](defaults.md#evaluation).
    """
    base_dir: Text | None = None
    """Another run, whose first evaluation is copied if both began alike."""
    max_records: Count | None = None
    """The most records to score. Unset, all."""


class Generation(Section):
    """How answers are [generated](evaluation.md#generation) by `eval`, by `chat` and in training."""

    max_new_tokens: Annotated[int, Field(ge=1, le=262_144), NUMBER] = 512
    """The most tokens in an answer. Unset, scoring takes it [from the
    references](evaluation.md#the-token-limit).
    """
    temperature: NotNegative | None = None
    """0 is greedy. Unset, `eval`, `chat` and `eval.metrics` are greedy, and training samples at 1."""
    top_p: Annotated[float, Field(gt=0, le=1), NUMBER] = 1.0
    """Nucleus sampling's threshold."""
    batch_size: Count = 128
    """The most concurrent answers on a device."""
    cache_gb: Auto | Positive = "auto"
    """The KV cache's limit. `auto` is half of what the weights and the optimizer leave, and on a CPU at most
    2.
    """
    endpoint: Annotated[Text, _without_secret("HP_SAMPLER_KEY")] | None = None
    """A [server that samples](grpo.md#sampling-on-a-server) in training. Its key is in `HP_SAMPLER_KEY`."""
    adapter_dir: Text | None = None
    """A folder that it sees under the same path. Unset, `sampler/` in the run's."""
    max_logprob_gap: Auto | Positive = "auto"
    """The largest mean gap between its log-probabilities and the trainer's."""


class Judge(Section):
    """The model behind the scoring function [`judge`](scoring.md#judges)."""

    model: Text | None = None
    """A chat model that hp runs, on the Hub or in a folder."""
    endpoint: Annotated[Text, _without_secret("HP_JUDGE_KEY")] | None = None
    """A server with OpenAI's chat API. Its key is in `HP_JUDGE_KEY`."""
    endpoint_model: Text | None = None
    """The model's name there, if the server has several."""
    rubric: Text | None = None
    """What makes an answer good. Unset, that it is correct, helpful and clear."""
