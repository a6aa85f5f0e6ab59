"""The whole config, and the rules between its sections.

The string under a key is its entry in the manual; `tools/config_reference.py` prints that page.
"""

from collections.abc import Callable, Iterator
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, Literal, Self

from pydantic import create_model, field_validator, model_validator

from hp_trainer.config.sections.evaluation import Eval, Generation, Judge
from hp_trainer.config.sections.model_and_data import Data, Model
from hp_trainer.config.sections.monitoring import (
    Debug,
    Memory,
    Metrics,
    ModelIntegration,
    Monitor,
    Profiler,
    WandB,
)
from hp_trainer.config.sections.parallelism import Accelerator, Fsdp
from hp_trainer.config.sections.training import Checkpoint, Lora, Loss, Optimizer, Scheduler, Training
from hp_trainer.config.values import AppSection, Section, Text

VERSION = 1
LORA_LR = 2e-4
LENGTH = ("training.train_iters", "training.train_samples", "training.epochs")
# At most one key of each group is set. Overriding one clears the others.
ALTERNATIVES = (
    LENGTH,
    ("training.micro_batch_tokens", "training.micro_batch_size"),
    ("lr_scheduler.warmup_steps", "lr_scheduler.warmup_ratio"),
    ("data.eval_source", "data.eval_fraction"),
    ("judge.model", "judge.endpoint"),
)
# Only these are published in a model card. None of them can hold a path or a user's text.
_CARD_KEYS = (
    *("model.quantization", "data.max_seq_len", "data.train_on", "data.eval_fraction"),
    *(f"training.{key}" for key in ("epochs", "train_iters", "train_samples", "global_batch_size")),
    *(f"training.{key}" for key in ("max_grad_norm", "precision", "seed")),
    *(f"optimizer.{key}" for key in ("name", "lr", "betas", "weight_decay")),
    *(f"lr_scheduler.{key}" for key in ("name", "warmup_steps", "warmup_ratio", "min_lr")),
)
_CARD_KEYS_OF_LORA = ("lora.rank", "lora.alpha", "lora.dropout", "lora.use_rslora")


class Config(Section):
    """The checked config. An app's subclass may add keys, and override `defaults` and `choose`."""

    # An app's dotted keys that take function objects from Python. A checked config has their names.
    function_keys: ClassVar[tuple[str, ...]] = ()
    # Those of them that name what plays episodes. The others name scoring functions.
    player_keys: ClassVar[tuple[str, ...]] = ()

    version: int = VERSION
    """The version of this format."""
    output_dir: Text | None = None
    """The run's folder; `--out`. Only `train` needs it."""
    model: Model
    data: Data
    training: Training = Training()
    optimizer: Optimizer = Optimizer()
    lr_scheduler: Scheduler = Scheduler()
    loss: Loss = Loss()
    lora: Lora = Lora()
    accelerator: Accelerator = Accelerator()
    fsdp_config: Fsdp = Fsdp()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    generation: Generation = Generation()
    judge: Judge = Judge()
    metrics: Metrics = Metrics()
    monitor: Monitor = Monitor()
    wandb: WandB = WandB()
    profiler: Profiler = Profiler()
    memory: Memory = Memory()
    debug: Debug = Debug()
    model_integration: ModelIntegration = ModelIntegration()

    def __init_subclass__(cls, **options: Any) -> None:
        if "needs" in vars(cls):  # Nothing would read it, and the run would train on the wrong things.
            raise TypeError(
                f"{cls.__name__} defines `needs`, which belongs to the Algorithm.\nMove it there."
            )
        super().__init_subclass__(**options)

    @property
    def head(self) -> Literal["vocabulary", "score"]:
        """What the model gives for a token. With a `score`, that takes the place of each log-probability."""
        return "vocabulary"

    @property
    def asked_token_limit(self) -> int | None:
        """`generation.max_new_tokens` if it is set. Otherwise scoring takes it from the references."""
        return (
            self.generation.max_new_tokens if "max_new_tokens" in self.generation.model_fields_set else None
        )

    def sets(self, key: str) -> bool:
        """Return whether a dotted key was given a value, and so is not hp's to choose."""
        section, _, name = key.rpartition(".")
        holder: Any = attrgetter(section)(self)
        return name in holder.model_fields_set and getattr(holder, name) is not None

    @property
    def sets_length(self) -> bool:
        """Whether the length is given. A saved config that lists the three keys empty means an epoch."""
        names = {key.removeprefix("training.") for key in LENGTH}
        return any(map(self.sets, LENGTH)) or names <= self.training.model_fields_set

    @property
    def needs_evaluation(self) -> list[str]:
        """The keys whose values take evaluation data."""
        keys = {
            "checkpoint.export": self.checkpoint.export == "best",
            "training.eval_steps": self.training.eval_steps,
            "training.early_stopping_patience": self.training.early_stopping_patience,
            "training.stop_early": self.training.stop_early,
            "monitor.eval_answers": self.monitor.eval_answers,
        }
        return [key for key, needs_it in keys.items() if needs_it]

    @property
    def defaults(self) -> dict[str, Any]:
        """The defaults that depend on other keys, by their dotted keys."""
        return {"optimizer.lr": LORA_LR} if self.lora.rank else {}

    def choose(self, preference_kind: Callable[[], str | None]) -> tuple[dict[str, Any], list[str]]:
        """Return the dotted keys that the app sets before the data is read, and lines that tell of them.

        `preference_kind` returns `pairs` or `labels` if the data holds those.
        """
        return {}, []

    @model_validator(mode="after")
    def _with_defaults(self) -> Self:
        """Such a key stays unset, so that it follows a later change to those that it depends on."""
        for key, value in self.defaults.items():
            name, _, field = key.partition(".")
            if field not in (section := vars(self)[name]).model_fields_set:
                vars(self)[name] = section = section.model_copy(update={field: value})
                section.model_fields_set.discard(field)
        return self

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"should be {VERSION}; a later one needs a newer hp")
        return version

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if faults := list(self._disagreements()):
            raise ValueError("\n\n".join(faults))
        return self

    def _disagreements(self) -> Iterator[str]:
        values = self.flat()
        for group in ALTERNATIVES:
            chosen = [key for key in group if values[key] not in (None, 0, "auto")]
            if len(chosen) > 1:
                yield f"{' and '.join(chosen)} are set together.\nKeep one."
        if self.sets("optimizer.lr") and self.lr_scheduler.min_lr > self.optimizer.lr:
            yield f"lr_scheduler.min_lr is above optimizer.lr={self.optimizer.lr}.\nLower it."
        for first, last in (
            ("profiler.start_step", "profiler.stop_step"),
            ("memory.start_step", "memory.end_step"),
        ):
            if values[first] > values[last]:
                yield f"{first}={values[first]} comes after {last}={values[last]}.\nRaise the second."
        if self.sets("data.eval_fraction") and not (self.data.eval_source or self.data.eval_fraction):
            for key in self.needs_evaluation:
                fix = "Set data.eval_source or data.eval_fraction."
                yield f"{key}={values[key]} needs evaluation data.\n{fix}"

    @property
    def dp_shard_size(self) -> int | None:
        """The ranks that share one copy of the weights, or None for all."""
        return self.fsdp_config.dp_shard_size

    @property
    def reshard_after_forward(self) -> bool | None:
        """Whether FSDP frees a layer's weights after its forward, or None for `auto`."""
        reshard = self.fsdp_config.reshard_after_forward
        return None if reshard == "auto" else reshard

    @property
    def activation_checkpointing(self) -> Literal["none", "selective", "full", "offload"] | None:
        """The mode of activation checkpointing, or None for `auto`."""
        mode = self.model.activation_checkpointing
        return None if mode == "auto" else mode

    @property
    def card_keys(self) -> tuple[str, ...]:
        """The dotted keys that a model card publishes. An app may add those of its method."""
        keys = _CARD_KEYS + (_CARD_KEYS_OF_LORA if self.lora.rank else ())
        return (*keys, "loss.prompt_weight") if self.loss.prompt_weight else keys

    def card_settings(self, prefixes: tuple[str, ...] = ("",)) -> dict[str, Any]:
        """Return the `card_keys` that have a value and one of these prefixes."""
        values = self.flat()
        return {
            k: values[k] for k in self.card_keys if k.startswith(prefixes) and values[k] not in (None, "auto")
        }

    def flat(self) -> dict[str, Any]:
        """Return each section's values under dotted keys, and an app's own plain keys, as JSON."""
        found: dict[str, Any] = {}
        for name, part in self.model_dump(mode="json", exclude={"version", "output_dir"}).items():
            found |= (
                {f"{name}.{key}": v for key, v in part.items()} if isinstance(part, dict) else {name: part}
            )
        return found


@cache
def config_class(base: type[Config], sections: tuple[tuple[str, type[AppSection]], ...]) -> type[Config]:
    """Return the config's class with an app's own sections added."""
    fields: dict[str, Any] = {name: (section, section()) for name, section in sections}
    return create_model("Config", __base__=base, **fields) if fields else base


def app_sections(config: Config) -> dict[str, AppSection]:
    return {name: section for name, section in config if isinstance(section, AppSection)}


def for_trial(config: Config) -> Config:
    """Return the config for a parity check or a dry run."""
    return config.model_copy(update={name: part.for_trial() for name, part in app_sections(config).items()})
