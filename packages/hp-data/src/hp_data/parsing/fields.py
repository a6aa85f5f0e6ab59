"""Looks up the fields of a row, and keeps track of those that nothing has read."""

import ast
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from hp_data.errors import RecordError
from hp_data.sources.readers.json_rows import parse_json

_EMPTY: tuple[Any, ...] = (None, "", [], "[]", {})


class Fields:
    """The fields of a row, or of an object in it, looked up in any letter case.

    The fields in `ignored` are hidden. One inside a column goes by `column.field`, as in `messages.loss`.
    """

    def __init__(
        self, row: dict[Any, Any], ignored: Collection[str] = (), column: str = "", *, old_rules: bool = False
    ) -> None:
        self.old_rules = old_rules  # as in `DataConfig`
        self.names = {str(name).strip().lower(): str(name).strip() for name in row}
        self.values = lower_keys(row)
        self.column, self._ignored = column, ignored
        hidden = [name for name in self.values if self.path(name).lower() in ignored] if ignored else []
        self.hidden = [self.path(name) for name in hidden if self.holds(name)]
        for name in hidden:
            del self.values[name]
        self.unread = dict.fromkeys(self.values)
        self.absent: list[str] = []  # the optional keys of `data.columns` whose column is not here
        self.warnings: list[str] = []
        self.is_envelope = False  # an API's wrapping, whose other fields are bookkeeping
        self._inner: list[Fields] = []

    def path(self, name: str) -> str:
        """Return a field's name as the user would write it."""
        return f"{self.column}.{self.names[name]}" if self.column else self.names[name]

    def holds(self, name: str) -> bool:
        """Return whether the field has a value that is not empty."""
        return self.values.get(name) not in _EMPTY

    def find(self, *names: str) -> str | None:
        """Return the first of these fields that has a value and has not been read."""
        return next((name for name in names if name in self.unread and self.holds(name)), None)

    def unused(self) -> list[str]:
        """Return every field that has a value and has not been read."""
        return list(filter(self.holds, self.unread))

    def take(self, *names: str) -> Any:
        """Read the first of these fields that has a value, or else an empty one, or else return None."""
        present = [name for name in names if self.values.get(name) is not None]
        if not present:
            return None
        name = next(filter(self.holds, present), present[0])
        self.unread.pop(name, None)
        return first_of(self.values, name)

    def inner(self, value: dict[Any, Any], column: str = "") -> "Fields":
        """Return the fields of an object in this one, which are then tracked with it."""
        fields = Fields(value, self._ignored, self.column or column, old_rules=self.old_rules)
        self._inner.append(fields)
        return fields

    def take_from_envelope(self, value: dict[Any, Any], used: list[str], column: str) -> None:
        """Mark the `used` fields of an API's own object as read. Its others are listed, and never refused."""
        fields = self.inner(value, column)
        fields.is_envelope = True
        for name in used:
            fields.take(name.lower())

    def walk(self) -> Iterator["Fields"]:
        """Yield these fields, and those of every object that was read in them."""
        yield self
        for inner in self._inner:
            yield from inner.walk()


def word_set(words: str) -> frozenset[str]:
    """Return the words of a text, which is how the long lists of column names are written."""
    return frozenset(words.split())


def lower_keys(fields: dict[Any, Any]) -> dict[str, Any]:
    """Return the dict with keys in lower case. Of two that differ only in case, the one with a value wins."""
    lowered: dict[str, Any] = {}
    for key, value in fields.items():
        name = str(key).strip().lower()
        if lowered.get(name) is None:
            lowered[name] = value
        elif value is not None and value != lowered[name]:
            lowered[name] = RecordError(f"two fields are named {name!r:.60}, in different case.\nRemove one.")
    return lowered


def keys_of(value: Any) -> set[str]:
    """Return an object's keys that are not null, in lower case. Any other value has none."""
    items = value.items() if isinstance(value, dict) else ()
    return {str(key).strip().lower() for key, item in items if item is not None}


def first_of(fields: dict[str, Any], *names: str) -> Any:
    """Return the first of these fields that is not None. A field that holds an error raises it."""
    for name in names:
        if isinstance(value := fields.get(name), RecordError):
            raise value
        if value is not None:
            return value
    return None


def as_text(value: Any, what: str) -> str:
    """Return text as it is, and a number, list or object as JSON. `what` names the value in errors."""
    if isinstance(value, str):
        return value
    if value is None:
        raise RecordError(f"{what} is missing.\nAdd it.")
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def as_data(value: Any, what: str) -> Any:
    """Return a list or object, parsing it if it stands in a string as JSON. A blank string gives None."""
    if not isinstance(value, str):
        return value
    # pandas writes a list to CSV as Python prints it.
    if value.startswith(("[{'", "['", "[['", "{'")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = json.dumps(ast.literal_eval(value))
    return parse_json(value, what) if value.strip() else None


def maybe_data(value: Any) -> Any:
    """Return the list or object that stands in a string, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RecordError):
            return as_data(value, "")
    return value


def texts_in(value: Any) -> Iterator[str]:
    """Yield the strings in a value, without those that only give a turn's role or a part's type."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, dict):
        yield from texts_in([item for key, item in value.items() if key not in ("role", "from", "type")])
