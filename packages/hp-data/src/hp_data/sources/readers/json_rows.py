"""Reads JSON Lines, JSON arrays and concatenated objects, a record at a time."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, islice
from typing import Any, TextIO

from hp_data.errors import DataError, RecordError
from hp_data.sources import limits
from hp_data.sources.limits import MAX_DOCUMENT_CHARACTERS, MAX_RECORD_CHARACTERS, TOO_DEEP, TOO_LARGE
from hp_data.sources.readers.json_layouts import rows_in
from hp_data.sources.rows import OpenText, ReadOptions, Row, read_lines, within_limit

# pandas writes a missing value as NaN.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_BLOCK = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
_LIST_OF_TURNS = re.compile(r'\[ *\{ *"(role|from)"', re.I)
_ONE_CONVERSATION = re.compile(
    r'\s*\{[^\[{]*"(messages|conversations?)"\s*:\s*\[\s*\{\s*"(role|from|content)"'
)


def read_json(open_text: OpenText, head: str, name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield the records of a file that begins with `head`. A file of one object is held whole."""
    by_line = has_one_record_a_line(head)

    @cache
    def may_be_wrapper() -> bool:
        if not head.lstrip().startswith("{") or _ONE_CONVERSATION.match(head):
            return False
        with open_text() as again:
            return _may_be_wrapper(again, name, by_line=by_line, any_size=options.old_rules)

    with open_text() as stream:
        rows = (
            map(parsed_line, read_lines(stream, name)) if by_line else _values(stream, name, may_be_wrapper)
        )
        first = list(islice(rows, 1))
        if by_line and first and not first[0].size and may_be_wrapper():
            with open_text() as again:
                line = again.read().strip()
            first, rows = [parsed_line(Row(first[0].line, 0, line, len(line)))], iter(())
            del line
        # After a bad row nothing is read ahead, since that row may be endless.
        if first and head.lstrip().startswith("{") and isinstance(first[0].value, dict):
            first += islice(rows, 1)
            if len(first) == 1 and (inside := rows_in(first[0].value, name, options)):
                for number, row in enumerate(inside, 1):
                    size = len(str(row.value))
                    yield within_limit(row._replace(line=first[0].line, number=number, size=size))
                return
        yield from map(within_limit, chain(first, rows))


def parse_json(text: str, what: str) -> Any:
    """Parse JSON, or raise a RecordError that names it as `what`."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise RecordError(TOO_DEEP) from None
    except ValueError as error:
        where = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise RecordError(f"{what} is not valid JSON ({where}).\nCorrect it.") from None
    limits.check_depth(value, text)
    return value


def _may_be_wrapper(stream: TextIO, name: str, *, by_line: bool, any_size: bool) -> bool:
    """Return whether a first object that is too large for a record may hold many, without holding it."""
    size, has_ended = 0, False
    while block := stream.read(MAX_RECORD_CHARACTERS):
        is_one_string = len(block) == MAX_RECORD_CHARACTERS and '"' not in block
        if is_one_string and not re.fullmatch(r"[-\d\s.,e\[\]]*", block[:1000]):
            return False
        text = block if size else block.lstrip()
        if by_line and (has_ended or "\n" in text):
            if (text if has_ended else text.partition("\n")[2]).strip():
                return False
            has_ended = True
        if (size := size + len(block)) > MAX_DOCUMENT_CHARACTERS and not any_size:
            raise DataError(
                f"{name} is one JSON object, which is read whole, and is over the limit of "
                f"{MAX_DOCUMENT_CHARACTERS:,} characters.\nWrite its records as JSON Lines, "
                f"each of at most {MAX_RECORD_CHARACTERS:,} characters."
            )
    return True


def has_one_record_a_line(head: str) -> bool:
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
        turn = _DECODER.raw_decode(line[1:].lstrip())[0]
    except (ValueError, RecursionError):
        return bool(_LIST_OF_TURNS.match(line))
    keys = {key.lower() for key in turn} if isinstance(turn, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def parsed_line(row: Row) -> Row:
    try:
        value = row.value if isinstance(row.value, RecordError) else parse_json(row.value, "the line")
    except RecordError as error:
        value = error
    return row._replace(value=value)


def _values(stream: TextIO, name: str, may_be_wrapper: Callable[[], bool]) -> Iterator[Row]:
    """Yield the records of a JSON array, or of values that follow one another."""
    scanner, number = _Scanner(stream, name), 0
    while scanner.peek():
        for row in scanner.items(None if number else may_be_wrapper):
            number += 1
            yield row._replace(number=number)


class _Scanner:
    """Reads JSON values from a stream block by block, and counts lines. The standard library parses each."""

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

    def items(self, may_be_wrapper: Callable[[], bool] | None) -> Iterator[Row]:
        """Yield the elements of the array that comes next, or the single value that does.

        That single value may be over the limit if `may_be_wrapper` says so.
        """
        if self.peek() != "[":
            yield self._value(may_be_wrapper)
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

    def _value(self, may_be_wrapper: Callable[[], bool] | None = None) -> Row:
        line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise DataError(f"{self._name}, line {line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                at_edge = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                is_large = at_edge and len(self._text) - self._at > MAX_RECORD_CHARACTERS
                if is_large and not (may_be_wrapper and may_be_wrapper()):
                    raise DataError(f"{self._name}, line {line}: {TOO_LARGE}") from None
                if not (at_edge and self._read_more()):
                    line += self._text.count("\n", self._at, error.pos)
                    raise self._broken(line, error.msg) from None
            except ValueError as error:
                raise self._broken(line, str(error)) from None
        try:
            limits.check_depth(value, self._text[self._at : end])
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
