"""Turns a YAML file of LLaMA-Factory, Axolotl or TRL into an hp config.

A table in `tables/` says what becomes of each of a tool's keys. The tool's module and `rules.py` hold the
few mappings that need several keys at once.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from hp_trainer.app import App
from hp_trainer.config.reading import is_of_another_tool
from hp_trainer.convert import axolotl, llama_factory, rules, trl
from hp_trainer.convert.conversion import Conversion
from hp_trainer.convert.output import as_yaml, check
from hp_trainer.convert.table import load_table
from hp_trainer.errors import InputError, first_line

# TRL comes first, since it wins a tie: its keys are those that the others share.
_TOOLS = {"trl": trl, "llama_factory": llama_factory, "axolotl": axolotl}


def convert(file: Path, app: App) -> str:
    """Return the commented YAML of the hp config that trains as `file` does, or raise all of its errors."""
    content = _read(file)
    name = max(_TOOLS, key=lambda name: sum(map(load_table(name).knows, content)))
    conversion = Conversion(file, content, load_table(name))
    if name == "trl":
        trl.choose_method(conversion, post_training="preference" in app.schema.model_fields)
    conversion.apply_table()
    _TOOLS[name].apply_rules(conversion)
    rules.apply_rules(conversion)
    conversion.account_for_the_rest()
    check(conversion)
    return as_yaml(conversion)


def _read(file: Path) -> dict[str, Any]:
    """Read the file as those tools do: in YAML 1.1, where `no` is false, but with `2e-5` as a number."""
    try:
        content = yaml.safe_load(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}).\nCheck the path.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{file}, line {mark.line + 1}" if mark else file
        raise InputError(f"{place}: not valid YAML ({first_line(error)}).\nCorrect it.") from None
    if not isinstance(content, dict) or not is_of_another_tool(content):
        raise InputError(
            f"{file} is no config of LLaMA-Factory, Axolotl or TRL: it has no model_name_or_path or "
            "base_model.\nAn hp config needs no conversion: give it to train."
        )
    return {str(key): _normalized(value) for key, value in content.items()}


def _normalized(value: Any) -> Any:
    if value == "":
        return None
    if isinstance(value, dict):
        return {str(key): _normalized(item) for key, item in value.items()}
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+\.?\d*[eE][-+]?\d+", value) else value
