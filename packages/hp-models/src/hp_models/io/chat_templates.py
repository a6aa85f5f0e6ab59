"""The chat templates in a model's folder. Tokenizers, processors and older servers each read their own."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_DEFAULT, _NAMED = "chat_template.jinja", "additional_chat_templates"
_OF_TOKENIZER, _OF_PROCESSOR = "tokenizer_config.json", ("chat_template.json", "processor_config.json")


def replace_templates(folder: Path, template: str | dict[str, str]) -> None:
    """Put one template, or several by name, in place of all that the folder has."""
    named = template if isinstance(template, dict) else {"default": template}
    shutil.rmtree(folder / _NAMED, ignore_errors=True)
    for name, text in named.items():
        file = folder / (_DEFAULT if name == "default" else f"{_NAMED}/{name}.jinja")
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8", newline="\n")
    # Older servers look only here.
    listed = [{"name": name, "template": text} for name, text in named.items()]
    with edited(folder / _OF_TOKENIZER) as config:
        config["chat_template"] = template if isinstance(template, str) else listed
    for name in _OF_PROCESSOR:
        with edited(folder / name) as config:
            if config.get("chat_template"):
                config["chat_template"] = named["default"]


def change_templates(folder: Path, change: Callable[[str], str]) -> None:
    """Apply `change` to each template where it lies. A file in which none changes keeps its bytes."""
    for file in _jinja_files(folder):
        if (new := change(text := file.read_text(encoding="utf-8"))) != text:
            file.write_text(new, encoding="utf-8", newline="\n")
    for name in (_OF_TOKENIZER, *_OF_PROCESSOR):
        with edited(folder / name) as config:
            for holder, key in _places(config):
                holder[key] = change(holder[key])


def templates_in(folder: Path) -> Iterator[str]:
    """Yield each template in the folder, beginning with the one that a tokenizer takes."""
    yield from (file.read_text(encoding="utf-8") for file in _jinja_files(folder))
    for name in (_OF_TOKENIZER, *_OF_PROCESSOR):
        if (folder / name).is_file():
            config = json.loads((folder / name).read_text(encoding="utf-8"))
            yield from (holder[key] for holder, key in _places(config))


def files_with_templates(folder: Path) -> list[Path]:
    configs = (folder / name for name in (_OF_TOKENIZER, *_OF_PROCESSOR) if (folder / name).is_file())
    return [*_jinja_files(folder), *(file for file in configs if _places(json.loads(file.read_bytes())))]


@contextmanager
def edited(file: Path, *, create: bool = True) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's content, and write it back only if it was changed."""
    original = file.read_text(encoding="utf-8") if file.exists() else "{}"
    content = json.loads(original)
    yield content
    if content != json.loads(original) and (create or file.exists()):
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _jinja_files(folder: Path) -> list[Path]:
    return [*folder.glob(_DEFAULT), *sorted(folder.glob(f"{_NAMED}/*.jinja"))]


def _places(config: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Return the mapping and the key of each template in a config, which may have a list or a mapping."""
    found = config.get("chat_template")
    if isinstance(found, list):
        return [(entry, "template") for entry in found]
    if isinstance(found, dict):
        return [(found, name) for name in found]
    return [(config, "chat_template")] if found else []
