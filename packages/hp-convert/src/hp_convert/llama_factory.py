"""LLaMA-Factory's data sets, adapters and frozen parts."""

import json
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from hp_base import InputError, first_line
from hp_base.yaml_limits import read_limited
from hp_convert.columns import check_turns
from hp_convert.conversion import Conversion
from hp_convert.data_sets import interleaved, set_sources
from hp_convert.rules import TOWER, continue_adapter, freeze_vision_parts, set_template
from hp_convert.sources import DataSet, is_on_this_machine

_INFO = "dataset_info.json"
_MOST_LAYERS = 1000  # No model has so many.


class _Entry(BaseModel):
    """One data set in dataset_info.json."""

    hf_hub_url: str | None = None
    file_name: str | None = None
    cloud_file_name: str | None = None
    formatting: str = "alpaca"
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: int | None = None
    columns: dict[str, str | None] | None = None
    tags: dict[str, str | None] = Field(default_factory=dict)


def apply_rules(c: Conversion) -> None:
    _reasoning(c, _data(c))
    if "text" in c.facts:
        c.set("data.too_long", "auto" if c.get("packing", bool) else "cut", "packing")
    else:
        c.set("data.too_long", "shorten", "cutoff_len")
        c.note(
            "A long prompt loses its middle, and in LLaMA-Factory as many tokens at its end.", "cutoff_len"
        )
    _template(c)
    grows = c.value("model.new_tokens") or c.get("resize_vocab", bool)
    if "lora" in c.facts and grows and not c.has("additional_target"):
        # The tool then trains the whole embedding and head.
        c.set(
            "lora.also_train", ["embed_tokens", "lm_head"], "add_tokens", "add_special_tokens", "resize_vocab"
        )
    _adapter(c)
    if c.raw("finetuning_type") == "freeze":
        _some_layers(c)
    else:
        freeze_vision_parts(c, "freeze_vision_tower", "freeze_multi_modal_projector", "freeze_language_model")
    if (tokenized := c.get("tokenized_path", str)) and is_on_this_machine(tokenized):
        c.refuse(
            "tokenized_path",
            "LLaMA-Factory trains on that folder's tokens in place of the data sets, and hp cannot.\n"
            "Remove it, and list in dataset the data sets that it was made from.",
        )
    if c.method == "kto" and c.raw("pref_ftx"):
        c.refuse("pref_ftx", "hp's KTO has no cross-entropy term.\nRemove it.")


def _data(c: Conversion) -> list[DataSet]:
    """Set the data's keys, and return the training sources."""
    given = Path(c.get("dataset_dir", str) or "data")
    # The tool runs in the root of its repository, and its examples lie two folders down.
    beside = [*(folder / given for folder in c.file.parents), c.file.parent]
    folder = next((folder for folder in (given, *beside) if (folder / _INFO).is_file()), given)
    try:
        names = c.names("dataset") + c.names("eval_dataset")
        online = str(given) == "ONLINE"
        info = (
            {name: {"hf_hub_url": name} for name in names}
            if online
            else dict(json.loads(read_limited(folder / _INFO)))
        )
    except (OSError, ValueError, TypeError, RecursionError) as error:
        c.refuse(
            "dataset",
            f"{folder / _INFO} cannot be read ({first_line(error)}).\nSet dataset_dir to its folder.",
        )
        return []
    training, held_out = (
        [found for name in c.names(key) if (found := _data_set(c, key, name, info.get(name), folder))]
        for key in ("dataset", "eval_dataset")
    )
    strategy = c.raw("mix_strategy")
    if strategy in ("interleave_under", "interleave_over") and len(training) > 1:
        until_all = strategy == "interleave_over"
        training = interleaved(c, training, "interleave_probs", "mix_strategy", until_all=until_all)
    elif strategy == "interleave_once":
        c.skip("Each record comes once an epoch, and hp shuffles all sources together.", "mix_strategy")
    set_sources(c, "dataset", training, held_out, "eval_dataset")
    c.skip("The paths in data.source come from it.", "dataset_dir")
    if "vlm" in c.facts and (
        c.has("media_dir") or not all(Path(one.place).parent == folder for one in training)
    ):
        c.set("data.media_root", c.get("media_dir", str) or str(folder), "media_dir")
    return training


def _reasoning(c: Conversion, sets: list[DataSet]) -> None:
    """With `enable_thinking: false`, the tool's templates for reasoning models strip it from the answers."""
    template = c.get("template", str)
    if c.get("enable_thinking", bool) is not False or "text" in c.facts:
        return
    if template is None or template in c.table.lists["templates"]["reasoning"].split():
        c.set("data.strip_reasoning", True, "enable_thinking")
    elif any(one.is_here and one.may_hold("</think>") for one in sets):
        c.refuse(
            "enable_thinking",
            f"the data has reasoning, which LLaMA-Factory learns all the same under {template}.\n"
            "To learn it, remove this key. To leave it out, name a template such as qwen3.",
        )


def _data_set(c: Conversion, key: str, name: str, described: object, folder: Path) -> DataSet | None:
    try:
        entry = _Entry.model_validate(described)
    except ValidationError:
        c.refuse(key, f"{folder / _INFO} has no valid entry {name}.\nAdd it, or correct the name.")
        return None
    if entry.hf_hub_url:
        place = "/".join(filter(None, ("hf://datasets", entry.hf_hub_url, entry.folder)))
    elif not (place := entry.cloud_file_name or (entry.file_name and str(folder / entry.file_name)) or ""):
        c.refuse(
            key, f"{name} comes from ModelScope, Modelers or a script.\nDownload it, and give it a file_name."
        )
        return None
    tags = {c.table.lists["tags"].get(tag, tag): [word] for tag, word in entry.tags.items() if word}
    check_turns(c, key, tags)
    return DataSet(
        place,
        entry.subset,
        entry.split,
        str(entry.num_samples or ""),
        _columns(c, key, name, entry),
        lookups=c.lookups,
    )


def _columns(c: Conversion, key: str, name: str, entry: _Entry) -> dict[str, str]:
    is_alpaca = entry.formatting == "alpaca"
    usual = (
        {"prompt": "instruction", "query": "input", "response": "output"}
        if is_alpaca
        else {"messages": "conversations"}
    )
    given = {role: column for role, column in (entry.columns or usual).items() if column}
    if "audios" in given:
        c.refuse(key, f"{name} has audio, which hp does not read.\nLeave it out.")
    if "text" in c.facts:
        return {"text": given.get("prompt", "text")}
    unread = ("messages",) if is_alpaca else ("prompt", "query", "response", "history")
    roles = c.table.lists["columns"]
    columns = {roles[role]: column for role, column in given.items() if role in roles and role not in unread}
    if "user" not in columns and "extra" in columns:
        columns["user"] = columns.pop("extra")
    return columns


def _template(c: Conversion) -> None:
    template = c.get("template", str) or ""
    set_template(c, "template", template)
    if "vlm" not in c.facts:
        return
    areas = c.table.lists["pixels_a_token"]
    area = next((area for start, area in areas.items() if template.startswith(start)), None)
    if area and (pixels := c.get("image_max_pixels", int)):
        c.set("data.max_image_tokens", max(1, pixels // area), "image_max_pixels")
    else:
        c.note(
            "Images get the processor's own resolution; data.max_image_tokens lowers it.", "image_max_pixels"
        )


def _adapter(c: Conversion) -> None:
    if not (adapters := c.names("adapter_name_or_path")):
        return
    if len(adapters) > 1 or c.get("create_new_adapter", bool) or "lora" not in c.facts:
        c.refuse(
            "adapter_name_or_path",
            "hp goes on training one adapter, and merges none.\nMerge it into the model first.",
        )
        return
    base = c.value("model.name_or_path")
    continue_adapter(c, "adapter_name_or_path")
    if c.method in ("dpo", "ipo", "kto") and not c.has("ref_model"):
        # The tool's reference is the model with the adapter switched off.
        c.set("preference.reference", base, "model_name_or_path")


def _some_layers(c: Conversion) -> None:
    """Freeze all but the last layers, or for a negative count the first."""
    count = c.get("freeze_trainable_layers", int) or 0
    layers = range(min(-count, _MOST_LAYERS))
    if count > 0:
        try:
            total = c.lookups.layers(str(c.value("model.name_or_path")), c.value("model.revision"))
        except InputError as error:
            c.refuse("finetuning_type", f"hp must read how many layers the model has, and {error}")
            return
        layers = range(max(0, total - count), total)
    modules = "|".join(name for name in c.names("freeze_trainable_modules") if name != "all")
    trained = [
        rf"\.({'|'.join(map(str, layers))})\.{f'({modules})' if modules else ''}",
        *c.names("freeze_extra_modules"),
    ]
    names = ("finetuning_type", "freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules")
    towers = [TOWER] if "vlm" in c.facts else []
    c.set("model.freeze", [f"^(?!.*({'|'.join(trained)}))", *towers], *names)
