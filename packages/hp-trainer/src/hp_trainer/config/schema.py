"""Every key, its default and its range."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

VERSION = 1
# At most one key of each group is set. Overriding one clears the others.
ALTERNATIVES = (
    ("training.train_iters", "training.train_samples", "training.epochs"),
    ("training.micro_batch_tokens", "training.micro_batch_size"),
    ("lr_scheduler.warmup_steps", "lr_scheduler.warmup_ratio"),
    ("data.eval_source", "data.eval_fraction"),
)


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return pattern


_NUMBER = BeforeValidator(_no_truth_value)
_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_OFF = BeforeValidator(lambda value: "off" if value is False else value)  # as YAML 1.1 reads it
_DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_DTYPE = BeforeValidator(lambda value: _DTYPE_NAMES.get(value, value) if isinstance(value, str) else value)
_SCHEDULES = {
    "1f1b": "1f1b",
    "interleaved1f1b": "interleaved",
    "zerobubble": "zero_bubble",
    "interleavedzerobubble": "zero_bubble",
}
_SCHEDULE = BeforeValidator(lambda value: _SCHEDULES.get(re.sub("[-_]", "", str(value).lower()), value))

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1), _NUMBER]
Whole = Annotated[int, Field(ge=0), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NotNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Text = Annotated[str, Field(min_length=1)]
Regex = Annotated[str, AfterValidator(_regex)]
ExportType = Annotated[Literal["bf16", "fp16", "fp32"], _DTYPE]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Model(Section):
    name_or_path: Text
    revision: Text | None = None
    trust_remote_code: bool = False
    from_scratch: bool = False
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, JsonValue] = {}
    new_tokens: Annotated[list[Text], _ONE_OR_MANY] = []
    eos_token: Text | None = None
    freeze: Annotated[list[Regex] | None, _ONE_OR_MANY] = None
    activation_checkpointing: Literal["auto", "none", "selective", "full"] = "auto"
    mtp_depth: Whole = 0


class Source(Section):
    source: Text
    weight: Positive | None = None
    name: Text | None = None


def _as_sources(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [{"source": item} if isinstance(item, str) else item for item in value]
    return [value] if isinstance(value, dict) else value


Sources = Annotated[Text | Annotated[list[Source], Field(min_length=1)], BeforeValidator(_as_sources)]


class Columns(Section):
    system: Text | None = None
    user: Text | None = None
    assistant: Text | None = None
    messages: Text | None = None
    tools: Text | None = None
    text: Text | None = None
    images: Text | None = None
    videos: Text | None = None


class Data(Section):
    source: Sources
    eval_source: Sources | None = None
    eval_fraction: BelowOne = 0.0
    columns: Columns = Columns()
    system: Text | None = None
    max_seq_len: Annotated[int, Field(ge=2), _NUMBER] | None = None
    too_long: Literal["auto", "cut", "drop", "error"] = "auto"
    on_error: Literal["error", "skip"] = "error"
    train_on: Literal["assistant", "last_turn", "all"] = "assistant"
    tool_format: Literal["template", "hermes"] = "template"
    shuffle: bool = True
    packing: bool = True
    share_prefixes: Auto | bool = "auto"
    media_root: Text | None = None
    processor: dict[str, JsonValue] = {}
    max_image_tokens: Count | None = None
    video_frames: Count | None = None
    fetch_urls: bool = False

    @property
    def about_media(self) -> dict[str, Any]:
        return self.model_dump(
            include={"media_root", "processor", "max_image_tokens", "video_frames", "fetch_urls"}
        )


class Training(Section):
    train_iters: Count | None = None
    train_samples: Count | None = None
    epochs: Positive | None = None  # 1, if none of the three is set
    lr_scheduler_iters: Count | None = None
    stop_at_step: Count | None = None
    max_minutes: Positive | None = None
    global_batch_size: Count = 8
    micro_batch_tokens: Auto | Count = "auto"
    micro_batch_size: Count | None = None
    max_grad_norm: NotNegative = 1.0
    loss_aggregation: Literal["token_weighted", "rank_average"] = "token_weighted"
    precision: Annotated[Literal["auto", "bf16", "fp32"], _DTYPE] = "auto"
    low_precision: Annotated[Literal["off", "fp8"], _OFF] = "off"
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    backend: Literal["gloo", "nccl", "hccl"] | None = None
    init_device: Literal["meta", "cpu", "cuda", "npu"] = "meta"
    seed: Annotated[int, _NUMBER] = 42
    enable_full_determinism: bool = False
    eval_steps: Whole = 0
    eval_epochs: Whole = 1
    eval_iters: Count | None = None
    logging_steps: Count = 1
    gc_steps: Whole = 0
    empty_cache_steps: Whole = 0
    empty_cache_before_backward: bool = False
    timeout_seconds: Positive = 1800
    callbacks: Annotated[list[Text], _ONE_OR_MANY] = []


class Group(Section):
    match: Regex
    name: Literal["adamw", "muon"] | None = None
    lr: NotNegative | None = None
    weight_decay: NotNegative | None = None


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    lr: NotNegative = 2e-5
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NotNegative = 0.0
    groups: list[Group] = []


class Scheduler(Section):
    name: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Whole = 0
    warmup_ratio: Fraction = 0.0
    min_lr: NotNegative = 0.0
    decay_ratio: Annotated[float, Field(gt=0, le=1), _NUMBER] = 0.1


class Loss(Section):
    mtp_weight: NotNegative = 0.3
    moe_balance_weight: NotNegative = 0.0
    label_smoothing: Fraction = 0.0
    z_loss: NotNegative = 0.0


class Lora(Section):
    rank: Whole = 0
    alpha: Positive | None = None  # 2 x rank
    dropout: BelowOne = 0.0
    targets: Annotated[Annotated[list[Text], Field(min_length=1)] | None, _ONE_OR_MANY] = None
    also_train: Annotated[list[Text], _ONE_OR_MANY] = []


class Accelerator(Section):
    tp_size: Count = 1
    cp_size: Count = 1
    pp_size: Count = 1
    ep_size: Count = 1
    sequence_parallel: bool = False
    loss_parallel: bool = True
    pp_schedule: Annotated[Literal["1f1b", "interleaved", "zero_bubble"], _SCHEDULE] = "1f1b"
    plan_overrides: dict[Text, Text] = {}


class Fsdp(Section):
    dp_shard_size: Count | None = None
    edp_shard_size: Count | None = None
    reshard_after_forward: Auto | bool = "auto"
    cpu_offload: bool = False


class Graph(Section):
    """None leaves the choice to `fsdp_config` and `model.activation_checkpointing`."""

    dp_mode: Literal["fsdp", "ddp", "hsdp"] | None = None
    fsdp_enabled: bool = True
    fsdp_degree: Count | None = None
    fsdp_reshard_after_forward: bool | None = None
    fsdp_bucketing: bool = True
    enable_overlap: bool = True
    ac_mode: Literal["none", "selective", "full"] | None = None
    inductor_mode: Annotated[Literal["off", "default", "max-autotune"], _OFF] = "default"
    dump_path: Text | None = None


class Checkpoint(Section):
    every_steps: Whole = 0
    every_minutes: NotNegative = 30
    keep: Count = 2
    async_save: bool = True
    resume: Text = "auto"
    export: Literal["best"] | bool = True
    export_every_epochs: Whole = 0
    export_dtype: ExportType | None = None


class Metrics(Section):
    tensorboard: bool = True
    iceberg: Annotated[str, Field(pattern=r"^iceberg://[^/?]+/[^/?]+\.[^/?]+$")] | None = None
    log_style: Literal["auto", "bar", "line", "megatron"] = "auto"
    peak_tflops: Positive | None = None


class WandB(Section):
    enabled: bool = False
    project: Text | None = None
    entity: Text | None = None


def _as_formats(value: Any) -> Any:
    return ["log", "tensorboard"] if value == "both" else [value] if isinstance(value, str) else value or []


Formats = Annotated[list[Literal["log", "tensorboard"]], BeforeValidator(_as_formats)]
Ranks = Annotated[list[Whole], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)]


class Monitor(Section):
    monitor_on: bool = False
    dump_path: Text | None = None
    step_interval: Count = 1
    target: Annotated[list[Regex], _ONE_OR_MANY] = [".*"]
    invert: bool = False
    local_loss_format: Formats = ["tensorboard"]
    device_local_loss_format: Formats = ["tensorboard"]
    local_norm_format: Formats = ["tensorboard"]
    device_local_norm_format: Formats = ["tensorboard"]
    check_for_nan_in_loss_and_grad: bool = False
    embedding_local_norm_threshold: Positive | None = None
    global_norm_spike_threshold: Positive | None = None
    global_norm_spike_count_threshold: Count = 1
    abnormal_record_path: Text | None = None
    on_abnormal: Literal["stop", "warn", "skip", "rollback"] = "stop"
    max_tries: Count = 5
    eval_answers: Whole = 0


class Analysis(Section):
    enable: bool = True
    async_mode: bool = False


class Profiler(Section):
    enable: bool = False
    start_step: Count = 1
    stop_step: Count = 10
    warmup_steps: Whole = 1
    memory: bool = False
    rank_ids: Ranks | None = None
    output_path: Text | None = None
    with_stack: bool = False
    level: Annotated[int, Field(ge=0, le=2), _NUMBER] = 0
    data_simplification: bool = True
    analysis: Analysis = Analysis()


class Memory(Section):
    enable: bool = False
    start_step: Whole = 1
    end_step: Count = 2
    save_path: Text | None = None
    dump_ranks: Ranks = [0]
    stacks: Literal["python", "all"] = "python"
    mem_info: bool = False


class Debug(Section):
    check_dataset: Literal["debug", "info", "warn"] | None = None
    check_nan_inf: bool = False
    check_fsdp_runtime: bool = False


class ModelIntegration(Section):
    mode: Annotated[Literal["off", "build", "runtime"], _OFF] = "off"


def _agreed(said: dict[str, Any]) -> Any:
    """The value of several keys for one setting."""
    chosen = {key: value for key, value in said.items() if value not in (None, "auto")}
    if len(set(chosen.values())) > 1:
        raise ValueError(f"{' and '.join(chosen)} contradict each other.\nKeep one.")
    return next(iter(chosen.values()), None)


class Config(Section):
    version: int = VERSION
    output_dir: Text | None = None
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
