"""Parses turns, tool calls and tool schemas as OpenAI, ShareGPT and LLaMA-Factory write them."""

import ast
import json
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hp_data.errors import RecordError
from hp_data.schema.records import MARKS, Medium, Message, ToolCall
from hp_data.sources.rows import parse_json

MAX_TURNS = 2000
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_ARGUMENTS = ("arguments", "parameters", "input", "args")
_CALL_KEYS = {"name", "id", "call_id", "type", "index", *_ARGUMENTS}


def lower_keys(fields: dict[Any, Any]) -> dict[str, Any]:
    """Return the dict with keys in lower case. Of two that differ only in case, the one with a value wins."""
    lowered: dict[str, Any] = {}
    for key, value in fields.items():
        name = str(key).strip().lower()
        if lowered.get(name) is None:
            lowered[name] = value
        elif value is not None and value != lowered[name]:
            lowered[name] = RecordError(f"two fields are named {name!r}, in different case.\nRemove one.")
    return lowered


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
    if value.startswith("[{'"):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = json.dumps(ast.literal_eval(value))
    return parse_json(value, what) if value.strip() else None


def parse_turns(value: Any, what: str) -> list[Message]:
    """Parse a list of turns, which may stand in a string as JSON."""
    turns = as_data(value, what)
    if not isinstance(turns, list) or not turns:
        raise RecordError(
            f'{what} is not a list of turns.\nWrite [{{"role": "user", "content": "..."}}, ...].'
        )
    if len(turns) > MAX_TURNS:
        raise RecordError(
            f"{what} has {len(turns):,} turns, over the limit of {MAX_TURNS:,}.\nSplit the record."
        )
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        if not isinstance(turn, dict):
            raise RecordError(f"turn {number} of {what} is not an object.\nGive it a role and content.")
        fields = lower_keys(turn)
        given_role = as_text(first_of(fields, "role", "from"), f"the role of turn {number}").strip().lower()
        message = _message(fields, given_role, f"turn {number}")
        # ShareGPT writes a turn's text and each of its calls as turns of their own.
        if (
            given_role.endswith("_call")
            and messages
            and (messages[-1].role, messages[-1].weight) == ("assistant", message.weight)
        ):
            before = messages.pop()
            reasoning = "\n".join(filter(None, (before.reasoning, message.reasoning)))
            message = replace(before, reasoning=reasoning, tool_calls=before.tool_calls + message.tool_calls)
        messages.append(message)
    return messages


def parse_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Parse tool schemas, and wrap them as OpenAI does, which is what templates expect."""
    tools = []
    for tool in _objects(value, "tools"):
        bare = {key: item for key, item in tool.items() if key != "type"}
        function = tool.get("function", bare)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RecordError(
                'a tool has no name.\nWrite {"name": ..., "description": ..., "parameters": ...}.'
            )
        tools.append({"type": "function", "function": function})
    return tuple(tools)


def _message(fields: dict[str, Any], given_role: str, what: str) -> Message:
    if given_role not in _ROLES:
        raise RecordError(
            f"{what} has the unknown role {given_role!r}.\nUse system, user, assistant or tool."
        )
    role, content = _ROLES[given_role], first_of(fields, "content", "value", "text", "refusal")
    reasoning = as_text(next(filter(None, (first_of(fields, key) for key in _REASONING)), ""), what)
    calls = _calls(first_of(fields, "tool_calls"), what) or _calls(first_of(fields, "function_call"), what)
    media: list[Medium] = []
    if given_role.endswith("_call"):
        content, calls = "", calls + _calls(content, what)
    elif isinstance(content, list) and _are_parts(content, role):
        content, thought, called = _parts(content, what, media)
        reasoning, calls = reasoning + thought, calls + called
    if role != "assistant" and (reasoning or calls):
        raise RecordError(
            f"{what} has reasoning or tool calls, and is not the assistant's.\nCorrect its role."
        )
    content = "" if content is None and (calls or reasoning) else as_text(content, f"the content of {what}")
    name, call_id = (first_of(fields, key) for key in ("name", "tool_call_id"))
    weight = _weight(first_of(fields, "weight", "loss_weight"), what)
    return Message(
        role, content, reasoning, calls, weight, name and str(name), call_id and str(call_id), tuple(media)
    )


def _are_parts(content: list[Any], role: str) -> bool:
    """Return whether a list is typed content parts. A tool may return any list, so only text counts there."""
    typed = [_kind(lower_keys(item)) if isinstance(item, dict) else None for item in content]
    if role == "tool":
        return bool(content) and all(kind == "text" for kind in typed)
    return not content or any(typed)


def _kind(part: dict[str, Any]) -> str:
    return str(part.get("type") or ("text" if list(part) == ["text"] else "")).lower()


def _parts(parts: list[Any], what: str, media: list[Medium]) -> tuple[str, str, tuple[ToolCall, ...]]:
    """Return the text, the reasoning and the tool calls in typed parts. Media is appended to `media`."""
    text, reasoning, calls = "", "", tuple[ToolCall, ...]()
    for part in parts:
        fields = lower_keys(part) if isinstance(part, dict) else {"type": "text", "text": part}
        kind = _kind(fields)
        value = first_of(fields, "text", "value", "content", kind)
        if kind in ("text", "input_text", "output_text", "refusal"):
            text += as_text(value, f"a text part of {what}")
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(value, f"the reasoning of {what}")
        elif kind in ("tool_call", "function_call", "tool_use"):
            calls += _calls(fields if value is None else value, what)
        elif (medium := kind.removeprefix("input_").removesuffix("_url")) in MARKS:
            text += MARKS[medium]
            media.append(Medium(medium, first_of(fields, medium, f"{medium}_url", "url", "path", "bytes")))
        else:
            raise RecordError(f"{what} has a part of type {kind!r}, which the model cannot read.\nRemove it.")
    return text, reasoning, calls


def _calls(value: Any, what: str) -> tuple[ToolCall, ...]:
    calls = []
    for call in _objects(value, f"the tool call of {what}"):
        fields = lower_keys(call)
        function = lower_keys(fields["function"]) if isinstance(fields.get("function"), dict) else fields
        arguments = as_data(first_of(function, *_ARGUMENTS), f"the arguments of {what}")
        # Arguments under another name must not turn into a call that has none.
        misnamed = arguments is None and any(function[key] for key in function.keys() - _CALL_KEYS)
        name = function.get("name")
        if misnamed or not (name and isinstance(name, str)) or not isinstance(arguments, dict | None):
            raise RecordError(
                f'{what} has a broken tool call.\nWrite {{"name": "...", "arguments": {{...}}}}.'
            )
        call_id = first_of(fields, "id")
        calls.append(ToolCall(name, arguments or {}, call_id and str(call_id)))
    return tuple(calls)


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = as_data(value, what)
    items = [as_data(item, what) for item in (value if isinstance(value, list) else [value] if value else [])]
    if not all(isinstance(item, dict) for item in items):
        raise RecordError(f"{what} is not a JSON object or a list of them.\nCorrect it.")
    return items


def _weight(value: Any, what: str) -> float:
    try:
        weight = 1.0 if value is None or value == "" else float(value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight <= 1e9:
        raise RecordError(f"{what} has the weight {value!r}.\nGive a number from 0 to 1e9.")
    return weight
