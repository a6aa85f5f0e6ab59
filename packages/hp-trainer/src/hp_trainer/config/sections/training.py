"""The sections on how a run learns, and what it keeps."""

# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from hp_trainer.config.values import (
    DTYPE,
    NOT_HUGE,
    NUMBER,
    OFF,
    ONE_OR_MANY,
    Auto,
    BelowOne,
    Count,
    Fraction,
    NotNegative,
    Positive,
    Regex,
    Section,
    Text,
    Whole,
)


class Training(Section):
    """A step never crosses epochs, so an epoch's last step may be short."""

    train_iters: Count | None = None
    """The run's length in steps."""
    train_samples: Count | None = None
    """The run's length in records."""
    epochs: Annotated[Positive, NOT_HUGE] | None = None
    """The run's length in epochs. With all three unset, it is [chosen](defaults.md)."""
    lr_scheduler_iters: Count | None = None
    """The schedule's length in steps. Unset, the run's."""
    stop_at_step: Count | None = None
    """Save and exit at this step, keeping the schedule."""
    max_minutes: Positive | None = None
    """Save and exit with 75 within this many minutes of the start. Unset, Slurm's limit, if any."""
    global_batch_size: Count = 8
    """A step's records, over all devices."""
    micro_batch_tokens: Auto | Count = "auto"
    """The most tokens in a micro-batch. A longer sample goes alone."""
    micro_batch_size: Count | None = None
    """The most samples in a micro-batch."""
    max_grad_norm: NotNegative = 1.0
    """Clip the gradient's global norm to this; 0 is off."""
    loss_aggregation: Literal["token_weighted", "rank_average"] = "token_weighted"
    """How a step's [loss](models.md#losses) is averaged."""
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], DTYPE] = "auto"
    """`auto` is bf16 where it is native, [fp16](memory.md#fp16) on other GPUs, and else fp32. Gradient sums
    are always fp32.
    """
    master_weights: Annotated[Literal["fp32", "bf16"], DTYPE] = "fp32"
    """`bf16` [keeps no fp32 copy](memory.md#optimizer-state)."""
    low_precision: Annotated[Literal["off", "fp8"], OFF] = "off"
    """`fp8` runs the decoder's linear layers in [FP8](gpu.md#fp8), with the extra `fp8`."""
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    """`auto` is a GPU, else an [NPU](npu.md), else the CPU."""
    backend: Literal["gloo", "nccl", "hccl"] | None = None
    """torch.distributed's backend. Unset, the device's usual one."""
    init_device: Literal["meta", "cpu", "cuda", "npu"] = "meta"
    """A real device serves constructors that need real tensors. Each rank then briefly holds the whole model.
    """
    seed: Annotated[int, NUMBER] = 42
    """Seeds the order, held-out records, new weights, dropout and stochastic rounding."""
    enable_full_determinism: bool = False
    """Use torch's deterministic algorithms."""
    eval_steps: Whole = 0
    """Steps between evaluations; 0 is never. One always runs before and after training."""
    eval_epochs: Whole = 1
    """Epochs between evaluations; 0 is never."""
    eval_at: Annotated[list[Count], BeforeValidator(lambda v: [v] if isinstance(v, int) else v)] = []
    """Further steps to evaluate at."""
    eval_iters: Count | None = None
    """The most batches of `global_batch_size` records to evaluate. Unset, all."""
    early_stopping_patience: Count | None = None
    """Stop after this many consecutive evaluations without a better `checkpoint.best_metric`."""
    stop_early: bool = False
    """Stop once [more would not help](defaults.md#the-best-step). It is true with a chosen length."""
    logging_steps: Count = 1
    """Steps between the console's reports; the files get every step."""
    gc_steps: Whole = 0
    """Steps between garbage collections, on all ranks together; 0 leaves it to Python."""
    empty_cache_steps: Whole = 0
    """Steps between releases of an accelerator's cache; 0 is never."""
    empty_cache_before_backward: bool = False
    """Release that cache before each backward pass."""
    timeout_seconds: Annotated[float, Field(gt=0, le=10**9), NUMBER] = 1800
    """A [stalled run](runs.md#when-something-goes-wrong) ends after this long without progress."""
    callbacks: Annotated[list[Text], ONE_OR_MANY] = []
    """Functions that take an [event](python.md#callbacks): `module:name`, or from Python the function."""


class Group(Section):
    match: Regex
    """A regex, searched in parameter names."""
    name: Literal["adamw", "adamw_8bit", "muon"] | None = None
    """Unset, `optimizer.name`."""
    lr: NotNegative | None = None
    """Unset, `optimizer.lr`."""
    weight_decay: NotNegative | None = None
    """Unset, `optimizer.weight_decay`."""


class Optimizer(Section):
    """See [Optimizers](optimizers.md)."""

    name: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """`adamw_8bit` has 8-bit moments. `muon` trains the hidden matrices, and AdamW the rest."""
    lr: NotNegative = 2e-5
    """The peak learning rate. Unset, a run [chooses it](defaults.md#the-rate). Your own loop gets 2e-5, or
    2e-4 with LoRA.
    """
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NotNegative = 0.0
    """It applies to every parameter, norms and biases too."""
    groups: list[Group] = []
    """Parameters with their own settings; the first match wins."""


class Scheduler(Section):
    """The learning rate over the steps."""

    name: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """`wsd` holds the rate, and then decays linearly."""
    warmup_steps: Whole = 0
    """Step k of w gets k/w of the rate, never 0."""
    warmup_ratio: Fraction = 0.0
    """The warm-up's share of the schedule."""
    min_lr: NotNegative = 0.0
    """Where the decay ends. Groups with another rate keep their ratio to it."""
    decay_ratio: Annotated[float, Field(gt=0, le=1), NUMBER] = 0.1
    """The decay's share of `wsd`'s steps."""


class Loss(Section):
    """The weights of [further terms](models.md#losses)."""

    mtp_weight: NotNegative = 0.3
    """Multi-token prediction, with `model.mtp_depth`."""
    moe_balance_weight: NotNegative = 0.0
    """The experts' load-balancing loss."""
    label_smoothing: Fraction = 0.0
    """As in `F.cross_entropy`."""
    prompt_weight: Fraction = 0.0
    """A run's weight for the other tokens before a record's last answer. A small file of labels [gets
    one](defaults.md#labels).
    """
    z_loss: NotNegative = 0.0
    """The logits' mean squared log-sum-exp."""

    @property
    def terms(self) -> dict[str, float]:
        """The keys that the model's objective takes."""
        return self.model_dump(exclude={"prompt_weight"})


class Lora(Section):
    """See [LoRA](models.md#lora)."""

    rank: Whole = 0
    """The adapter's rank. With 0, all weights train."""
    alpha: Positive | None = None
    """The adapter is scaled by alpha / rank. Unset, 2 x rank."""
    dropout: BelowOne = 0.0
    """The dropout on an adapter's input."""
    targets: Annotated[Annotated[list[Text], Field(min_length=1)] | None, ONE_OR_MANY] = None
    """Ends of module names, as `q_proj`, or regexes. Unset, the decoder's linear layers."""
    also_train: Annotated[list[Text], ONE_OR_MANY] = []
    """Modules to train whole, named the same way."""
    experts: bool = False
    """Also adapt stacked experts, each separately."""
    use_rslora: bool = False
    """Scale by alpha / sqrt(rank) instead."""

    @property
    def scale(self) -> float:
        """The factor on the adapter's product, or 0 without one."""
        return self.rank and (self.alpha or 2 * self.rank) / self.rank ** (0.5 if self.use_rslora else 1)


class Checkpoint(Section):
    """See [Runs](runs.md). The last step is always saved."""

    every_steps: Whole = 0
    """Steps between checkpoints; 0 is never."""
    every_minutes: NotNegative = 30
    """Minutes between checkpoints; 0 is never."""
    keep: Count = 2
    """Keep this many newest checkpoints."""
    async_save: bool = True
    """Write in the background."""
    resume: Text = "auto"
    """`auto` resumes the folder's run; `never` refuses a used folder; a path branches from another run or
    checkpoint.
    """
    allow_changed_data: bool = False
    """Resume from the same position even if the data has changed. This is not saved for later starts."""
    export: Literal["best"] | bool = True
    """Write `model/` at the end, or with `best` at the evaluation with the best `best_metric`. Unset, `best`
    given evaluation records.
    """
    best_metric: Text = "eval/loss"
    """What `export=best` and early stopping [go by](evaluation.md#in-training): a loss, or `eval/NAME` for
    one of `eval.metrics`. hp-post-train defaults to `eval/total_loss`, and GRPO to `eval/reward`. Where
    `export` is chosen, [this is too](defaults.md#the-best-step).
    """
    later_on_tie: bool = False
    """Export the later step when `best_metric` ties. It is true where `export` is chosen."""
    export_every_epochs: Whole = 0
    """Epochs between exports to `exports/epoch_N`; 0 is never."""
    export_dtype: Annotated[Literal["bf16", "fp16", "fp32"], DTYPE] | None = None
    """The exported weights' type. Unset, the source model's."""
