"""pydantic's errors, turned into one message with each one's place, key, cause and fix."""

import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from hp_base.yaml_text import Location
from hp_trainer.config.schema import Config
from hp_trainer.config.values import keys_of

Fault = Mapping[str, Any]  # one of pydantic's errors
MOST_ERRORS = 30  # in one message
_FAULTS_READ = 300  # A union gives several for one error.
_APPS = dict.fromkeys(("method", "preference", "distill", "grpo"), "hp-post-train") | {
    "graph": "hp-graph-train"
}
_IN_THE_ADDRESS = ("split", "subset", "dataset_config", "dataset_train_split", "dataset_test_split")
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
        "data.max_seq_len": "max_length max_prompt_length cutoff_len",
        "data.train_on": "assistant_only_loss completion_only_loss mask_history train_on_prompt",
        "training.epochs": "num_train_epochs",
        "training.train_iters": "max_steps",
        "training.global_batch_size": "batch_size per_device_train_batch_size gradient_accumulation_steps "
        "generation_batch_size steps_per_generation",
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
        "data.system": "system_prompt default_system",
        "generation.max_new_tokens": "max_completion_length",
        "grpo.rewards": "reward_funcs",
        "grpo.environment": "environment_factory",
        "grpo.agent": "rollout_func",
        "grpo.max_turns": "max_tool_calling_iterations",
        "grpo.loss": "loss_type scale_rewards importance_sampling_level",
        "grpo.group_size": "num_generations",
        "grpo.updates_per_step": "num_iterations",
        "grpo.mask_truncated": "mask_truncated_completions",
    }.items()
    for name in names.split()
}


def explain_each(
    error: ValidationError, schema: type[Config], place_of: Callable[[Location], str]
) -> list[str]:
    """Explain every error. `place_of` returns where a key stands, such as a file's line, or an empty text."""
    known = [key for key, *_ in keys_of(schema)]
    # A later version has keys of its own, so nothing else can be judged.
    faults = [fault for fault in error.errors() if fault["loc"] == ("version",)] or error.errors()
    faults = faults[:_FAULTS_READ]
    by_place: dict[Location, list[Fault]] = {}
    found: list[tuple[Location, str]] = []
    for fault in faults:
        place = _without_union_arms(fault["loc"], known)
        if fault["type"] == "extra_forbidden":
            unknown = (*_without_union_arms(fault["loc"][:-1], known), fault["loc"][-1])
            leaves = _leaves(unknown, fault["input"])[: max(0, MOST_ERRORS + 1 - len(found))]
            found += [(leaf, _unknown(_dotted(leaf)[:200], known)) for leaf in leaves]
        else:
            by_place.setdefault(place, []).append(fault)
    deeper = [*by_place, *(place for place, _ in found)]
    for place, own in by_place.items():
        if not place:
            found += [(place, text) for text in _reason(own[0]).split("\n\n")]
        # A union's other arms fail too, when a value inside one arm is wrong.
        elif not any(other[: len(place)] == place != other for other in deeper):
            found.append((place, _impossible(_dotted(place), own)))
    return [f"{at}: {text}" if (at := place_of(place)) else text for place, text in found]


def numbered(messages: list[str], subject: str) -> str:
    """Join several errors into one message."""
    if len(messages := list(dict.fromkeys(messages))) == 1:
        return messages[0]
    items = (
        f"{number}. " + text.replace("\n", "\n   ") for number, text in enumerate(messages[:MOST_ERRORS], 1)
    )
    count = f"over {MOST_ERRORS}" if len(messages) > MOST_ERRORS else len(messages)
    return "\n".join([f"{subject} has {count} errors.", *items])


def _dotted(place: Location) -> str:
    return ".".join(part for part in place if isinstance(part, str))


def _without_union_arms(place: Location, known: list[str]) -> Location:
    """Keep a place's keys and list indices, and drop pydantic's names for the arms of a union."""
    kept: Location = ()
    for part in place:
        if isinstance(part, int) or _dotted((*kept, part)) in known:
            kept += (part,)
    return kept


def _leaves(place: Location, value: object) -> list[Location]:
    if isinstance(value, dict) and value:
        return [leaf for name, item in value.items() for leaf in _leaves((*place, str(name)), item)]
    return [(*place[:-1], str(place[-1]))]


def _unknown(key: str, known: list[str]) -> str:
    if key in known:
        return f"{key} is written with a dot inside the config.\nIndent it under its section."
    if (section := key.partition(".")[0]) in _APPS and section not in known:
        return f"unknown key {key}.\nIt is one of {_APPS[section]}'s; run that app."
    if key.rpartition(".")[2] in _IN_THE_ADDRESS:
        return f"unknown key {key}.\nPut it in the address: 'OWNER/NAME?subset=SUBSET&split=SPLIT'."
    return f"unknown key {key}.\nThe nearest is {_nearest(key, known)}."


def _reason(fault: Fault) -> str:
    return re.sub(r"^(Value error,|Input|String|List|Tuple) ", "", fault["msg"])


def _impossible(key: str, faults: list[Fault]) -> str:
    if faults[0]["type"] == "missing" and isinstance(faults[0]["loc"][-1], str):
        fix = f"Give {_FLAGS[key]}, or set it in a config." if key in _FLAGS else "Add it."
        return f"{key} is missing.\n{fix}"
    wanted = ", or ".join(dict.fromkeys(_reason(fault).partition(", unable")[0] for fault in faults))
    wanted = re.sub(r"a valid dictionary or instance of .*", "a section of keys", wanted)
    return f"{key}={faults[0]['input']!r:.200} is impossible.\nIt {wanted}."


def _nearest(unknown: str, known: list[str]) -> str:
    last = unknown.rpartition(".")[2]

    def likeness(key: str) -> float:
        pairs = ((unknown, key), (last, key.rpartition(".")[2]))
        whole, own_name = (difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        return whole + 2 * own_name

    # Some put the section into the name, as in lora_alpha.
    joined = next((key for key in known if key.replace(".", "_") == last and "." in key), None)
    return (_ELSEWHERE[last] if _ELSEWHERE.get(last) in known else joined) or max(known, key=likeness)
