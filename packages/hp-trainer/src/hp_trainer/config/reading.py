"""From a YAML file and KEY=VALUE arguments to a checked Config."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from hp_base import InputError, without_secrets
from hp_base.yaml_limits import PastLimit, load, read_limited
from hp_base.yaml_text import Dumper, Loader, Location, as_one_line, line_of
from hp_trainer.config.messages import explain_each, numbered
from hp_trainer.config.migrations import relocated, without_graph_section
from hp_trainer.config.schema import ALTERNATIVES, Config
from hp_trainer.config.values import Text, keys_of, sections_in

ConfigLike = Mapping[str, Any] | str | os.PathLike[str]
Overrides = dict[str, Any]  # by dotted key
NO_SOURCE = "-"  # It stands for `data.source` where no data is read.
_TEXTS = (str, str | None, Text | None)


def to_yaml(config: Config) -> str:
    """Return every key as YAML, without the secrets in addresses."""

    def cleaned(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: cleaned(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [cleaned(item, key) for item in value]
        return (
            without_secrets(value) if isinstance(value, str) and key.endswith(("source", "_path")) else value
        )

    content = config.model_dump(mode="json")
    if not config.asked_token_limit:
        del content["generation"]["max_new_tokens"]  # Unset, it follows from the references.
    return yaml.dump(cleaned(content), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def content_of(config: ConfigLike) -> Mapping[str, Any]:
    """Return a config's unchecked content, from a mapping or a YAML file."""
    if not isinstance(config, Mapping | str | os.PathLike):
        raise InputError(f"the config is a {type(config).__name__}.\nGive a dict, or a YAML file's path.")
    return config if isinstance(config, Mapping) else read_file(Path(config))


def read_file(path: Path) -> dict[str, Any]:
    try:
        return relocated(read_text(read_limited(path), str(path)), path)
    except OSError as error:
        raise InputError(f"the config {path} cannot be read ({error.strerror}).\nCheck the path.") from None


def read_saved(path: Path, schema: type[Config]) -> dict[str, Any]:
    """Read a run's own config for `eval`, `chat` or `export`, without the sections of another app."""
    return without_trust({key: value for key, value in read_file(path).items() if key in schema.model_fields})


def without_trust(content: dict[str, Any]) -> dict[str, Any]:
    """Return a config's content without its leave to run a model's code.

    The file may be somebody else's, so every command but `train` takes that from its command line alone.
    The key holds for a teacher and a reference too.
    """
    if not isinstance(model := content.get("model"), dict):
        return content
    return content | {"model": {key: value for key, value in model.items() if key != "trust_remote_code"}}


def read_text(text: str | bytes, name: str) -> dict[str, Any]:
    content = load(text, name, Loader, "Correct it; a data file goes after --data.")
    if not isinstance(content, dict | None):
        raise InputError(f"{name} is not a config: it has no sections.\nA data file goes after --data.")
    return content or {}


def parse_override(argument: str, schema: type[Config] = Config) -> tuple[str, Any]:
    """Parse KEY=VALUE. The value is YAML, but a key that takes text gets unquoted text as it was typed."""
    key, _, text = argument.partition("=")
    types = {known: owner.model_fields[name].annotation for known, owner, name in keys_of(schema)}
    is_column = key.startswith("data.columns.")
    # A pattern has braces too, so a column is a mapping only if it opens on a bare key and its colon.
    takes_text = not re.match(r"\{ *[\w -]+: ", text) if is_column else types.get(key) in _TEXTS
    try:
        value = yaml.load(text, Loader)
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, PastLimit) and not takes_text:
            raise InputError(f"{key}: {error.problem}") from None
        if takes_text or is_column or not text.startswith(("[", "{")) or key == "model.freeze":
            return key, text
        raise InputError(
            f"{argument:.200}: the value is not valid YAML.\nCheck its brackets and quotes."
        ) from None
    if (key, text) == ("data.system", ""):  # Unset, it would be inherited.
        return key, text
    quoted = isinstance(value, str) and text.startswith(("'", '"'))
    is_address = key.endswith("source") and not text.startswith(("[", "{"))
    return key, text if (takes_text or is_address) and not quoted and text not in ("", "null", "~") else value


def validate(
    content: Mapping[str, Any],
    overrides: Iterable[tuple[str, Any]] = (),
    schema: type[Config] = Config,
    file: Path | None = None,
) -> Config:
    """Apply the dotted overrides to a config's content, and check the result. Errors name `file`'s lines."""
    sections = {name for name, field in schema.model_fields.items() if sections_in(field.annotation)}
    settings, overridden = _plain(content), dict(overrides)
    if "graph" not in sections:
        settings = without_graph_section(settings)
    for section in ("model", "data"):
        settings.setdefault(section, None)
    # An empty section, as when all its keys are commented out.
    settings = {key: {} if value is None and key in sections else value for key, value in settings.items()}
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
        merges = key in sections and isinstance(value, dict) and isinstance(holder.get(name), dict)
        holder[name] = holder[name] | value if merges else value

    def place_of(place: Location) -> str:
        dotted = ".".join(map(str, place)) + "."
        is_overridden = any(dotted.startswith(f"{key}.") for key in overridden)
        return f"{file}, line {line}" if file and not is_overridden and (line := line_of(place, file)) else ""

    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        raise InputError(numbered(explain_each(error, schema, place_of), "the config")) from None


def _plain(value: Any) -> Any:
    """Return a copy that is safe to change, with paths as text."""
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


def overridden(config: Config, overrides: Overrides) -> Config:
    """Return the config with these dotted keys set."""
    return validate(config.model_dump(exclude_unset=True), overrides.items(), type(config))


def as_argument(key: str, value: Any) -> str:
    """Return KEY=VALUE as one word for a shell, which `parse_override` reads back as that value."""
    with suppress(InputError):
        if isinstance(value, str) and value.isprintable() and parse_override(f"{key}={value}")[1] == value:
            return shlex.quote(f"{key}={value}")
    return shlex.quote(f"{key}={as_one_line(value)}")


def as_arguments(overrides: Overrides) -> list[str]:
    """Return the overrides as KEY=VALUE arguments."""
    return [f"{key}={str(value).lower()}" for key, value in overrides.items()]
