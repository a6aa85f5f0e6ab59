"""The whole config, and the rules between its sections.

The string under a key is its entry in the manual; `reference.py` prints that page.
"""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from hp_trainer.config.inputs import Data, Model, Source
from hp_trainer.config.layout import Accelerator, Fsdp, Graph
from hp_trainer.config.learning import Checkpoint, Group, Lora, Loss, Optimizer, Scheduler, Training
from hp_trainer.config.values import Section, Text
from hp_trainer.config.watching import Debug, Memory, Metrics, ModelIntegration, Monitor, Profiler, WandB

__all__ = [
    "ALTERNATIVES",
    "Accelerator",
    "Checkpoint",
    "Config",
    "Data",
    "Fsdp",
    "Graph",
    "Group",
    "Lora",
    "Loss",
    "Model",
    "Monitor",
    "Optimizer",
    "Scheduler",
    "Section",
    "Source",
    "Training",
]

VERSION = 1
# At most one key of each group is set. Overriding one clears the others.
ALTERNATIVES = (
    ("training.train_iters", "training.train_samples", "training.epochs"),
    ("training.micro_batch_tokens", "training.micro_batch_size"),
    ("lr_scheduler.warmup_steps", "lr_scheduler.warmup_ratio"),
    ("data.eval_source", "data.eval_fraction"),
)


def _agreed(said: dict[str, Any]) -> Any:
    """The value of several keys for one setting."""
    chosen = {key: value for key, value in said.items() if value not in (None, "auto")}
    if len(set(chosen.values())) > 1:
        raise ValueError(f"{' and '.join(chosen)} contradict each other.\nKeep one.")
    return next(iter(chosen.values()), None)


class Config(Section):
    version: int = VERSION
    """Of this format."""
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
    graph: Graph = Graph()
    checkpoint: Checkpoint = Checkpoint()
    metrics: Metrics = Metrics()
    monitor: Monitor = Monitor()
    wandb: WandB = WandB()
    profiler: Profiler = Profiler()
    memory: Memory = Memory()
    debug: Debug = Debug()
    model_integration: ModelIntegration = ModelIntegration()

    @model_validator(mode="before")
    @classmethod
    def _rate_for_lora(cls, given: Any) -> Any:
        lora, optimizer = given.get("lora"), given.get("optimizer", {})
        if isinstance(lora, dict) and lora.get("rank") not in (None, 0, "0") and isinstance(optimizer, dict):
            return given | {"optimizer": {"lr": 2e-4} | optimizer}
        return given

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"should be {VERSION}; a later one needs a newer hp")
        return version

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        values = self.flat()
        for group in ALTERNATIVES:
            chosen = [key for key in group if values[key] not in (None, 0, "auto")]
            if len(chosen) > 1:
                raise ValueError(f"{' and '.join(chosen)} are set together.\nKeep one.")
        if self.lr_scheduler.min_lr > self.optimizer.lr:
            raise ValueError(f"lr_scheduler.min_lr is above optimizer.lr={self.optimizer.lr}.\nLower it.")
        for first, last in (
            ("profiler.start_step", "profiler.stop_step"),
            ("memory.start_step", "memory.end_step"),
        ):
            if values[first] > values[last]:
                raise ValueError(
                    f"{first}={values[first]} comes after {last}={values[last]}.\nRaise the second."
                )
        evaluates = self.data.eval_source or self.data.eval_fraction
        for key, needs_it in (
            ("checkpoint.export", self.checkpoint.export == "best"),
            ("training.eval_steps", self.training.eval_steps),
            ("monitor.eval_answers", self.monitor.eval_answers),
        ):
            if needs_it and not evaluates:
                raise ValueError(
                    f"{key}={values[key]} needs evaluation data.\nSet data.eval_source or data.eval_fraction."
                )
        if self.graph.dp_mode == "hsdp" and not self.dp_shard_size:
            raise ValueError(
                "graph.dp_mode=hsdp needs the ranks that share one copy.\nSet graph.fsdp_degree."
            )
        _ = self.dp_shard_size, self.reshard_after_forward, self.activation_checkpointing
        return self

    @property
    def dp_shard_size(self) -> int | None:
        graph = self.graph
        said = {
            "graph.dp_mode": graph.dp_mode == "ddp" or None,
            "graph.fsdp_enabled": not graph.fsdp_enabled or None,
        }
        said_too = {
            "graph.fsdp_degree": graph.fsdp_degree,
            "fsdp_config.dp_shard_size": self.fsdp_config.dp_shard_size,
        }
        size: int | None = _agreed({key: value and 1 for key, value in said.items()} | said_too)
        return size

    @property
    def reshard_after_forward(self) -> bool | None:
        """None is auto."""
        keys = ("graph.fsdp_reshard_after_forward", "fsdp_config.reshard_after_forward")
        values = (self.graph.fsdp_reshard_after_forward, self.fsdp_config.reshard_after_forward)
        reshard: bool | None = _agreed(dict(zip(keys, values, strict=True)))
        return reshard

    @property
    def activation_checkpointing(self) -> Literal["none", "selective", "full"] | None:
        """None is auto."""
        said = {
            "graph.ac_mode": self.graph.ac_mode,
            "model.activation_checkpointing": self.model.activation_checkpointing,
        }
        return _agreed(said)  # type: ignore[no-any-return]

    def flat(self) -> dict[str, Any]:
        """Each section's values under dotted keys, as JSON."""
        sections = self.model_dump(mode="json").items()
        return {
            f"{name}.{key}": v for name, part in sections if isinstance(part, dict) for key, v in part.items()
        }
