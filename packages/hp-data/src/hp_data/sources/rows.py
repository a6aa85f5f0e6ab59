"""The row type that every reader yields, and the reading of lines and of plain text."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TextIO

from hp_data.errors import DataError, RecordError
from hp_data.schema import Origin
from hp_data.sources.limits import MAX_DOCUMENT_CHARACTERS, MAX_RECORD_CHARACTERS, TOO_LARGE

OpenText = Callable[[], AbstractContextManager[TextIO]]


class Row(NamedTuple):
    """One record as it was read, with its line and its number. Each is 0 where it does not apply."""

    line: int
    number: int
    value: Any  # a RecordError if the row could not be read
    size: int = 0  # roughly, in characters
    noted: tuple[str, ...] = ()  # columns that need no decision: a wrapper's, or those that a filter has seen
    warning: str = ""  # continues "2 records ...", as `counted` takes it
    remark: str = ""  # about the whole file

    def place_in(self, part: Origin) -> Origin:
        """Return this row's place, given that of its file or table."""
        return replace(part, line=self.line, row=self.number)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the readers need to know of the settings. Column names are in lower case."""

    known_columns: Collection[str]  # they help to find a table's header and a document's records
    shared_columns: Collection[str]  # beside a list of records, they count for each record
    ignored_columns: Collection[str]
    encoding: str | None
    sheet: str | None
    text_unit: str | None
    evaluation: bool
    old_rules: bool  # as in `DataConfig`


def read_lines(stream: TextIO, name: str) -> Iterator[Row]:
    """Yield the lines that are not blank. One over the size limit is never held, and is an error at once."""
    number = 0
    while line := stream.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if (size := len(line)) > MAX_RECORD_CHARACTERS:
            yield Row(number, 0, RecordError(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = stream.readline(MAX_RECORD_CHARACTERS)
                if (size := size + len(line)) > MAX_DOCUMENT_CHARACTERS:
                    raise DataError(f"{name}, line {number}: {TOO_LARGE}")
        # Joined files carry a byte-order mark in the middle.
        elif (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():
            yield Row(number, 0, line, len(line))


def read_text(stream: TextIO, name: str, unit: str) -> Iterator[Row]:
    """Yield a text file's records: each `line`, each `paragraph` between blank lines, or the whole `file`."""
    if unit == "file":
        text = stream.read(MAX_RECORD_CHARACTERS + 1)
        yield within_limit(Row(1, 0, {"text": text}, len(text)))
        return
    lines, first, last, size = list[str](), 0, 0, 0
    for row in read_lines(stream, name):
        if size and (unit == "line" or row.line > last + 1):
            yield from _text_rows(first, lines)
            lines, size = [], 0
        first, last = first if size else row.line, row.line
        was_within = size <= MAX_RECORD_CHARACTERS + 1
        size += 1 + (row.size or MAX_RECORD_CHARACTERS + 1)
        if size <= MAX_RECORD_CHARACTERS + 1:
            lines.append(row.value)
        elif was_within:
            lines = []
            yield Row(first, 0, RecordError(TOO_LARGE))
    yield from _text_rows(first, lines)


def within_limit(row: Row) -> Row:
    """Return the row, with an error for its value if it is over the size limit."""
    return row._replace(value=RecordError(TOO_LARGE)) if row.size > MAX_RECORD_CHARACTERS else row


def _text_rows(line: int, lines: list[str]) -> list[Row]:
    text = "\n".join(lines)
    return [Row(line, 0, {"text": text}, len(text))] if lines else []
