"""Which of a folder's files are an export's own, and what must not leave the machine in them."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from hp_models.errors import ModelError
from hp_models.io import file_names
from hp_models.io.file_names import ADAPTER_CONFIG, CARD, LICENSE_FILES, SERVED_FILES
from hp_models.io.hub import CONFIG

GGUF, MODELFILE = "model.gguf", "Modelfile"
_WEIGHTS, _INDEX, _ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
_CONFIGS = (CONFIG, ADAPTER_CONFIG, "tokenizer_config.json", *file_names.PROCESSOR_CONFIGS)
# transformers and peft note in these where a model or its tokenizer was loaded from.
_ORIGINS = (
    *("_name_or_path", "name_or_path", "base_model_name_or_path"),
    *("tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file"),
)
_HUB_NAME = re.compile(r"(\w[\w.-]*(/[\w.-]+)?)?")


def export_files(folder: Path, listed: Collection[str] = ()) -> list[str]:
    """Return the names of the files of the model, the adapter or the GGUF export in a folder, with its card.

    `listed` has the names in its manifest, if it has one. An adapter inside a model's folder is left out.
    """
    if (folder / CONFIG).is_file():
        weights = [_WEIGHTS]
        if (folder / _INDEX).is_file() and not (folder / _WEIGHTS).is_file():
            weights = [_INDEX, *read_config(folder / _INDEX).get("weight_map", {}).values()]
        needed, optional = {CONFIG, *weights}, _served_files(folder)
    elif (folder / ADAPTER_CONFIG).is_file():
        needed, optional = {ADAPTER_CONFIG, _ADAPTER}, _served_files(folder)
    elif (folder / GGUF).is_file():
        needed, optional = {GGUF}, {MODELFILE}
    else:
        raise ModelError(f"{folder} holds no export.\nName a run, or a folder that one was exported to.")
    for name in sorted(needed):
        if not (file_names.stays_inside(name) and (folder / name).is_file()):
            raise ModelError(f"{folder} lacks {name}.\nExport the model again.")
    if listed:
        optional = {name for name in listed if not name.startswith(("adapter/", "mtp/"))}
    return sorted(name for name in {*needed, *optional, CARD} if (folder / name).is_file())


def without_local_paths(folder: Path, name: str) -> bytes | None:
    """Return one of an export's configs without the paths that it notes, or None if the file notes none."""

    def cleaned(holder: dict[str, Any]) -> dict[str, Any]:
        return {
            key: cleaned(value) if isinstance(value, dict) else value
            for key, value in holder.items()
            if not (key in _ORIGINS and isinstance(value, str) and not _HUB_NAME.fullmatch(value))
        }

    content = read_config(folder / name) if name in _CONFIGS else {}
    return None if cleaned(content) == content else (json.dumps(cleaned(content), indent=2) + "\n").encode()


def _served_files(folder: Path) -> set[str]:
    """Return the names that an export would copy from this folder. None of its code is run."""
    configs = {name: read_config(folder / name) if (folder / name).is_file() else {} for name in _CONFIGS}
    code = file_names.remote_code_files(
        configs.values(), lambda name: folder / name if (folder / name).is_file() else None
    )
    config = PreTrainedConfig()
    with suppress(Exception):  # An adapter names no family, and a model's own code may define it.
        config = CONFIG_MAPPING[configs[CONFIG]["model_type"]]()
    matches = (file for pattern in (*SERVED_FILES, *LICENSE_FILES) for file in folder.glob(pattern))
    return {
        *(file.relative_to(folder).as_posix() for file in (*matches, *code)),
        *file_names.vocabulary_file_names(config, configs["tokenizer_config.json"], None),
        *file_names.vocabularies_in_code(code),
    }


def read_config(file: Path) -> dict[str, Any]:
    """Return the content of one of an export's JSON files."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"{file} cannot be read ({error}).\nExport the model again.") from None
