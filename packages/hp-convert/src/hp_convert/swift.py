"""The method, the data sets and the adapters of ms-swift's argument files."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hp_base.yaml_limits import read_limited
from hp_convert.conversion import Conversion
from hp_convert.data_sets import interleaved, set_sources
from hp_convert.rules import (
    continue_adapter,
    freeze_vision_parts,
    set_beta,
    set_template,
    stop_at_long_records,
)
from hp_convert.sources import FILE, DataSet, as_loaded, is_on_this_machine

_RECORDS_A_STEP = 16  # without gradient_accumulation_steps
_SOURCE = re.compile(
    r"(?:(?P<hub>(?i:hf|ms))::)?(?P<place>.+?)(?::(?P<subsets>[^:#]+))?(?:#(?P<sample>\d+))?"
)


def choose_method(c: Conversion) -> None:
    """Fill in what the command would say. The file does not name it, so its keys must tell."""
    if not (c.has("tuner_type") or c.has("train_type")):
        c.use_lora("tuner_type")
    signs = [name for name in c.table.lists["signs"]["rlhf"].split() if c.has(name)]
    if signs and not c.has("rlhf_type"):
        c.set("method", "dpo", *signs)
        c.note("These are keys of `swift rlhf`, whose method is DPO unless rlhf_type names one.", *signs)


def apply_rules(c: Conversion) -> None:
    _data(c)
    _system_prompt(c)
    _long_records(c)
    set_beta(c, "beta")
    if c.method != "grpo" and not c.has("gradient_accumulation_steps"):
        rows = max(1, c.get("per_device_train_batch_size", int) or 1)
        c.defaults["gradient_accumulation_steps"] = math.ceil(_RECORDS_A_STEP / rows)
    if c.raw("rlhf_type") == "cpo" and c.names("loss_type") != ["simpo"]:
        c.refuse("rlhf_type", "of CPO's losses, hp has simpo.\nUse rlhf_type: simpo, or dpo.")
    if c.method == "simpo" and c.raw("label_smoothing"):
        c.refuse("label_smoothing", "hp's SimPO has no label smoothing.\nRemove it.")
    if c.method == "distill":
        c.set("distill.temperature", c.get("temperature", float), "temperature")
    set_template(c, "template", c.get("template", str))
    _adapters(c)
    freeze_vision_parts(c, "freeze_vit", "freeze_aligner", "freeze_llm")


def _data(c: Conversion) -> None:
    training, held_out = (
        [one for text in _listed(c, key) for one in _data_sets(c, key, text)]
        for key in ("dataset", "val_dataset")
    )
    columns = _columns(c, training[0]) if training else {}
    # ms-swift finds a system prompt, a history and tools by their names too.
    reads = ("system", "system_prompt", "history", "tools", "input")
    training, held_out = (
        [replace(one, columns=columns, also_reads=reads) for one in sets] for sets in (training, held_out)
    )
    if c.has("interleave_prob") and len(training) > 1:
        until_all = c.raw("stopping_strategy") == "all_exhausted"
        training = interleaved(c, training, "interleave_prob", "stopping_strategy", until_all=until_all)
    if any(one.names & {"images", "image", "videos", "video"} for one in training):
        c.facts.add("vlm")
    set_sources(c, "dataset", training, held_out, "val_dataset")


def _listed(c: Conversion, key: str) -> list[str]:
    return [c.raw(key)] if isinstance(c.raw(key), str) else c.get(key, list[str]) or []


def _data_sets(c: Conversion, key: str, text: str) -> Iterator[DataSet]:
    """Read `[hf::]PLACE[:SUBSET/SUBSET][#RECORDS]`."""
    found = None if is_on_this_machine(text) else _SOURCE.fullmatch(text)
    hub, place, subsets, sample = found.groups() if found else (None, text, None, None)
    if is_on_this_machine(place) or FILE.fullmatch(place):
        yield DataSet(place, sample=sample, lookups=c.lookups)
    elif place.endswith("/self-cognition"):
        c.refuse(
            key,
            f"{place} is a form that ms-swift fills in with model_name and model_author.\n"
            "Save its records with those names in them, and give that file.",
        )
    elif not (hub.lower() == "hf" if hub else c.get("use_hf", bool)):
        c.refuse(
            key,
            f"{place} is no file here, and hp does not read ModelScope's data sets.\n"
            "Download it and give its path, or name one on Hugging Face's Hub as hf::OWNER/NAME.",
        )
    elif sample and "/" in (subsets or ""):
        c.refuse(key, f"hp draws from each source apart.\nList each subset of {place} with its own number.")
    else:
        for subset in (subsets or "").split("/"):
            yield from (
                replace(one, sample=sample) for one in as_loaded(c.lookups, place, subset=subset or None)
            )
        c.note(
            "hp reads a data set as the Hub has it, without ms-swift's own code for some. See `data`.", key
        )


def _columns(c: Conversion, source: DataSet) -> dict[str, Any]:
    """Return the roles of the columns that `columns` renames, and of those that hp would not find."""
    if isinstance(text := c.raw("columns"), str):
        with suppress(ValueError, RecursionError):
            c.given["columns"] = json.loads(text)
    renamed, roles = c.get("columns", dict[str, str]) or {}, c.table.lists["columns"]
    c.skip("It is in data.columns.", "columns")
    if dropped := [name for name, new in renamed.items() if new == "_"]:
        c.extend("data.ignore_columns", dropped, "columns")
    if unknown := [new for new in renamed.values() if new != "_" and new not in roles]:
        c.refuse("columns", f"hp has no role for a column {unknown[0]}.\nRename the column in the data.")
    columns = {roles[new]: name for name, new in renamed.items() if new in roles}
    if c.method == "sft" and (text := _text_column(c, source, columns)):
        c.facts.add("text")
        return {"text": text}
    if "extra" in columns and "user" not in columns:
        prompt = "instruction" if "instruction" in source.names else None
        columns |= {"user": prompt} if prompt else {"user": columns.pop("extra")}
    if c.method == "grpo":
        if "accuracy" in c.names("reward_funcs") and (not source.names or "solution" in source.names):
            columns.setdefault("assistant", "solution")
        return columns
    if "user" in columns or ("rejected" in columns and "messages" not in source.names):
        answers = c.table.lists["signs"]["answer"].split()
        columns.setdefault("assistant", next((name for name in answers if name in source.names), answers[0]))
    if c.method not in ("sft", "kto", "distill") and "assistant" in columns:
        columns["chosen"] = columns.pop("assistant")
        columns.setdefault("rejected", "rejected_response")
    return columns


def _text_column(c: Conversion, source: DataSet, columns: dict[str, Any]) -> str | None:
    """Return the column that `swift pt` learns, if the keys or the records are those of pretraining."""
    turns, names = source.first_row.get("messages"), source.names
    is_lone_answer = isinstance(turns, list) and len(turns) == 1 and isinstance(turns[0], dict)
    has_prompt = columns.keys() & {"user", "messages"} or names & {*c.table.lists["signs"]["prompt"].split()}
    if is_lone_answer and turns and turns[0].get("role") == "assistant":
        text = "messages.0.content"
    elif has_prompt:
        text = None
    else:
        text = columns.get("assistant") or next((one for one in ("text", "content") if one in names), None)
    if c.get("use_chat_template", bool) is False:
        if has_prompt and not text:
            c.refuse(
                "use_chat_template",
                "hp writes a prompt and its answer in a chat template.\n"
                "Remove it, or join them in a column text.",
            )
        return text or "text"
    if not names:
        c.note(
            "This is taken for `swift sft`. For `swift pt`, add use_chat_template: false, and convert again."
        )
    return text if names else None


def _system_prompt(c: Conversion) -> None:
    if not (system := c.get("system", str)) or "text" in c.facts:
        return
    try:
        is_file = system.endswith(".txt")
        text = read_limited(Path(system)).decode() if is_file else system.replace("\\n", "\n")
    except (OSError, ValueError):
        c.refuse("system", "that file cannot be read as UTF-8 text.\nCheck the path.")
        return
    c.set("data.system", text, "system")


def _long_records(c: Conversion) -> None:
    strategy = c.raw("truncation_strategy")
    if strategy == "left":
        stop_at_long_records(c, "cuts off a long record's start", "truncation_strategy", "max_length")
    elif strategy not in ("delete", "right", "split"):
        c.refuse("truncation_strategy", "hp does not know this value.\nUse delete, left, right or split.")
    elif c.has("max_length") or c.has("truncation_strategy"):
        c.set(
            "data.too_long", {"delete": "drop", "right": "cut"}.get(strategy, "auto"), "truncation_strategy"
        )


def _adapters(c: Conversion) -> None:
    adapters, of_reference = c.names("adapters"), c.names("ref_adapters")
    if len(adapters) > 1 or (adapters and "lora" not in c.facts):
        c.refuse(
            "adapters", "hp goes on training one adapter, and merges none.\nMerge it into the model first."
        )
    elif of_reference not in ([], adapters) or (adapters and not of_reference and c.method == "grpo"):
        c.refuse("ref_adapters", "hp's reference has the adapter that the run begins with.\nName that one.")
    elif adapters:
        base = c.value("model.name_or_path")
        continue_adapter(c, "adapters")
        c.skip("hp's reference is the model that the run begins with.", "ref_adapters")
        if c.method in ("dpo", "ipo", "kto") and not (of_reference or c.has("ref_model")):
            c.set("preference.reference", base, "model")
