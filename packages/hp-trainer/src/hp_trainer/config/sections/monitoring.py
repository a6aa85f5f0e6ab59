"""The sections on what is measured and checked."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hp_trainer.config.values import NUMBER, OFF, ONE_OR_MANY, Count, Positive, Regex, Section, Text, Whole


class Metrics(Section):
    """Where the [metrics](monitoring.md#metrics) go, beside `metrics.jsonl`."""

    tensorboard: bool = True
    """Write `tensorboard/global`."""
    iceberg: Annotated[str, Field(pattern=r"^iceberg://[^/?]+/[^/?]+\.[^/?]+$")] | None = None
    """A table, as `iceberg://CATALOG/NAMESPACE.TABLE`."""
    log_style: Literal["auto", "bar", "line", "megatron"] = "auto"
    """`auto` is a `bar` on a terminal or in a notebook, and a `line` elsewhere; `megatron` suits Megatron's
    log parsers.
    """
    peak_tflops: Positive | None = None
    """One device's peak, for MFU. Unset, it is looked up for bf16, or else measured at start-up."""


class WandB(Section):
    """Weights & Biases."""

    enabled: bool = False
    """Needs the extra `wandb`."""
    project: Text | None = None
    """Unset, W&B's own default."""
    entity: Text | None = None
    """The user or team. Unset, W&B's default."""


def _as_formats(value: Any) -> Any:
    return ["log", "tensorboard"] if value == "both" else [value] if isinstance(value, str) else value or []


Formats = Annotated[list[Literal["log", "tensorboard"]], BeforeValidator(_as_formats)]
Ranks = Annotated[list[Whole], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)]


class Monitor(Section):
    """See [the training state](monitoring.md#the-training-state) and [abnormal
    steps](monitoring.md#abnormal-steps).
    """

    monitor_on: bool = False
    """Record each rank's own numbers, before any reduction."""
    dump_path: Text | None = None
    """Where their `tensorboard/rank_N` goes. Unset, the run's folder."""
    step_interval: Count = 1
    """Steps between records."""
    target: Annotated[list[Regex], ONE_OR_MANY] = [".*"]
    """Regexes of parameters that get their own norm."""
    invert: bool = False
    """Choose those that `target` does not match."""
    local_loss_format: Formats = ["tensorboard"]
    """Where `loss/local_loss` goes, for each micro-batch. These four also take `both`, and null for neither.
    """
    device_local_loss_format: Formats = ["tensorboard"]
    """Where their mean goes, `loss/device_accum_local_loss`."""
    local_norm_format: Formats = ["tensorboard"]
    """Where `grad/local_norm/PARAMETER` goes."""
    device_local_norm_format: Formats = ["tensorboard"]
    """Where `grad/device_local_norm`, `grad/device_nan_count` and `grad/device_inf_count` go."""
    check_for_nan_in_loss_and_grad: bool = False
    """Check each step's local gradients, to name a bad one's rank."""
    embedding_local_norm_threshold: Positive | None = None
    """A step is abnormal if any rank's embedding gradient is over it."""
    global_norm_spike_threshold: Positive | None = None
    """A gradient norm over it is a spike."""
    global_norm_spike_count_threshold: Count = 1
    """This many consecutive spikes are abnormal."""
    abnormal_record_path: Text | None = None
    """An extra `.json` file or folder for listing abnormal steps."""
    on_abnormal: Literal["stop", "warn", "skip", "rollback"] = "stop"
    """What all ranks then do, before the update."""
    max_tries: Count = 5
    """Stop after this many consecutive skips or rollbacks, or rollbacks to one checkpoint."""
    eval_answers: Whole = 0
    """At each evaluation, write the first 64 tokens of this many answers to `answers.json`."""


class Analysis(Section):
    enable: bool = True
    """On an NPU, turn the raw trace into tables."""
    async_mode: bool = False
    """On an NPU, do that in the background."""


class Profiler(Section):
    """A [trace](monitoring.md#the-profiler) of a window of steps."""

    enable: bool = False
    """Record it."""
    start_step: Count = 1
    """The window's first step."""
    stop_step: Count = 10
    """Its last. A run that ends inside the window still writes."""
    warmup_steps: Whole = 1
    """Discarded steps before `start_step`."""
    memory: bool = False
    """Trace allocations too."""
    rank_ids: Ranks | None = None
    """The ranks that record. Unset, all."""
    output_path: Text | None = None
    """A folder, or an fsspec URL that gets a copy. Unset, `profile` in the run."""
    with_stack: bool = False
    """Trace Python stacks too."""
    level: Annotated[int, Field(ge=0, le=2), NUMBER] = 0
    """On an [NPU](npu.md), torch_npu's level of detail."""
    data_simplification: bool = True
    """On an NPU, delete raw data after the analysis."""
    analysis: Analysis = Analysis()


class Memory(Section):
    """[Peak memory](monitoring.md#memory) over a window of steps, counted from this process's first."""

    enable: bool = False
    """Record it."""
    start_step: Whole = 1
    """The window's first step; 0 includes building the model."""
    end_step: Count = 2
    """Its last."""
    save_path: Text | None = None
    """Unset, `memory` in the run."""
    dump_ranks: Ranks = [0]
    """The ranks that record."""
    stacks: Literal["python", "all"] = "python"
    """The frames in an accelerator's snapshot."""
    mem_info: bool = False
    """Print the peaks after each recorded step."""


class Debug(Section):
    """Checks that cost time or lines of output."""

    check_dataset: Literal["debug", "info", "warn"] | None = None
    """Print more of the [data's report](data.md#the-data-command): `warn` the histogram, `info` two samples
    too, and `debug` ten.
    """
    check_nan_inf: bool = False
    """As `monitor.check_for_nan_in_loss_and_grad`."""
    check_fsdp_runtime: bool = False
    """Check that each step releases and reduces every layer as planned."""


class ModelIntegration(Section):
    """[Evidence](parallelism.md#proof) that the run's parts agree about the model, in
    `model_integration.json`.
    """

    mode: Annotated[Literal["off", "build", "runtime"], OFF] = "off"
    """`build` checks each element's owner, the optimizer and the checkpoint. `runtime` also checks that the
    first gradients are finite, and that replicas agree.
    """
