"""Axolotl's data sets, templates, adapters and frozen parts."""

import re
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from hp_convert.axolotl_formats import FORMATS, BadFormat, with_formats
from hp_convert.columns import check_turns
from hp_convert.conversion import Conversion
from hp_convert.data_sets import set_sources
from hp_convert.rules import (
    PROJECTOR,
    TOWER,
    continue_adapter,
    refuse_embedding_adapters,
    set_beta,
    set_template,
)
from hp_convert.sources import DataSet, as_loaded

_LONGEST_WARMUP = 100
_OTHER_REASONING_TAGS = ("<reasoning>", "<|begin_of_thought|>")


class _Entry(BaseModel, extra="allow"):
    """One item of `datasets`. Its other keys are judged by the table's `data_keys`."""

    path: str
    type: str | dict[str, str | None] | None = None
    name: str | None = None
    split: str | None = None
    data_files: str | list[str] | None = None
    revision: str | None = None
    chat_template: str | None = None
    message_field_role: str | None = None
    message_field_content: str | None = None
    message_property_mappings: dict[str, str] = Field(default_factory=dict)
    roles: dict[str, list[str]] = Field(default_factory=dict)


def apply_rules(c: Conversion) -> None:
    key = "pretraining_dataset" if c.has("pretraining_dataset") else "datasets"
    if isinstance(path := c.given.get("pretraining_dataset"), str):
        c.given[key] = [{"path": path}]
    training, held_out = (
        [found for entry in c.get(name, list[_Entry]) or () for found in _data_sets(c, name, entry)]
        for name in (key, "test_datasets")
    )
    set_sources(c, key, training, held_out, "test_datasets")
    _system_prompt(c, key, [*training, *held_out])
    _template(c, "chat_template", c.get("chat_template", str))
    _plugins(c)
    if "text" in c.facts:
        c.set("data.too_long", "auto")  # The tool splits a long text too.
    for name in ("base_model_config", "tokenizer_config"):
        if c.raw(name) == c.raw("base_model"):
            c.skip("They repeat base_model.", name)
    set_beta(c, "rl_beta" if c.method == "grpo" and not c.has("trl.beta") else "trl.beta")
    if c.method == "grpo" and not c.has("trl.max_completion_length"):
        c.note("A completion has at most 512 tokens; generation.max_new_tokens changes that.")
    if not (c.has("warmup_steps") or c.has("warmup_ratio") or c.raw("lr_scheduler") == "constant"):
        _default_warmup(c)
    if (shards := c.get("dp_shard_size", int)) and isinstance(split := c.value("accelerator.cp_size"), int):
        # hp's FSDP group counts the CP ranks too.
        c.set("fsdp_config.dp_shard_size", shards * split, "dp_shard_size")
    if "lora" in c.facts:
        _adapter(c)
    _frozen(c)


def _default_warmup(c: Conversion) -> None:
    if (c.get("max_steps", int) or 0) * c.raw("warmup_ratio") > _LONGEST_WARMUP:
        c.set("lr_scheduler.warmup_steps", _LONGEST_WARMUP)
    elif not c.has("max_steps"):
        c.note(f"Axolotl's default warm-up has at most {_LONGEST_WARMUP} steps, and hp's has no limit.")


def _adapter(c: Conversion) -> None:
    if c.raw("adapter") == "lora" and c.get("load_in_4bit", bool):
        c.settings.pop("model.quantization", None)
        c.skip("Axolotl quantizes only for `adapter: qlora`; model.quantization=nf4 would.", "load_in_4bit")
    if c.get("lora_target_linear", bool):
        refuse_embedding_adapters(c)
        c.settings.pop("lora.targets", None)
        c.skip(
            "hp adapts every linear layer of the decoder by default.",
            "lora_target_linear",
            "lora_target_modules",
        )
    if c.raw("lora_model_dir"):
        continue_adapter(c, "lora_model_dir")


def _frozen(c: Conversion) -> None:
    if patterns := c.get("unfrozen_parameters", list[str]):
        if "lora" in c.facts:
            c.refuse(
                "unfrozen_parameters",
                "beside an adapter, hp trains whole modules.\nUse lora_modules_to_save in its place.",
            )
        if any(re.search(r"\[\d*:?\d*\]$", pattern) for pattern in patterns):
            c.refuse(
                "unfrozen_parameters", "hp trains whole parameters, and no range of rows.\nRemove the range."
            )
        # In the tool's patterns a dot is literal, unless a plus follows it.
        trained = "|".join(re.sub(r"(?<!\\)\.(?!\+)", r"\\.", pattern) for pattern in patterns)
        c.set("model.freeze", [f"^(?!{trained})"], "unfrozen_parameters")
    elif "vlm" in c.facts and "full" in c.facts:
        frozen = [TOWER, PROJECTOR] if c.get("freeze_mm_modules", bool) else []
        c.set("model.freeze", frozen, "freeze_mm_modules")


def _data_sets(c: Conversion, key: str, entry: _Entry) -> list[DataSet]:
    fields: dict[str, Any] = dict(entry.model_extra or {}) | (
        entry.type if isinstance(entry.type, dict) else {}
    )
    kind, types = _type_of(c, key, entry), c.table.lists["data_types"]
    if (usual := next((columns for names, columns in types.items() if kind in names.split()), None)) is None:
        fix = (
            "Use chat_template, alpaca or completion."
            if c.method == "sft"
            else "Remove it, or use user_defined.default with field_prompt and the other field_* keys."
        )
        c.refuse(key, f"hp does not know the type {kind!r} of {entry.path}.\n{fix}")
        return []
    found = list(
        as_loaded(
            c.lookups,
            entry.path,
            subset=entry.name,
            split=entry.split,
            files=entry.data_files,
            revision=entry.revision,
        )
    )
    if fields.pop("split_thinking", None) and any(one.may_hold(*_OTHER_REASONING_TAGS) for one in found):
        c.refuse(
            key,
            f"hp takes reasoning from <think> tags alone, and {entry.path} may have others.\n"
            "Write any others as <think>, and remove split_thinking.",
        )
    system = str(fields.pop("system_prompt", None) or "")
    formats = {name: str(text) for name in sorted(FORMATS) if (text := fields.pop(name, None))}
    columns: dict[str, Any] = dict(usual) | _further_keys(c, key, fields)
    if kind == "custom" and any(not one.names or "input" in one.names for one in found):
        columns.setdefault("extra", "input")
    if "system_format" in formats and any("system" in one.names for one in found):
        columns.setdefault("system", "system")
    if formats and kind.startswith("custom"):
        try:
            columns, system = with_formats(columns, formats, system)
        except BadFormat as error:
            c.refuse(key, str(error))
    elif formats:
        c.refuse(
            key, f"the type {kind} reads no {min(formats)}.\nRemove it, or put it under type, as a mapping."
        )
    c.facts.add("text" if "text" in columns else "conversations")
    if "text" not in columns and "chat_template" not in kind:
        set_template(c, key, "the type's own")
    mappings = {
        "role": entry.message_field_role,
        "content": entry.message_field_content,
    } | entry.message_property_mappings
    check_turns(c, key, {name: [word] for name, word in mappings.items() if word} | entry.roles)
    _template(c, key, entry.chat_template)
    reads = ["system", "tools"] if "messages" in columns else ["system"] if kind == "custom" else []
    return [
        replace(one, columns=columns, also_reads=reads if usual else None, system=system) for one in found
    ]


def _type_of(c: Conversion, key: str, entry: _Entry) -> str:
    """Return the entry's name in the table's `data_types`."""
    if isinstance(entry.type, dict) or entry.type in ("user_defined", "user_defined.default"):
        return {"sft": "custom", "kto": "custom_labels"}.get(c.method, "custom_pairs")
    if entry.type:
        return entry.type
    return "pretrain" if key == "pretraining_dataset" else "" if c.method == "sft" else "passthrough"


def _system_prompt(c: Conversion, key: str, sets: list[DataSet]) -> None:
    prompts = {one.system for one in sets if "text" not in one.columns}
    if len(prompts) > 1:
        c.refuse(
            key, "hp has one system_prompt for all sources.\nGive all the same, or use a column `system`."
        )
    elif any(prompts):
        c.set("data.system", prompts.pop(), key)


def _further_keys(c: Conversion, key: str, fields: dict[str, Any]) -> dict[str, str]:
    """Judge an entry's other keys, and return the columns that they name."""
    roles, harmless, columns = c.table.lists["columns"], c.table.lists["data_keys"], {}
    for name, value in fields.items():
        if value in (None, False, ""):
            continue
        if name in roles:
            columns[roles[name]] = str(value)
        elif not any(fine in ("*", value) for fine in harmless.get(name, ())):
            c.refuse(
                key, f"hp has no equal of a data set's {name}={value!r:.60}.\nRemove it, or change the data."
            )
    return columns


def _template(c: Conversion, key: str, name: str | None) -> None:
    if jinja := c.get("chat_template_jinja", str):
        c.set("model.chat_template", jinja, "chat_template_jinja")
    elif name != "tokenizer_default":
        set_template(c, key, name)


def _plugins(c: Conversion) -> None:
    for plugin in c.names("plugins"):
        if plugin.rpartition(".")[2] not in c.table.lists["plugins"]:
            c.refuse(
                "plugins", f"hp has no equal of {plugin}.\nRemove it if it does not change what is learned."
            )
    c.skip("hp has fused kernels of its own, and never holds full logits.", "plugins")
