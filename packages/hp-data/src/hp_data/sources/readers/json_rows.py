"""Reads JSON Lines, JSON arrays and concatenated objects, a record at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from hp_data.errors import DataError, RecordError
from hp_data.sources.readers.json_layouts import rows_in
from hp_data.sources.rows import (
    DECODER,
    MAX_RECORD_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    ReadOptions,
    Row,
    check_depth,
    parse_json,
    read_lines,
)

_BLOCK = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
_LIST_OF_TURNS = re.compile(r'\[ *\{ *"(role|from)"', re.I)


def read_json(stream: TextIO, head: str, name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield the records of a file that begins with `head`. A file of one object is held whole."""
    rows = _lines(stream) if _has_one_record_a_line(head) else _values(stream, name)
    first = list(islice(rows, 2))
    if len(first) == 1 and head.lstrip().startswith("{") and isinstance(first[0].value, dict):
        whole = first[0]
        if inside := rows_in(whole.value, name, options):
            for number, row in enumerate(inside, 1):
                size = len(str(row.value))
                yield _within_limit(row._replace(line=whole.line, number=number, size=size))
            return
    yield from map(_within_limit, chain(first, rows))


def _within_limit(row: Row) -> Row:
    return row._replace(value=RecordError(TOO_LARGE)) if row.size > MAX_RECORD_CHARACTERS else row


def _has_one_record_a_line(head: str) -> bool:
    """Return whether a file that begins with `head` is JSON Lines."""
    first, second, *_ = [*filter(str.strip, head.lstrip().split("\n")), "", ""]
    if first.startswith("["):
        return _is_list_of_turns(first)
    if first.rstrip().endswith(("[", "{", ":")):
        return False
    return not second or second.startswith("{") or first.rstrip().endswith("}")


def _is_list_of_turns(line: str) -> bool:
    """Return whether the line is one conversation, and not an array of records."""
    try:
        turn = DECODER.raw_decode(line[1:].lstrip())[0]
    except (ValueError, RecursionError):
        return bool(_LIST_OF_TURNS.match(line))
    keys = {key.lower() for key in turn} if isinstance(turn, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _lines(stream: TextIO) -> Iterator[Row]:
    for row in read_lines(stream, first_whole=True):
        try:
            value = row.value if isinstance(row.value, RecordError) else parse_json(row.value, "the line")
        except RecordError as error:
            value = error
        yield row._replace(value=value)


def _values(stream: TextIO, name: str) -> Iterator[Row]:
    """Yield the records of a JSON array, or of values that follow one another."""
    scanner, number = _Scanner(stream, name), 0
    while scanner.peek():
        for row in scanner.items(any_size=not number):
            number += 1
            yield row._replace(number=number)


class _Scanner:
    """Reads JSON values from a stream block by block, and counts lines."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """Return the next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def items(self, *, any_size: bool) -> Iterator[Row]:
        """Yield the elements of the array that comes next, or the single value that does.

        With `any_size`, that single value may be over the limit, since it may be a wrapper of many records.
        """
        if self.peek() != "[":
            yield self._value(any_size=any_size)
            return
        self._at += 1
        while self.peek() != "]":
            yield self._value()
            if self.peek() == ",":
                self._at += 1
            elif self.peek() != "]":
                problem = "a comma is missing" if self.peek() else "the file ends inside the array"
                raise self._broken(self._line, problem)
        self._at += 1

    def _value(self, *, any_size: bool = False) -> Row:
        line = self._line
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise DataError(f"{self._name}, line {line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                at_edge = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if at_edge and not any_size and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise DataError(f"{self._name}, line {line}: {TOO_LARGE}") from None
                if not (at_edge and self._read_more()):
                    raise self._broken(
                        line + self._text.count("\n", self._at, error.pos), error.msg
                    ) from None
            except ValueError as error:
                raise self._broken(line, str(error)) from None
        try:
            check_depth(value, self._text[self._at : end])
        except RecordError as error:
            value = error
        size = end - self._at
        self._advance(end)
        return Row(line, 0, value, size)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the time for a long value linear, though each try starts it over.
        block = self._stream.read(max(_BLOCK, len(self._text) - self._at))
        if block:
            self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def _broken(self, line: int, problem: str) -> DataError:
        return DataError(
            f"{self._name}, line {line}: not valid JSON ({problem}).\n"
            "Correct the file: the records after this place cannot be told apart."
        )
