"""The mappings that all the tools share, and that need several keys at once."""

import json
import math
import re
from pathlib import Path
from typing import Any

from hp_base.yaml_limits import read_limited
from hp_convert import grpo
from hp_convert.batch import set_global_batch
from hp_convert.conversion import Conversion

_SPARED_FROM_DECAY = "(?i)norm|bias|ln_"
# These names cover the vision towers and projectors of the families that hp-vlm-sft trains.
TOWER = r"vision_(tower|model)\.|visual\.(?!.*merger)"
PROJECTOR = r"multi_modal_projector|connector|merger|embed_vision"
_EMBEDDINGS = ("embed_tokens", "lm_head", "wte", "word_embeddings", "embed_in", "embed_out")


def apply_rules(c: Conversion) -> None:
    for rule in (_length, _schedule, _optimizer, _precision, _intervals, _sinks, _deepspeed, _lora, _method):
        rule(c)
    set_global_batch(c)
    _leave_nothing_to_choose(c)


def _leave_nothing_to_choose(c: Conversion) -> None:
    """The other tools hold nothing out unasked, and keep the last step."""
    if not (c.value("data.eval_source") or c.value("data.eval_fraction")):
        c.set("data.eval_fraction", 0)
    elif not c.value("checkpoint.export"):
        c.set("checkpoint.export", True)


def continue_adapter(c: Conversion, name: str) -> None:
    """Go on from the adapter that the tool's key names, whose own files say what it trains."""
    c.set("model.name_or_path", next(iter(c.names(name)), None), name)
    for key in [
        key for key in c.settings if key.startswith(("lora.", "model.revision")) and key != "lora.dropout"
    ]:
        del c.settings[key]
    c.note("The adapter's files give its base model, rank, alpha and targets.", name)


def refuse_embedding_adapters(c: Conversion) -> None:
    """Refuse an adapter on the embedding or the head, unless the tool trains that module whole anyway."""
    targets, origins = c.settings.get("lora.targets", ([], ()))
    if not (named := [name for name in targets if name.rpartition(".")[2] in _EMBEDDINGS]):
        return
    c.set("lora.targets", others := [name for name in targets if name not in named], *origins)
    if not others or not set(named) <= set(c.value("lora.also_train") or ()):
        c.refuse(
            origins[0],
            f"hp needs a linear layer to adapt, and has no adapter for {' and '.join(named)}.\n"
            "List only the decoder's. To train another module in full, list it among the modules to save.",
        )


def stop_at_long_records(c: Conversion, treatment: str, *names: str) -> None:
    """Make an error of a long record, which the tool cuts in a way that hp does not have."""
    c.set("data.too_long", "error", *names)
    c.note(
        f"{c.table.name} {treatment}. hp stops at one before it trains, and gives the data.max_seq_len that "
        "keeps it whole.",
        *names,
    )


def set_template(c: Conversion, key: str, name: str | None) -> None:
    """Take ChatML if the tool names it. In place of its other templates, the model's own is used."""
    if name == "chatml":
        c.set("model.chat_template", name, key)
    elif name:
        c.note(
            "hp writes each record in the model's own chat template, whose wording and default system prompt "
            "may differ, and the export prompts with it too. For a base model that has none, set "
            "model.chat_template=chatml.",
            key,
        )


def freeze_vision_parts(c: Conversion, tower: str, projector: str, language_model: str) -> None:
    """Freeze the parts of a vision-language model whose keys, which these name, are true."""
    parts = {tower: TOWER, projector: PROJECTOR, language_model: r"language_model\.|lm_head"}
    frozen = {name: pattern for name, pattern in parts.items() if c.get(name, bool)}
    if "vlm" in c.facts and "full" in c.facts:
        c.set("model.freeze", list(frozen.values()), *parts)
    elif "vlm" in c.facts:
        for name in (name for name in parts if (name in frozen) == (name == language_model)):
            c.refuse(name, "hp's LoRA adapts the language model alone.\nRemove it, and see lora.also_train.")


def set_beta(c: Conversion, name: str) -> None:
    """TRL's `beta` belongs to whichever method runs."""
    if c.method not in ("sft", "reward") and (beta := c.get(name, float)) is not None:
        c.set(f"{c.method if c.method in ('grpo', 'distill') else 'preference'}.beta", beta, name)


def _length(c: Conversion) -> None:
    if (steps := c.get("max_steps", int) or 0) > 0:
        c.set("training.train_iters", max(1, steps // grpo.updates_per_step(c)), "max_steps")
        if grpo.updates_per_step(c) > 1:
            c.note(
                "A step of hp holds all updates on its rollouts, and the tool's is one update.", "max_steps"
            )
    else:
        epochs = c.get("num_train_epochs", float)
        scaled = round(epochs * c.epoch_scale, 4) if epochs and c.epoch_scale != 1 else None
        c.set("training.epochs", scaled or (epochs and c.raw("num_train_epochs")), "num_train_epochs")


def _schedule(c: Conversion) -> None:
    steps, ratio = c.get("warmup_steps", float), c.get("warmup_ratio", float)
    if c.raw("lr_scheduler_type") == "constant":
        c.skip("The tool's constant schedule has no warm-up.", "warmup_steps", "warmup_ratio")
    elif steps and steps < 1:
        c.set("lr_scheduler.warmup_ratio", steps, "warmup_steps")
    elif steps or (steps == 0 and not c.has("warmup_ratio")):
        c.set("lr_scheduler.warmup_steps", math.ceil((steps or 0) / grpo.updates_per_step(c)), "warmup_steps")
    elif ratio is not None and not c.value("lr_scheduler.warmup_steps"):
        c.set("lr_scheduler.warmup_ratio", ratio, "warmup_ratio")
    for name in (
        "lr_scheduler_kwargs.min_lr_rate",
        "lr_scheduler_kwargs.min_lr_ratio",
        "cosine_min_lr_ratio",
    ):
        if share := c.get(name, float):
            c.set("lr_scheduler.min_lr", _times_rate(c, share), name)
    if c.value("lr_scheduler.name") == "wsd":
        _decay(c)


def _decay(c: Conversion) -> None:
    """Set the share of the run in which warmup_stable_decay decays."""
    steps, stable, kind = (
        f"lr_scheduler_kwargs.{name}" for name in ("num_decay_steps", "num_stable_steps", "decay_type")
    )
    length, decay = c.get("max_steps", int) or 0, c.get(steps, int) or 0
    is_whole = c.raw(stable) in (None, length - decay - (c.get("warmup_steps", float) or 0))
    if c.raw(kind) == "linear" and 0 < decay <= length and is_whole:
        c.set("lr_scheduler.decay_ratio", decay / length, steps, stable, kind)
    else:
        c.refuse(
            "lr_scheduler_type",
            "hp's wsd decays linearly, in a share of the steps that ends the run.\nGive max_steps, and in "
            "lr_scheduler_kwargs decay_type: linear and num_decay_steps, without num_stable_steps.",
        )


def _times_rate(c: Conversion, factor: float) -> float:
    return float(f"{factor * (c.get('learning_rate', float) or 0):.12g}")


def _optimizer(c: Conversion) -> None:
    if c.raw("adam_beta1") is not None or c.raw("adam_beta2") is not None:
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
    if isinstance(given, str) and (preset := re.fullmatch(r"zero[0-3](_offload)?", given)):  # ms-swift's
        given = {"zero_optimization": {"offload_optimizer": {"device": "cpu" if preset[1] else "none"}}}
    try:
        settings: Any = given if isinstance(given, dict) else json.loads(read_limited(Path(str(given))))
        zero = settings.get("zero_optimization", {})
        offloads = any(
            zero.get(f"offload_{part}", {}).get("device", "none") != "none" for part in ("optimizer", "param")
        )
        optimizer = str(settings.get("optimizer", {}).get("type", "adamw")).lower()
    except (OSError, ValueError, AttributeError, RecursionError):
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
    refuse_embedding_adapters(c)
    if "lora" in c.facts and c.names("lora_target_parameters"):
        if all(re.fullmatch(r"\D*experts\D*", name) for name in c.names("lora_target_parameters")):
            c.set("lora.experts", True, "lora_target_parameters")
            c.note(
                "hp adapts all stacked experts in every layer. It also adapts lora.targets, "
                "which by default are all linear layers.",
                "lora_target_parameters",
            )
        else:
            c.refuse(
                "lora_target_parameters",
                "of bare parameters, hp adapts only stacked experts, in every layer.\n"
                "Remove the others, and the layers' numbers.",
            )


def _method(c: Conversion) -> None:
    if "text" in c.facts:
        if "conversations" not in c.facts:
            c.settings.pop("data.train_on", None)
        c.note("Each text is a document of its own. Texts are not joined.")
    for name in ("router_aux_loss_coef", "moe_aux_loss_coef") if c.method != "sft" else ():
        if c.get(name, float):
            c.refuse(name, f"hp's {c.method} has no load-balancing loss.\nSet it to 0.")
    if c.method != "sft" and "vlm" in c.facts:
        c.note("Images and video need the extra hp-post-train[vision].")
    if c.method not in ("sft", "distill") and c.value("lora.dropout"):
        c.note(f"hp turns all dropout off for {c.method}.", "lora_dropout")
    if c.method == "kto":
        c.note("KTO's KL estimate is taken over the whole step, and not over each micro-batch.")
    if c.method == "grpo":
        grpo.apply_rules(c)
