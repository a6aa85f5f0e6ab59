"""The mappings that all three tools share, and that need several keys at once."""

import json
import math
from pathlib import Path
from typing import Any

from hp_trainer.convert.batch import set_global_batch
from hp_trainer.convert.conversion import Conversion

_SPARED_FROM_DECAY = "(?i)norm|bias|ln_"
_EMBEDDINGS = ("embed_tokens", "lm_head", "wte", "word_embeddings", "embed_in", "embed_out")


def apply_rules(c: Conversion) -> None:
    for rule in (_length, _schedule, _optimizer, _precision, _intervals, _sinks, _deepspeed, _lora, _method):
        rule(c)
    set_global_batch(c)


def continue_adapter(c: Conversion, name: str) -> None:
    """Go on from the adapter that the tool's key names, whose own files say what it trains."""
    c.set("model.name_or_path", c.get(name, str), name)
    for key in [
        key for key in c.settings if key.startswith(("lora.", "model.revision")) and key != "lora.dropout"
    ]:
        del c.settings[key]
    c.note("The adapter's files give its base model, rank, alpha and targets.", name)


def train_embeddings_whole(c: Conversion) -> None:
    """Move the embedding and the head, on which hp puts no adapter, to `lora.also_train`."""
    targets, origins = c.settings.get("lora.targets", ([], ()))
    if whole := [name for name in targets if name.rpartition(".")[2] in _EMBEDDINGS]:
        c.set("lora.targets", [name for name in targets if name not in whole], *origins)
        already = c.value("lora.also_train") or []
        c.extend("lora.also_train", [name for name in whole if name not in already], *origins)
        c.note(f"hp trains {' and '.join(whole)} in full, which takes more memory than an adapter.", *origins)


def set_beta(c: Conversion, name: str) -> None:
    """TRL's `beta` belongs to whichever method runs."""
    if c.method != "sft" and (beta := c.get(name, float)) is not None:
        c.set(f"{c.method if c.method in ('grpo', 'distill') else 'preference'}.beta", beta, name)


def _updates(c: Conversion) -> int:
    """Return how many of the tool's steps make one of hp's."""
    return max(1, int(float(c.value("grpo.updates_per_step") or 1)))


def _length(c: Conversion) -> None:
    if (steps := c.get("max_steps", int) or 0) > 0:
        c.set("training.train_iters", max(1, steps // _updates(c)), "max_steps")
        if _updates(c) > 1:
            c.note(
                "A step of hp holds all updates on its rollouts, and the tool's is one update.", "max_steps"
            )
    else:
        c.set("training.epochs", c.raw("num_train_epochs"), "num_train_epochs")


def _schedule(c: Conversion) -> None:
    steps, ratio = c.get("warmup_steps", float), c.get("warmup_ratio", float)
    if c.raw("lr_scheduler_type") == "constant":
        c.skip("The tool's constant schedule has no warm-up.", "warmup_steps", "warmup_ratio")
    elif steps and steps < 1:
        c.set("lr_scheduler.warmup_ratio", steps, "warmup_steps")
    elif steps or (steps == 0 and not c.has("warmup_ratio")):
        c.set("lr_scheduler.warmup_steps", math.ceil((steps or 0) / _updates(c)), "warmup_steps")
    elif ratio is not None and not c.value("lr_scheduler.warmup_steps"):
        c.set("lr_scheduler.warmup_ratio", ratio, "warmup_ratio")
    for name in (
        "lr_scheduler_kwargs.min_lr_rate",
        "lr_scheduler_kwargs.min_lr_ratio",
        "cosine_min_lr_ratio",
    ):
        if share := c.get(name, float):
            c.set("lr_scheduler.min_lr", _times_rate(c, share), name)


def _times_rate(c: Conversion, factor: float) -> float:
    return float(f"{factor * (c.get('learning_rate', float) or 0):.12g}")


def _optimizer(c: Conversion) -> None:
    if c.has("adam_beta1") or c.has("adam_beta2"):
        first, second = c.get("adam_beta1", float), c.get("adam_beta2", float)
        betas = [0.9 if first is None else first, 0.999 if second is None else second]
        c.set("optimizer.betas", betas, "adam_beta1", "adam_beta2")
    if c.value("optimizer.name") == "muon" and (masters := c.settings.pop("training.master_weights", None)):
        c.note("With Muon, hp keeps fp32 master weights, which need no such rounding.", *masters.origins)
    if "lora" in c.facts:
        if ratio := c.get("loraplus_lr_ratio", float):
            c.extend(
                "optimizer.groups", [{"match": "lora_B", "lr": _times_rate(c, ratio)}], "loraplus_lr_ratio"
            )
    elif c.value("optimizer.weight_decay"):
        c.extend("optimizer.groups", [{"match": _SPARED_FROM_DECAY, "weight_decay": 0}], "weight_decay")


def _precision(c: Conversion) -> None:
    wanted = {"fp32": ["float32"], "bf16": ["bf16", "pure_bf16", "bfloat16"], "fp16": ["fp16", "float16"]}
    if c.raw("bf16") == "auto":
        wanted = {"fp32": ["float32"]}
    for precision, names in wanted.items():
        if on := [name for name in names if c.get(name, bool)]:
            c.set("training.precision", precision, *on)
            return
    if c.has("bf16"):
        c.set("training.precision", "auto" if c.raw("bf16") == "auto" else "fp32", "bf16")


def _intervals(c: Conversion) -> None:
    """Set how often to log, save and evaluate. hp refuses keys about an evaluation that has no data."""
    evaluates = bool(c.value("data.eval_source") or c.value("data.eval_fraction"))
    for name, key, strategy in (
        ("logging_steps", "training.logging_steps", "logging_strategy"),
        ("save_steps", "checkpoint.every_steps", "save_strategy"),
        ("eval_steps", "training.eval_steps", "eval_strategy"),
    ):
        steps, length = c.get(name, float), c.value("training.train_iters")
        if not steps or c.raw(strategy) not in (None, "steps") or (name == "eval_steps" and not evaluates):
            continue
        if steps >= 1 or length:
            c.set(key, int(steps) if steps >= 1 else max(1, round(steps * length)), name, strategy)
        else:
            c.note(f"hp takes a number of steps, and not a share of the run: set {key}.", name)
    if c.raw("save_strategy") == "epoch":
        c.set("checkpoint.export_every_epochs", 1, "save_strategy")
        c.note("Each epoch leaves an export, and checkpoints come every 30 minutes.", "save_strategy")
    if evaluates and c.raw("eval_strategy") == "epoch":
        c.set("training.eval_epochs", 1, "eval_strategy")
    for key in ("checkpoint.export", "training.early_stopping_patience") if not evaluates else ():
        c.settings.pop(key, None)


def _sinks(c: Conversion) -> None:
    sinks = set(c.names("report_to")) - {"none"}
    for sink, key in (("wandb", "wandb.enabled"), ("tensorboard", "metrics.tensorboard")):
        if sink in sinks:
            c.set(key, True, "report_to")
    if sinks - {"wandb", "tensorboard"}:
        c.note(
            "hp logs to metrics.jsonl, TensorBoard, W&B and Iceberg, and to no other service.", "report_to"
        )
    if c.value("wandb.project") and c.value("wandb.enabled") is None:
        c.set("wandb.enabled", True, "wandb_project")


def _deepspeed(c: Conversion) -> None:
    if not (given := c.raw("deepspeed")):
        return
    sharded = "hp uses FSDP in place of DeepSpeed, which shards as ZeRO 3 does: add --nproc N."
    try:
        settings: Any = given if isinstance(given, dict) else json.loads(Path(str(given)).read_bytes())
        zero = settings.get("zero_optimization", {})
        offloads = any(
            zero.get(f"offload_{part}", {}).get("device", "none") != "none" for part in ("optimizer", "param")
        )
        optimizer = str(settings.get("optimizer", {}).get("type", "adamw")).lower()
    except (OSError, ValueError, AttributeError):
        c.note(
            f"{sharded} {given} could not be read; if it offloads, set fsdp_config.cpu_offload=true.",
            "deepspeed",
        )
        return
    c.note(sharded + (" The file's scheduler is not used." if "scheduler" in settings else ""), "deepspeed")
    if offloads:
        c.set("fsdp_config.cpu_offload", True, "deepspeed")
    if optimizer not in ("adam", "adamw", "fusedadam", "deepspeedcpuadam"):
        c.refuse(
            "deepspeed",
            f"its optimizer is {optimizer}, and hp has AdamW and Muon.\nRemove that from the file.",
        )


def _lora(c: Conversion) -> None:
    if "lora.rank" in c.settings and not c.value("lora.rank"):
        c.refuse(c.settings["lora.rank"].origins[0], "the adapter has no rank.\nGive it one above 0.")
    if "lora" not in c.facts and c.value("model.quantization") == "nf4":
        c.refuse(
            c.settings["model.quantization"].origins[0],
            "4-bit weights do not train.\nAdd a LoRA adapter, or remove it.",
        )
    train_embeddings_whole(c)
    if c.value("lora.targets") == [] and c.value("lora.also_train"):
        c.refuse(c.settings["lora.targets"].origins[0], "hp needs a linear layer to adapt.\nAdd one.")
    if "lora" in c.facts and c.names("lora_target_parameters"):
        if all("experts" in name for name in c.names("lora_target_parameters")):
            c.set("lora.experts", True, "lora_target_parameters")
            c.note(
                "hp adapts all stacked experts in every layer. It also adapts lora.targets, "
                "which by default are all linear layers.",
                "lora_target_parameters",
            )
        else:
            c.refuse(
                "lora_target_parameters",
                "of bare parameters, hp adapts only stacked experts.\nRemove the others.",
            )


def _method(c: Conversion) -> None:
    if "text" in c.facts:
        if "conversations" in c.facts:
            c.note("data.too_long holds for all sources, so a long conversation keeps the turns that fit.")
        else:
            c.settings.pop("data.train_on", None)
        c.set("data.too_long", "auto")
        c.note("Each text is a document of its own, and a long one is split. Texts are not joined.")
    if c.method != "sft" and "vlm" in c.facts:
        c.errors.append(f"{c.file}: {c.method} takes text only in hp.\nLeave out the images and videos.")
    if c.method not in ("sft", "distill") and c.value("lora.dropout"):
        c.note(f"hp turns all dropout off for {c.method}.", "lora_dropout")
    if c.method == "kto":
        c.note("KTO's KL estimate is taken over the whole step, and not over each micro-batch.")
    if c.method == "grpo":
        _grpo(c)


def _grpo(c: Conversion) -> None:
    prefix = "trl." if "trl" in c.table.sections else ""
    functions, level, scale = (
        prefix + name for name in ("reward_funcs", "importance_sampling_level", "scale_rewards")
    )
    names = [
        c.table.lists["rewards"].get(name) or ":".join(name.rsplit(".", 1)) for name in c.names(functions)
    ]
    if not names or any(":" not in name for name in names):
        c.refuse(functions, "hp must import each reward function.\nName each as module.function.")
    c.set("grpo.rewards", names, functions)
    c.note(
        "Each is imported as module:function. hp passes no trainer_state and no logging functions.", functions
    )
    if c.raw(level) == "sequence":
        if c.value("grpo.loss") == "dr_grpo":
            c.refuse(level, "hp's dr_grpo has a ratio for each token.\nChoose one of the two.")
        c.set("grpo.loss", "gspo", level)
    is_scaled = c.raw(scale) not in ("none", False)
    if c.raw(scale) == "batch" or (not is_scaled and c.value("grpo.loss") != "dr_grpo"):
        c.refuse(
            scale, "hp scales advantages by the group, and not at all under dr_grpo.\nChoose one of those."
        )
    elif is_scaled and c.value("grpo.loss") == "dr_grpo":
        c.note("hp's dr_grpo does not divide advantages by their deviation, as in its paper.", scale)
