"""Finds the tool calls in an answer's text, in the forms that the common chat templates write.

Each search goes on from where the last one ended, so that the time is linear in the text's length.
"""

import re
from collections.abc import Iterator
from typing import Any

from hp_sampling.scoring.json_values import NOT_JSON, parse_json

FoundCall = tuple[str, Any]  # a function's name, and its arguments

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION = re.compile(r"<function=([^<>\s]++)>")
_PARAMETER = re.compile(r"<parameter=([^<>\s]++)>")
# Mistral, gpt-oss and DeepSeek write the name before the arguments' object.
_NAME_BEFORE = re.compile(
    r"(?:\[TOOL_CALLS\]|to=functions\.|\u2581call\u2581begin\uff5c>(?:function<[^<>]*+>)?)([\w.-]++)"
)
_MARKER = re.compile(rf"{_OPEN}|\[TOOL_CALLS\]|<\|python_tag\|>|{_FUNCTION.pattern}|{_NAME_BEFORE.pattern}")
_OBJECT = re.compile(r'\{\s*+["}]')
_SPACE = re.compile(r"\s*+")
# A string, a brace, or a character that JSON has only in strings.
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^\w\s,:.+\[\]-]')


def find_tool_calls(text: str) -> list[FoundCall]:
    """Return each call's name and arguments, in order."""
    return [call for call in attempted_calls(text) if call]


def attempted_calls(text: str) -> list[FoundCall | None]:
    """Return the calls in order, with None for each that is begun and cannot be read."""
    if _OPEN not in text:
        return _untagged_calls(text) or ([None] if _MARKER.search(text) else [])
    calls: list[FoundCall | None] = []
    done = 0
    while (start := text.find(_OPEN, done)) >= 0:
        start += len(_OPEN)
        # An argument may spell the closing tag, so the search for that begins after the object.
        first = _SPACE.match(text, start)
        opening = first and _OBJECT.match(text, first.end())
        after, found = _read_object(text, opening.start()) if opening else (start, None)
        end = text.find(_CLOSE, after)
        done = end if end >= 0 else len(text)
        whole = found is not None and not text[after:done].strip()
        calls += [_as_call(found)] if whole else _untagged_calls(text[start:done]) or [None]
    return calls


def has_marked_call(text: str) -> bool:
    """Return whether a text has a call in a template's markup, and not just JSON with a call's keys."""
    return bool(_MARKER.search(text) and find_tool_calls(text))


def _untagged_calls(text: str) -> list[FoundCall | None]:
    calls: list[FoundCall | None] = []
    for name, body in _elements(text, _FUNCTION, "</function>"):
        parameters = dict(_elements(body or "", _PARAMETER, "</parameter>"))
        if body is None or None in parameters.values():
            calls.append(None)
        else:
            calls.append((name, {k: _value(v or "") for k, v in parameters.items()} or _value(body) or {}))
    if any(calls):
        return calls
    for before, found in _objects(text):
        if names := _NAME_BEFORE.findall(before.rpartition("{")[2]):
            calls.append((names[-1], found))
        elif {"arguments", "parameters"} & _function_of(found).keys() and (call := _as_call(found)):
            calls.append(call)
    return calls


def _elements(text: str, opening: re.Pattern[str], closing: str) -> Iterator[tuple[str, str | None]]:
    """Yield each element's name and body. The body is None for a last one that is not closed."""
    done = 0
    while tag := opening.search(text, done):
        done = text.find(closing, tag.end())
        yield tag[1], text[tag.end() : done] if done >= 0 else None
        if done < 0:
            return


def _objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each outermost JSON object, with the text since the one before."""
    done = 0
    while opening := _OBJECT.search(text, done):
        end, found = _read_object(text, opening.start())
        if found is not None:
            yield text[done : opening.start()], found
        done = end


def _read_object(text: str, start: int) -> tuple[int, dict[str, Any] | None]:
    """Return where the object that opens at `start` ends and its value, or where it fails and None."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token[0] in ("{", "}"):
            depth += 1 if token[0] == "{" else -1
        elif len(token[0]) == 1:
            return token.start(), None
        if not depth:
            found = parse_json(text[start : token.end()])
            return token.end(), None if found is NOT_JSON else found
    return len(text), None


def _function_of(found: Any) -> Any:
    return found["function"] if isinstance(found.get("function"), dict) else found


def _as_call(found: Any) -> FoundCall | None:
    call = _function_of(found)
    if not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        arguments = _value(arguments)
    return call["name"], {} if arguments in (None, "") else arguments


def _value(text: str) -> Any:
    return text.strip() if (value := parse_json(text)) is NOT_JSON else value
