"""Parses tool schemas and calls as OpenAI, Anthropic, Gemini, Bedrock and ShareGPT write them."""

import re
from dataclasses import replace
from typing import Any

from hp_data.errors import RecordError
from hp_data.parsing.fields import Fields, as_data, first_of, lower_keys
from hp_data.schema import Record, ToolCall

CALL_IDS = ("call_id", "id", "tooluseid")
_ARGUMENTS = ("arguments", "parameters", "input", "args")
CALL_KEYS = ("name", "type", "index", "function", *CALL_IDS, *_ARGUMENTS)
_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_GROUPS = ("tools", "functionDeclarations", "function_declarations")
_TAGGED_RESULT = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.S)


def parse_tools(value: Any, column: str, owner: Fields) -> tuple[dict[str, Any], ...]:
    """Parse tool schemas, and wrap them as OpenAI does, which is what templates expect."""
    tools: list[dict[str, Any]] = []
    for tool in _objects(value, "tools"):
        if group := next((key for key in _GROUPS if tool.get(key) and "name" not in tool), None):
            tools += parse_tools(tool[group], column, owner)
            owner.take_from_envelope(tool, [group], column)
            continue
        if list(tool) == ["cachePoint"]:
            continue
        bare = {key: item for key, item in tool.items() if key not in ("type", "cache_control")}
        function = tool.get("function") or tool.get("toolSpec") or bare
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RecordError(
                'a tool has no name.\nWrite {"name": ..., "description": ..., "parameters": ...}.'
            )
        if function is not bare:
            owner.take_from_envelope(tool, ["type", "function", "toolSpec"], column)
        if "parameters" not in function:
            function = dict(_as_openai(key, item) for key, item in function.items())
        tools.append({"type": "function", "function": function})
    return tuple(tools)


def parse_calls(value: Any, what: str, owner: Fields) -> tuple[ToolCall, ...]:
    """Parse one call or a list of them, which may stand in a string as JSON."""
    calls = []
    for call in _objects(value, f"the tool call of {what}"):
        fields = lower_keys(call)
        function = lower_keys(fields["function"]) if isinstance(fields.get("function"), dict) else fields
        arguments = as_data(first_of(function, *_ARGUMENTS), f"the arguments of {what}")
        # Arguments under another name must not turn into a call that has none.
        misnamed = arguments is None and any(function[key] for key in function.keys() - CALL_KEYS)
        name = function.get("name")
        if misnamed or not (name and isinstance(name, str)) or not isinstance(arguments, dict | None):
            raise RecordError(
                f'{what} has a broken tool call.\nWrite {{"name": "...", "arguments": {{...}}}}.'
            )
        call_id = first_of(fields, *CALL_IDS)
        around = ["type", "index", _first_key(fields, CALL_IDS)]
        given = ["name", _first_key(function, _ARGUMENTS)]
        owner.take_from_envelope(call, [*around, *(given if function is fields else ["function"])], what)
        if function is not fields:
            owner.take_from_envelope(fields["function"], given, what)
        calls.append(ToolCall(name, arguments or {}, call_id and str(call_id)))
    return tuple(calls)


def without_result_tags(record: Record) -> Record:
    """Take tool results out of their `<tool_response>` tags, for a template that writes those itself."""
    messages = []
    for message in record.messages:
        text = message.content
        # Counting first keeps the search linear.
        paired = message.role == "tool" and text.count("<tool_response>") == text.count("</tool_response>")
        if paired and text.rstrip().endswith("</tool_response>") and not _TAGGED_RESULT.sub("", text).strip():
            messages += [replace(message, content=result) for result in _TAGGED_RESULT.findall(text)]
        else:
            messages.append(message)
    return replace(record, messages=tuple(messages))


def _first_key(fields: dict[str, Any], keys: tuple[str, ...]) -> str:
    return next((key for key in keys if fields.get(key) is not None), "")


def _as_openai(key: str, value: Any) -> tuple[str, Any]:
    if key not in _SCHEMAS:
        return key, value
    # Bedrock wraps the schema once more.
    return "parameters", value["json"] if isinstance(value, dict) and list(value) == ["json"] else value


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = as_data(value, what)
    items = [as_data(item, what) for item in (value if isinstance(value, list) else [value] if value else [])]
    if not all(isinstance(item, dict) for item in items):
        raise RecordError(f"{what} is not a JSON object or a list of them.\nCorrect it.")
    return items
