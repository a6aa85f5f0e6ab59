"""Reads a config, finds which tool it is of, and applies that tool's table and rules.

A table in `tables/` says what becomes of each key. The tool's module and `rules.py` hold the few mappings
that need several keys at once.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hp_base import InputError
from hp_base.yaml_limits import LimitedLoader, load, read_limited
from hp_convert import axolotl, llama_factory, open_r1, rules, swift, trl
from hp_convert.conversion import Conversion
from hp_convert.lookups import Lookups
from hp_convert.table import load_table

# TRL comes first, since it wins a tie: its keys are those that the others share.
_TOOLS = {"trl": trl, "llama_factory": llama_factory, "axolotl": axolotl, "open_r1": open_r1, "swift": swift}
_SCRIPTS = {".py": "a Python script", ".ipynb": "a notebook", ".sh": "a shell script"}
_MAX_KEYS = 2000
_OF_OTHER_TOOLS = {"model_name_or_path", "base_model", "finetuning_type", "dataset_name", "datasets"}
_OF_SWIFT = {"dataset", "cached_dataset", "tuner_type", "train_type", "rlhf_type", "learning_rate"}


def convert(file: Path, lookups: Lookups | None = None, *, post_training: bool = False) -> Conversion:
    """Return the hp config that trains as `file` does. What has no equal in hp is among its `errors`.

    A file of TRL does not name its method, so `post_training` says that it is not for SFT.
    """
    content = _read(file)
    name = _tool_of(content)
    conversion = Conversion(file, content, load_table(name), lookups or Lookups())
    if len(conversion.given) > _MAX_KEYS:
        raise InputError(f"{file} is over the limit of {_MAX_KEYS:,} keys.\nKeep those that the tool reads.")
    if name in ("trl", "open_r1"):
        trl.choose_method(conversion, post_training=post_training)
    elif name == "swift":
        swift.choose_method(conversion)
    conversion.apply_table()
    _TOOLS[name].apply_rules(conversion)
    rules.apply_rules(conversion)
    conversion.account_for_the_rest()
    return conversion


def is_of_another_tool(content: Mapping[str, Any]) -> bool:
    """Return whether a file's content looks like a config of a tool that `init --from` converts."""
    if isinstance(content.get("model"), str):  # as in ms-swift
        return "data" not in content and bool(content.keys() & _OF_SWIFT)
    return bool(content.keys() & _OF_OTHER_TOOLS) and not content.keys() & {"model", "data"}


def _tool_of(content: dict[str, Any]) -> str:
    if "model" in content:
        return "swift"
    rewards = content.get("reward_funcs")
    if isinstance(rewards, list) and set(map(str, rewards)) & load_table("open_r1").lists["rewards"].keys():
        return "open_r1"
    keys = list(content)[:_MAX_KEYS]
    return max(
        (name for name in _TOOLS if name != "swift"), key=lambda n: sum(map(load_table(n).knows, keys))
    )


def _read(file: Path) -> dict[str, Any]:
    """Read the file as those tools do: in YAML 1.1, where `no` is false, but with `2e-5` as a number."""
    if kind := _SCRIPTS.get(file.suffix.lower()):
        model = "model and dataset for ms-swift" if kind == _SCRIPTS[".sh"] else ""
        raise InputError(
            f"{file} is {kind}, and hp converts configs and runs no code.\n"
            "Write its training arguments into a YAML file, one `name: value` on each line, with "
            f"model_name_or_path and dataset_name for TRL{model and f', or {model}'}. Then convert that file."
        )
    try:
        text = read_limited(file)
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}).\nCheck the path.") from None
    # JSON is YAML too, but for its tabs, which stand only between its values.
    is_json = file.suffix.lower() == ".json"
    content = load(text.replace(b"\t", b" ") if is_json else text, str(file), LimitedLoader)
    if not isinstance(content, dict) or not is_of_another_tool(content):
        is_own = isinstance(content, dict) and isinstance(content.get("model"), dict)
        raise InputError(
            f"{file} is a config of hp, which needs no conversion.\nGive it to train."
            if is_own
            else f"{file} is no training config of LLaMA-Factory, Axolotl, TRL, open-r1 or ms-swift.\n"
            "Give one that has model_name_or_path, base_model, or model with dataset."
        )
    return {str(key): _normalized(value) for key, value in content.items()}


def _normalized(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _normalized(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\d+(\.\d*)?[eE][-+]?\d+", value):
        return float(value)
    # JSON writes an emoji as two surrogates.
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace") or None
