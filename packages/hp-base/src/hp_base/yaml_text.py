"""Reads and writes YAML 1.2, as hp's configs are written."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from hp_base.yaml_limits import LimitedLoader, read_limited

Location = tuple[int | str, ...]  # keys and list indices, from the top of a file


class Loader(LimitedLoader):
    """It reads YAML 1.2, in which `1e-4` is a number and `off` is text, and refuses repeated keys."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} stands twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class Dumper(yaml.SafeDumper):
    """It quotes whatever either version of YAML would not read back as text."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    for _side in (Loader, Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


class _OneLineDumper(Dumper):
    """It writes line breaks and invisible characters as escapes, which only double quotes allow."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, None if value.isprintable() else '"')


def as_one_line(value: Any) -> str:
    """Return a value as YAML on one line."""
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True}
    return str(yaml.dump([value], Dumper=_OneLineDumper, width=1 << 30, **options)).strip()[1:-1]


def line_of(place: Location, file: Path) -> int | None:
    """Return the line on which a key stands in a YAML file, if it does."""
    node, line = _composed(read_limited(file)), None
    for part in place:
        if isinstance(node, yaml.MappingNode):
            key, node = next((pair for pair in node.value if pair[0].value == part), (None, None))
        elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
            key = node = node.value[part]
        else:
            break
        if key is None:
            return None
        line = key.start_mark.line + 1
    return line


@lru_cache(maxsize=1)
def _composed(text: bytes) -> yaml.Node | None:
    node: yaml.Node | None = yaml.compose(text, Loader)
    return node
