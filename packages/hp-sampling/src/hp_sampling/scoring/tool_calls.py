"""Finds the tool calls in an answer's text, in the forms that the common chat templates write."""

import json
import re
from collections.abc import Iterator
from typing import Any

Call = tuple[str, Any]  # a function's name, and its arguments

_AS_TAGS = re.compile(r"<function=([^>\s]+)>(.*?)</function>", re.S)
_PARAMETER = re.compile(r"<parameter=([^>\s]+)>(.*?)</parameter>", re.S)
# Mistral, gpt-oss and DeepSeek write the name before the arguments' object.
_NAME_BEFORE = re.compile(
    r"(?:\[TOOL_CALLS\]|to=functions\.|\u2581call\u2581begin\uff5c>(?:function<[^>]*>)?)([\w.-]+)[^{]*\Z"
)
_OPENING = re.compile(r"\{")


def find_tool_calls(text: str) -> list[Call]:
    """Return each call's name and arguments, in order."""
    if tagged := _AS_TAGS.findall(text):
        return [
            (name, {k: _value(v) for k, v in _PARAMETER.findall(body)} or _value(body) or {})
            for name, body in tagged
        ]
    calls: list[Call] = []
    for before, found in _objects(text):
        call = found["function"] if isinstance(found.get("function"), dict) else found
        if named := _NAME_BEFORE.search(before):
            calls.append((named[1], found))
        elif isinstance(call.get("name"), str) and {"arguments", "parameters"} & call.keys():
            arguments = call.get("arguments", call.get("parameters"))
            calls.append((call["name"], _value(arguments) if isinstance(arguments, str) else arguments))
    return calls


def _objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each outermost JSON object, with the text since the one before."""
    decoder, done = json.JSONDecoder(), 0
    for start in (match.start() for match in _OPENING.finditer(text)):
        if start >= done:
            try:
                found, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError):
                continue
            yield text[done:start], found
            done = end


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.strip()
