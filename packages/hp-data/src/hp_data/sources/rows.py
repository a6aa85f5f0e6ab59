"""The row type that every reader yields, and the limits that the readers share."""

import json
from collections.abc import Iterator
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


def read_lines(stream: TextIO) -> Iterator[Row]:
    """Yield the lines that are not blank. A line over the size limit is never held whole."""
    number = 0
    while line := stream.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS:
            yield Row(number, 0, RecordError(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = stream.readline(MAX_RECORD_CHARACTERS)
        # Joined files carry a byte-order mark in the middle.
        elif (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():
            yield Row(number, 0, line, len(line))
