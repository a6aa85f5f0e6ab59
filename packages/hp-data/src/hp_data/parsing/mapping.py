"""Applies `data.columns`, whose values are columns, patterns, or mappings of those."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hp_data.errors import DataError, RecordError, listed
from hp_data.parsing.fields import Fields, as_text, lower_keys, maybe_data, texts_in

_ROLES = (
    *("system", "user", "assistant", "reasoning", "messages", "tools", "text", "images", "videos"),
    *("chosen", "rejected", "label"),
)
_CONTENT = ({"assistant"}, {"user", "assistant"}, {"messages"}, {"messages", "assistant"}, {"text"})
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_MISSING = object()


class ColumnMap:
    """The roles that `data.columns` assigns, checked once and then read from each row."""

    def __init__(self, columns: Mapping[str, Any], *, prompt_alone: bool = False) -> None:
        """With `prompt_alone`, `user` may be mapped without `assistant`."""
        for role in columns:
            if role not in _ROLES:
                raise DataError(f"data.columns.{role} is unknown.\nThe keys are {', '.join(_ROLES)}.")
        named = {"assistant" if role == "chosen" else role for role in columns}
        named |= {"assistant"} if prompt_alone and "user" in named else set()
        if (content := named & {"user", "assistant", "messages", "text"}) and content not in _CONTENT:
            raise DataError(
                f"data.columns maps {' and '.join(sorted(content))}.\n"
                "Map user and assistant, or messages, or text."
            )
        if "text" in columns and len(columns) > 1:
            raise DataError(
                "data.columns.text makes plain text, which has no system message or tools.\nRemove those."
            )
        self._specs = columns

    def __contains__(self, role: str) -> bool:
        return role in self._specs

    def first(self, *roles: str) -> str | None:
        """Return the first of these roles that is mapped."""
        return next((role for role in roles if role in self._specs), None)

    def name(self, role: str) -> str:
        """Return what messages call a role's value: its column in lower case, or its pattern."""
        return str(self._specs[role]).strip().lower()

    def has_cell(self, fields: Fields, role: str) -> bool:
        """Return whether the row has a value in any column that a role names."""
        return any(map(fields.holds, _names_in(self._specs.get(role))))

    def is_pattern(self, role: str) -> bool:
        """Return whether the user wrote out a role's text, rather than naming its column."""
        return role in self._specs and bool(_PLACEHOLDER.search(str(self._specs[role])))

    def columns(self) -> Iterator[str]:
        """Yield every name that may be a column."""
        for spec in self._specs.values():
            yield from _names_in(spec)

    def value(self, fields: Fields, role: str) -> Any:
        """Read a role's value from the row."""
        spec = self._specs[role]
        if isinstance(spec, list) and spec and all(isinstance(one, str) for one in spec):
            spec = next((one for one in spec if _is_filled(one, fields)), spec[-1])
        if role in ("assistant", "chosen") and not fields.old_rules:
            _refuse_blank_cells(spec, fields, role)
        if not isinstance(spec, str):
            return as_text(_filled_mapping(spec, fields, role), role)
        if spec.strip().lower() in fields.values or not _PLACEHOLDER.search(spec):
            return _column(spec, fields, role)
        text, blank = _filled(spec, fields, role), _PLACEHOLDER.sub(lambda m: "0" if m[1] else m[0][0], spec)
        # A pattern of one placeholder in brackets is prose, and not a JSON list.
        if '"' in spec and maybe_data(blank) is not blank and maybe_data(text) is text:
            if not fields.old_rules:
                raise RecordError(
                    f"the pattern in data.columns.{role} spells JSON, and a cell makes it invalid.\n"
                    'Write it as a mapping, such as {name: "{column}"}, which escapes each cell.'
                )
            fields.warnings.append(f"get[s|] text that is not valid JSON from data.columns.{role}")
        return text

    def optional(self, fields: Fields, role: str, *usual: str) -> Any:
        """Read a role that a row may lack: from its column if it is mapped, or else from the usual ones."""
        if role not in self._specs:
            return fields.take(*usual)
        spec = self._specs[role]
        if isinstance(spec, str) and not _PLACEHOLDER.search(spec) and _look_up(spec, fields) is _MISSING:
            fields.absent.append(role)
            return None
        return self.value(fields, role)


def _names_in(spec: Any) -> Iterator[str]:
    for text in texts_in(dict(spec) if isinstance(spec, Mapping) else spec):
        for name in filter(None, (text, *_PLACEHOLDER.findall(text))):
            yield from {name.strip().lower(), name.strip().lower().partition(".")[0]}


def _refuse_blank_cells(spec: Any, fields: Fields, role: str) -> None:
    """Refuse an answer that would be only its pattern's own words. Of several fields, all may be empty."""
    is_pattern = isinstance(spec, str)
    names = filter(None, _PLACEHOLDER.findall(spec)) if is_pattern else _names_in(spec)
    cells = {name: cell for name in names if (cell := _look_up(name, fields)) is not _MISSING}
    is_blank = all(cell is None or not str(cell).strip() for cell in cells.values())
    if is_blank and cells and (is_pattern or len(cells) == 1):
        raise RecordError(
            f"{min(cells)} is blank, so data.columns.{role} would give no answer.\n"
            "Write the answer in, or remove the record."
        )


def _is_filled(pattern: str, fields: Fields) -> bool:
    names = [name for name in _PLACEHOLDER.findall(pattern) if name] or [pattern]
    return all(_look_up(name, fields) not in (_MISSING, None, "") for name in names)


def _filled(pattern: str, fields: Fields, role: str) -> str:
    def cell(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        value = _column(match[1], fields, role)
        return "" if value is None else as_text(value, match[1])

    return _PLACEHOLDER.sub(cell, pattern)


def _filled_mapping(spec: Any, fields: Fields, role: str) -> Any:
    """Fill in a mapping's values. A column's bare name gives its value with its type."""
    if isinstance(spec, Mapping):
        return {key: _filled_mapping(item, fields, role) for key, item in spec.items()}
    if isinstance(spec, list):
        return [_filled_mapping(item, fields, role) for item in spec]
    if not isinstance(spec, str):
        return spec
    return _filled(spec, fields, role) if (value := _look_up(spec, fields)) is _MISSING else value


def _column(name: str, fields: Fields, role: str) -> Any:
    if (value := _look_up(name, fields)) is _MISSING:
        columns = listed(fields.names[column] for column in fields.values)
        raise RecordError(
            f"data.columns.{role} asks for {name!r}, and the columns are {columns}.\nName one of those."
        )
    return value


def _look_up(name: str, fields: Fields) -> Any:
    """Read a column, or a value inside one by a path such as `answers.text.0`."""
    name = name.strip().lower()
    if name in fields.values:
        return fields.take(name)
    column, *steps = name.split(".")
    value = fields.values.get(column, _MISSING)
    for step in steps:
        value = maybe_data(value)
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = lower_keys(value).get(step, _MISSING) if isinstance(value, dict) else _MISSING
    if value is not _MISSING:
        fields.take(column)
    return value
