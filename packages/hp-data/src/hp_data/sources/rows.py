"""The row type that every reader yields, and the limits that the readers share."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO

from hp_data.errors import RecordError

MAX_RECORD_CHARACTERS = 1 << 24
MAX_DEPTH = 100
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters.\nSplit it into several."
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep.\nFlatten it."

# pandas writes a missing value as NaN.
DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


class Row(NamedTuple):
    """One record as it was read, with its line and its number. Each is 0 where it does not apply."""

    line: int
    number: int
    value: Any  # a RecordError if the row could not be read
    size: int = 0  # roughly, in characters
    noted: tuple[str, ...] = ()  # columns that need no decision: a wrapper's, or those that a filter has seen
    warning: str = ""  # continues "2 records ...", as `counted` takes it
    remark: str = ""  # about the whole file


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


def parse_json(text: str, what: str) -> Any:
    """Parse JSON, or raise a RecordError that names it as `what`."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise RecordError(TOO_DEEP) from None
    except ValueError as error:
        where = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise RecordError(f"{what} is not valid JSON ({where}).\nCorrect it.") from None
    check_depth(value, text)
    return value


def check_depth(value: Any, text: str) -> None:
    """Raise RecordError if `value`, which was parsed from `text`, is nested too deeply."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    raise RecordError(TOO_DEEP)


def read_lines(stream: TextIO, *, first_whole: bool = False) -> Iterator[Row]:
    """Yield the lines that are not blank. One over the size limit is never held, but for `first_whole`."""
    number = 0
    while line := stream.readline(-1 if first_whole else MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS and not first_whole:
            yield Row(number, 0, RecordError(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = stream.readline(MAX_RECORD_CHARACTERS)
        # Joined files carry a byte-order mark in the middle.
        elif (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():
            first_whole = False
            yield Row(number, 0, line, len(line))


def read_text(stream: TextIO, unit: str) -> Iterator[Row]:
    """Yield a text file's records: each `line`, each `paragraph` between blank lines, or the whole `file`."""
    if unit == "file":
        text = stream.read(MAX_RECORD_CHARACTERS + 1)
        yield _text_row(1, [text], len(text))
        return
    lines, first, last, size = list[str](), 0, 0, 0
    for row in read_lines(stream):
        if size and (unit == "line" or row.line > last + 1):
            yield _text_row(first, lines, size - 1)
            lines, size = [], 0
        first, last = first if size else row.line, row.line
        size += 1 + (row.size or MAX_RECORD_CHARACTERS + 1)
        if size <= MAX_RECORD_CHARACTERS + 1:
            lines.append(row.value)
    if size:
        yield _text_row(first, lines, size - 1)


def _text_row(line: int, lines: list[str], size: int) -> Row:
    if size > MAX_RECORD_CHARACTERS:
        return Row(line, 0, RecordError(TOO_LARGE))
    return Row(line, 0, {"text": "\n".join(lines)}, size)
