"""From a YAML file and KEY=VALUE arguments to a checked Config."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from hp_trainer.config.faults import explain
from hp_trainer.config.schema import ALTERNATIVES, Config
from hp_trainer.config.values import Text, keys_of, sections_in
from hp_trainer.errors import InputError, first_line
from hp_trainer.output import without_secrets

_SECTIONS = {name for name, field in Config.model_fields.items() if sections_in(field.annotation)}
_TAKE_TEXT = {
    key for key, owner, name in keys_of(Config) if owner.model_fields[name].annotation in (str, Text | None)
}


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars, in which `1e-4` is a number and `off` is text. A key may stand once."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} stands twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either version of YAML would not read back as text."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def to_yaml(config: Config) -> str:
    def cleaned(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: cleaned(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [cleaned(item, key) for item in value]
        return (
            without_secrets(value) if isinstance(value, str) and key.endswith(("source", "_path")) else value
        )

    return yaml.dump(
        cleaned(config.model_dump(mode="json")), Dumper=_Dumper, sort_keys=False, allow_unicode=True
    )


def read_file(path: Path) -> dict[str, Any]:
    try:
        return read_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"the config {path} cannot be read ({error.strerror}).\nCheck the path.") from None


def read_saved(path: Path) -> dict[str, Any]:
    """A run's own config, which may be somebody else's: only the command line can let a model's code run."""
    content = read_file(path)
    _holder(content, "model.trust_remote_code").pop("trust_remote_code", None)
    return content


def read_text(text: str | bytes, name: str) -> dict[str, Any]:
    try:
        content = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            name, cause = f"{name}, line {error.problem_mark.line + 1}", error.problem
        else:
            cause = first_line(error)
        raise InputError(
            f"{name}: not a valid config ({cause}).\nCorrect it; a data file goes after --data."
        ) from None
    if not isinstance(content, dict | None):
        raise InputError(f"{name} is not a config: it has no sections.\nA data file goes after --data.")
    return content or {}


def parse_override(argument: str) -> tuple[str, Any]:
    """A value is YAML, except that a key that takes text gets unquoted text just as it was typed."""
    key, _, text = argument.partition("=")
    takes_text = key in _TAKE_TEXT
    try:
        value = yaml.load(text, _Loader)
    except yaml.YAMLError:
        if takes_text or not text.startswith(("[", "{")) or key == "model.freeze":
            return key, text
        raise InputError(
            f"{argument}: the value is not valid YAML.\nCheck its brackets and quotes."
        ) from None
    quoted = isinstance(value, str) and text.startswith(("'", '"'))
    is_address = key.endswith("source") and not text.startswith(("[", "{"))
    return key, text if (takes_text or is_address) and not quoted and text not in ("", "null", "~") else value


def validate(content: Mapping[str, Any], overrides: Iterable[tuple[str, Any]] = ()) -> Config:
    settings, overridden = _plain(content), dict(overrides)
    for section in ("model", "data"):
        settings.setdefault(section, None)
    # An empty section, as when all its keys are commented out.
    settings = {key: {} if value is None and key in _SECTIONS else value for key, value in settings.items()}
    for group in ALTERNATIVES:
        if any(overridden.get(key) for key in group):
            for key in group:
                _holder(settings, key).pop(key.rpartition(".")[2], None)
    # A revision pins one model, and says nothing about another.
    if overridden.get("model.name_or_path") not in (
        None,
        _holder(settings, "model.revision").get("name_or_path"),
    ):
        _holder(settings, "model.revision").pop("revision", None)
    for key, value in overridden.items():
        holder, name = _holder(settings, key), key.rpartition(".")[2]
        merges = key in _SECTIONS and isinstance(value, dict) and isinstance(holder.get(name), dict)
        holder[name] = holder[name] | value if merges else value
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def _plain(value: Any) -> Any:
    """A copy that is safe to change, with paths as text."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _holder(settings: dict[str, Any], key: str) -> dict[str, Any]:
    for name in key.split(".")[:-1]:
        if settings.get(name) is None:
            settings[name] = {}
        if not isinstance(settings[name], dict):
            raise InputError(
                f"{key} cannot be set, since {name} is {settings[name]!r} and not a section.\nSet it whole."
            )
        settings = settings[name]
    return settings
