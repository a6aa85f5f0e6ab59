"""pydantic's errors, turned into one message with the key, the cause and the fix."""

import difflib
import re

from pydantic import ValidationError

from hp_trainer.config.schema import Config
from hp_trainer.config.values import keys_of

_FLAGS = {"model.name_or_path": "--model", "data.source": "--data"}
# What TRL and LLaMA-Factory call a key, where its likeness would not find ours.
_ELSEWHERE = {
    name: key
    for key, names in {
        "model.chat_template": "chat_template_path template",
        "model.activation_checkpointing": "gradient_checkpointing",
        "model.quantization": "load_in_4bit quantization_bit",
        "data.source": "dataset dataset_name",
        "data.eval_source": "eval_dataset",
        "data.eval_fraction": "val_size",
        "data.max_seq_len": "max_length cutoff_len",
        "data.train_on": "assistant_only_loss completion_only_loss mask_history train_on_prompt",
        "training.epochs": "num_train_epochs",
        "training.train_iters": "max_steps",
        "training.global_batch_size": "batch_size per_device_train_batch_size gradient_accumulation_steps",
        "training.precision": "bf16 fp16",
        "checkpoint.best_metric": "metric_for_best_model",
        "optimizer.name": "optim",
        "optimizer.lr": "learning_rate",
        "lr_scheduler.name": "lr_scheduler_type",
        "lora.rank": "r lora_r use_peft finetuning_type",
        "lora.targets": "lora_target lora_target_modules target_modules",
        "lora.also_train": "additional_target lora_modules_to_save modules_to_save",
        "checkpoint.every_steps": "save_steps",
        "checkpoint.keep": "save_total_limit",
    }.items()
    for name in names.split()
}


def explain(error: ValidationError, schema: type[Config]) -> str:
    """Explain the most telling error: a later version before an unknown key, and that before others."""
    known = [key for key, *_ in keys_of(schema)]
    faults = sorted(
        error.errors(),
        key=lambda e: (e["loc"] != ("version",), e["type"] != "extra_forbidden", -len(e["loc"])),
    )

    def key_of(place: tuple[int | str, ...]) -> str:
        # A place also holds list indices, and pydantic's names for the arms of a union.
        key = ""
        for part in place:
            key = longer if (longer := f"{key}.{part}".lstrip(".")) in known else key
        return key

    fault = faults[0]
    key, value = key_of(fault["loc"]), fault["input"]
    if fault["type"] == "extra_forbidden":
        key = f"{key_of(fault['loc'][:-1])}.{fault['loc'][-1]}".lstrip(".")
        while isinstance(value, dict) and value:
            key, value = f"{key}.{next(iter(value))}", next(iter(value.values()))
        if key in known:
            return f"{key} is written with a dot inside the config.\nIndent it under its section."
        return f"unknown key {key}.\nThe nearest is {_nearest(key, known)}."
    if fault["type"] == "missing" and isinstance(fault["loc"][-1], str):
        return f"{key} is missing.\n" + (
            f"Give {_FLAGS[key]}, or set it in a config." if key in _FLAGS else "Add it."
        )
    reasons = [
        re.sub(r"^(Value error,|Input|String|List|Tuple) ", "", e["msg"])
        for e in faults
        if key_of(e["loc"]) == key
    ]
    if not key:
        return reasons[0]
    wanted = ", or ".join(dict.fromkeys(reason.partition(", unable")[0] for reason in reasons))
    wanted = re.sub(r"a valid dictionary or instance of .*", "a section of keys", wanted)
    return f"{key}={value!r} is impossible.\nIt {wanted}."


def _nearest(unknown: str, known: list[str]) -> str:
    last = unknown.rpartition(".")[2]

    def likeness(key: str) -> float:
        pairs = ((unknown, key), (last, key.rpartition(".")[2]))
        whole, own_name = (difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        return whole + 2 * own_name

    # Some put the section into the name, as in lora_alpha.
    joined = next((key for key in known if key.replace(".", "_") == last and "." in key), None)
    return _ELSEWHERE.get(last) or joined or max(known, key=likeness)
