"""This app's keys, and how they choose a method. The string under a key is its entry in the manual."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hp_trainer import AppSection, Config, InputError

Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]

# Which of this app's keys each method reads. Setting another is an error.
# `method=auto` goes by a key that only one method reads, so a new method should bring its own.
_KEYS = {
    "dpo": ("preference.beta", "preference.reference", "preference.sft_weight", "preference.label_smoothing"),
    "ipo": ("preference.beta", "preference.reference", "preference.sft_weight"),
    "simpo": ("preference.beta", "preference.sft_weight", "preference.margin"),
    "orpo": ("preference.beta", "preference.sft_weight"),
    "kto": ("preference.beta", "preference.reference", "preference.good_weight", "preference.bad_weight"),
    "reward": (),
    "distill": ("distill.",),
    "grpo": ("grpo.",),
}
# Only these are published in a model card. The others name models and functions, maybe by their paths.
_CARD_KEYS = (
    *(f"preference.{key}" for key in ("beta", "label_smoothing", "margin", "sft_weight")),
    *("preference.good_weight", "preference.bad_weight"),
    *(f"distill.{key}" for key in ("beta", "temperature", "on_policy", "sft_weight")),
    *(f"grpo.{key}" for key in ("group_size", "beta", "epsilon", "epsilon_high", "loss", "updates_per_step")),
)
NO_REWARDS = "grpo.rewards is missing.\nName a function, as in 'grpo.rewards=[number_match]'."
_ONLY_FOR_EPISODES = (
    "grpo.max_turns",
    "grpo.tool_seconds",
    "grpo.max_concurrent_calls",
    "grpo.max_result_chars",
)
# Configs that 0.1 saved lack these.
_OF_EPISODES = {"tools", "environment", "agent", *(key.removeprefix("grpo.") for key in _ONLY_FOR_EPISODES)}
_ONLY_FOR_SFT = ("loss.", "model.mtp_depth")
_MOST_IN_A_GROUP, _MOST_IN_A_STEP = 4096, 262_144  # completions


class Preference(AppSection):
    """The keys of DPO, IPO, SimPO, ORPO and KTO."""

    beta: Positive | None = None
    """The scale of the rewards; in ORPO, the weight of the odds ratio. Unset, 0.1, and 2 for SimPO."""
    label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """For DPO, the share of pairs that are taken to be the wrong way round."""
    margin: Weight = 0.5
    """For SimPO, by how much the chosen answer's reward is to win."""
    sft_weight: Weight = 0.0
    """For pairs, adds this multiple of the chosen answer's mean cross-entropy."""
    reference: Name | None = None
    """Another model or adapter with the same tokenizer. Unset, the weights that the run began with."""
    good_weight: Weight = 1.0
    """For KTO, the weight of a good answer's loss."""
    bad_weight: Weight = 1.0
    """For KTO, the weight of a bad answer's loss."""


class Distill(AppSection):
    """The keys of distillation."""

    teacher: Name | None = None
    """A model or an adapter with the same tokenizer, on the Hub or in a folder."""
    teacher_quantization: Literal["auto", "none", "nf4"] = "auto"
    """How its weights are held. `auto` is as in the files."""
    beta: Annotated[float, Field(ge=0, le=1)] = 0.0
    """0 is the forward KL, 1 the reverse KL, and between them a generalized Jensen-Shannon divergence."""
    temperature: Positive = 1.0
    """Of both distributions."""
    on_policy: bool = False
    """Learn on the student's own answers, which are sampled as the `generation` section says."""
    sft_weight: Weight = 0.0
    """Adds this multiple of the cross-entropy on the records' answers."""


class Grpo(AppSection):
    """The keys of GRPO. The `generation` section says how completions are sampled."""

    rewards: Names = []  # noqa: RUF012
    """[Scoring functions](scoring.md), by name or, from Python, themselves."""
    reward_weights: list[Annotated[float, Field(ge=-1e30, le=1e30)]] | None = None
    """One for each function. Unset, all 1."""
    group_size: Annotated[int, Field(ge=2, le=_MOST_IN_A_GROUP)] = 8
    """The completions of each prompt."""
    beta: Weight = 0.0
    """The weight of the KL from the weights that the run began with."""
    epsilon: Annotated[float, Field(gt=0, le=1)] | None = None
    """How far below 1 the probability ratio is clipped. Unset, 0.2, and 3e-4 for `gspo`."""
    epsilon_high: Positive | None = None
    """How far above 1. Unset, `epsilon`, and 4e-4 for `gspo`."""
    loss: Literal["dapo", "dr_grpo", "gspo"] = "dapo"
    """How the [tokens' losses](#the-loss) are made and averaged."""
    updates_per_step: Annotated[int, Field(ge=1)] = 1
    """The updates on each step's completions."""
    mask_truncated: bool = False
    """A completion that was cut off counts in its group, and has no loss."""
    tools: Names = []  # noqa: RUF012
    """Functions that the model may call in [episodes](agents.md). A file alone gives all of its own."""
    environment: Name | None = None
    """A class, or a function that makes an instance for each episode."""
    agent: Name | None = None
    """An async function that plays each episode through an OpenAI client."""
    max_turns: Annotated[int, Field(ge=1, le=1000)] = 8
    """The most replies of the model in an episode."""
    tool_seconds: Annotated[float, Field(gt=0, le=10**6)] = 30.0
    """How long a call may take, or an agent between two requests; at most `training.timeout_seconds`."""
    max_concurrent_calls: Annotated[int, Field(ge=1)] | None = None
    """The most calls of tools at once on a rank. Unset, all."""
    max_result_chars: Annotated[int, Field(ge=100)] = 8000
    """A tool's result is cut to this length."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment or self.agent)

    @property
    def is_set(self) -> bool:
        return bool(self.rewards) or self.has_episodes

    @property
    def weights(self) -> list[float]:
        return self.reward_weights or [1.0] * len(self.rewards)

    @property
    def clipping(self) -> tuple[float, float]:
        """`epsilon` and `epsilon_high`, with their defaults."""
        low = self.epsilon or (3e-4 if self.loss == "gspo" else 0.2)
        return low, self.epsilon_high or (4e-4 if self.loss == "gspo" else low)


class PostTrainConfig(Config):
    """hp's config with this app's keys."""

    player_keys = ("grpo.tools", "grpo.environment", "grpo.agent")
    function_keys = ("grpo.rewards", *player_keys)

    method: Literal["auto", "dpo", "ipo", "simpo", "orpo", "kto", "reward", "distill", "grpo"] = "auto"
    """`auto` goes by the keys that are set, and then takes DPO for pairs and KTO for labels."""
    preference: Preference = Preference()
    distill: Distill = Distill()
    grpo: Grpo = Grpo()

    @property
    def head(self) -> Literal["vocabulary", "score"]:
        return "score" if self.method == "reward" else "vocabulary"

    @property
    def beta(self) -> float:
        """The value of `preference.beta`, with its default."""
        return self.preference.beta or (2.0 if self.method == "simpo" else 0.1)

    @property
    def defaults(self) -> dict[str, Any]:
        found = super().defaults | {
            "checkpoint.best_metric": "eval/reward" if self.grpo.is_set else "eval/total_loss"
        }
        return found if self.distill.teacher else found | {"optimizer.lr": 1e-5 if self.lora.rank else 1e-6}

    @property
    def card_keys(self) -> tuple[str, ...]:
        return (*super().card_keys, *(key for key in _CARD_KEYS if self.method in _readers(key)))

    def choose(self, preference_kind: Callable[[], str | None]) -> tuple[dict[str, Any], list[str]]:
        keys, lines = dict[str, Any](), []
        if self.method == "auto":
            keys["method"], why = self._suitable_method(preference_kind)
            lines.append(f"method: {keys['method']}, since {why}")
        if not self.distill.teacher:
            # A mask would make the model differ from itself as its own reference.
            keys["lora.dropout"] = 0.0
            lines += ["lora.dropout is turned off, as all dropout is here"] if self.lora.dropout else []
        return keys, lines

    def _suitable_method(self, preference_kind: Callable[[], str | None]) -> tuple[str, str]:
        for key in self._keys_set():
            if len(readers := _readers(key)) == 1:
                return readers[0], f"{key} is set"
        if (kind := preference_kind()) is None:
            place = self.data.source if isinstance(self.data.source, str) else "data.source"
            raise InputError(
                f"method=auto found no pairs and no labels in {place}, by the names of its columns.\n"
                "Name them, as in data.columns.user='PROMPT COLUMN' data.columns.chosen='BETTER COLUMN' "
                "data.columns.rejected='WORSE COLUMN', or a label's in data.columns.label.\n"
                "For other data, set distill.teacher or grpo.rewards, or fine-tune with hp-text-sft."
            )
        return ("dpo", "the data holds pairs") if kind == "pairs" else ("kto", "the answers have labels")

    def _keys_set(self) -> list[str]:
        """Return the keys of this app's sections that were given a value.

        A run's saved config lists every key of a section, and there only those count that are no default.
        """
        keys = []
        for name, section in (
            ("distill", self.distill),
            ("grpo", self.grpo),
            ("preference", self.preference),
        ):
            is_saved = section.model_fields_set >= set(type(section).model_fields) - _OF_EPISODES
            values = section.model_dump(exclude_unset=True, exclude_defaults=is_saved)
            keys += [f"{name}.{key}" for key, value in values.items() if value not in (None, [])]
        return keys

    @model_validator(mode="after")
    def _method_reads_its_keys(self) -> Self:
        changed = self._keys_set()
        if not self.distill.teacher and (self.method == "distill" or any("distill." in k for k in changed)):
            raise ValueError("distill.teacher is missing.\nName a model with the same tokenizer.")
        if not self.grpo.is_set and (self.method == "grpo" or any("grpo." in key for key in changed)):
            raise ValueError(NO_REWARDS)
        if self.grpo.agent and (self.grpo.tools or self.grpo.environment):
            raise ValueError(
                "grpo.agent runs its own tools, so it takes no grpo.tools or environment.\nRemove them."
            )
        for key in () if self.grpo.has_episodes else (key for key in changed if key in _ONLY_FOR_EPISODES):
            raise ValueError(f"{key} is for episodes.\nSet grpo.tools, grpo.environment or grpo.agent.")
        if len(self.grpo.weights) != len(self.grpo.rewards):
            raise ValueError("grpo.reward_weights and grpo.rewards differ in length.\nGive each a weight.")
        if self.grpo.is_set and self.generation.temperature == 0:
            raise ValueError("at generation.temperature=0 a group's completions are all equal.\nRaise it.")
        if (
            self.grpo.is_set
            and (count := self.grpo.group_size * self.training.global_batch_size) > _MOST_IN_A_STEP
        ):
            raise ValueError(
                f"grpo.group_size times training.global_batch_size is {count:,} completions a step, and the "
                f"limit is {_MOST_IN_A_STEP:,}.\nLower one of them."
            )
        for key in changed if self.method != "auto" else ():
            if self.method not in (readers := _readers(key)):
                raise ValueError(
                    f"{key} is for {', '.join(readers)}, and the method is {self.method}.\n"
                    "Remove it, or change the method."
                )
        answering = {"eval.metrics": self.eval.metrics, "eval.in_training": self.eval.in_training}
        for key, value in (answering | {"monitor.eval_answers": self.monitor.eval_answers}).items():
            if value and self.head == "score":
                raise ValueError(f"{key} is about answers, and a reward model writes none.\nRemove it.")
        plain = self.model_dump(include={"loss", "model"}, exclude_defaults=True)
        for key in (f"{name}.{key}" for name, section in plain.items() for key in section):
            if key.startswith(_ONLY_FOR_SFT):
                raise ValueError(f"{key} belongs to the loss of fine-tuning.\nRemove it, or use hp-text-sft.")
        return self


def _readers(key: str) -> list[str]:
    return [method for method, keys in _KEYS.items() if key.startswith(keys)]
