"""Reads YAML within limits, since a few hundred bytes of aliases can stand for gigabytes."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hp_base.errors import InputError, first_line

MAX_BYTES = 4 << 20
MAX_DEPTH = 100
MAX_REPEATED_VALUES = 100_000


class PastLimit(yaml.MarkedYAMLError):
    """The text may be valid YAML, and is too deep or too large. `problem` has the cause and the fix."""


class _Size(NamedTuple):
    """What a node holds once its aliases are written out."""

    values: int
    characters: int
    depth: int


class LimitedLoader(yaml.SafeLoader):
    """It reads YAML 1.1, and stops at the first node that is past a limit."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._sizes: dict[yaml.Node, _Size] = {}
        self._depth = self._repeated_values = self._repeated_characters = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._depth += 1
        self._check_depth(0, event.start_mark)
        node = super().compose_node(parent, index)
        assert node
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(node, event)
        else:
            self._sizes[node] = self._size_of(node)
        return node

    def _size_of(self, node: yaml.Node) -> _Size:
        if isinstance(node, yaml.ScalarNode):
            return _Size(1, len(node.value), 1)
        is_mapping = isinstance(node, yaml.MappingNode)
        inner = [self._sizes[one] for item in node.value for one in (item if is_mapping else (item,))]
        values, characters, depths = zip(_Size(1, 0, 0), *inner, strict=True)
        return _Size(sum(values), sum(characters), 1 + max(depths))

    def _count_alias(self, node: yaml.Node, alias: yaml.AliasEvent) -> None:
        mark: Any = alias.start_mark
        if (size := self._sizes.get(node)) is None:
            problem = f"the alias *{alias.anchor} stands inside what it repeats.\nWrite the value out."
            raise PastLimit(problem=problem, problem_mark=mark)
        self._check_depth(size.depth, mark)
        self._repeated_values += size.values
        self._repeated_characters += size.characters
        if self._repeated_values > MAX_REPEATED_VALUES or self._repeated_characters > MAX_BYTES:
            problem = (
                f"aliases repeat more than the limit of {MAX_REPEATED_VALUES:,} values or "
                f"{MAX_BYTES >> 20} MB of text.\nRemove those that no setting needs."
            )
            raise PastLimit(problem=problem, problem_mark=mark)

    def _check_depth(self, further: int, mark: Any) -> None:
        if self._depth + further > MAX_DEPTH:
            problem = f"values are nested deeper than the limit of {MAX_DEPTH} levels.\nFlatten them."
            raise PastLimit(problem=problem, problem_mark=mark)


def read_limited(path: Path) -> bytes:
    """Return a config file's bytes. Of a file that is too large, no more than the limit is read."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES >> 20} MB for a config.\nA data file goes after --data."
        )
    return content


def load(text: str | bytes, name: str, loader: type[LimitedLoader], fix: str = "Correct it.") -> Any:
    """Return a file's content, or raise an InputError with the line. `fix` is for an error of syntax."""
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{name}, line {mark.line + 1}" if mark else name
        if isinstance(error, PastLimit):
            raise InputError(f"{place}: {error.problem}") from None
        if mark and _is_at_a_tab(mark):
            raise InputError(f"{place} has a tab, where YAML takes only spaces.\nReplace it.") from None
        raise InputError(f"{place}: not a valid config ({error.problem}).\n{fix}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: not a valid config ({first_line(error)}).\n{fix}") from None


def _is_at_a_tab(mark: Any) -> bool:
    start = mark.pointer - mark.column
    return bool(mark.buffer[mark.pointer] == "\t" or re.match(r" *\t", mark.buffer[start : mark.pointer]))
