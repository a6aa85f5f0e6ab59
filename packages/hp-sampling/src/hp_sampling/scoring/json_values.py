"""JSON in answers: reading it, and comparing it by value."""

import json
import re
from typing import Any

NOT_JSON = object()

_FENCE = re.compile(r"(`{3,}+|~{3,}+)[ \t]*+(?:json[5cl]?|javascript|js)?", re.I)


def parse_json(text: str) -> Any:
    """Return the value of a text that is JSON with nothing around it, or else `NOT_JSON`."""
    try:
        return json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity, which are not JSON.
    except (ValueError, RecursionError):
        return NOT_JSON


def parse_fenced_json(text: str) -> Any:
    """Return the value of a text that is JSON or has it in its only code block, or else `NOT_JSON`."""
    if (value := parse_json(text)) is not NOT_JSON or not (fence := _FENCE.search(text)):
        return value
    # With a second block, this is no JSON, so that an answer cannot offer several.
    return parse_json(text[fence.end() : text.rfind(fence[1])])


def is_json_document(text: str) -> bool:
    """Return whether a text is an object or an array, with at most a line on each side of its fence."""
    if not isinstance(parse_fenced_json(text), dict | list):
        return False
    fence = None if text[0] in "[{" else _FENCE.search(text)
    if not fence:
        return True
    around = (text[: fence.start()], text.rpartition(fence[1])[2])
    return all(len(side) <= 80 and "\n" not in side.strip() for side in around)


def same_json(first: Any, second: Any) -> bool:
    """Return whether two values are equal, where 1 equals 1.0 and, unlike in Python, not true."""
    pending = [(first, second)]  # The parser takes deeper values than Python's recursion does.
    while pending:
        one, other = pending.pop()
        if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
            pending += ((value, other[key]) for key, value in one.items())
        elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            pending += zip(one, other, strict=True)
        elif isinstance(one, dict | list) or isinstance(one, bool) != isinstance(other, bool) or one != other:
            return False
    return True
