"""Parses a turn's parts as OpenAI, Anthropic, Gemini and Bedrock write them, and places its media."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hp_data.errors import RecordError
from hp_data.parsing.fields import Fields, as_data, as_text, keys_of, lower_keys
from hp_data.parsing.tools import parse_calls
from hp_data.schema import ANY_MARK, MARKS, Medium, Message, ToolCall

_TEXT = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
_REASONING = ("reasoning", "thinking", "reasoningcontent")
_CALLS = ("tool_call", "function_call", "tool_use", "tooluse", "functioncall")
_RESULTS = ("tool_result", "toolresult", "functionresponse", "function_response")
_FILES = ("inlinedata", "inline_data", "filedata", "file_data")
_WITHOUT_TEXT = ("cachepoint", "redacted_thinking")
# Gemini's and Bedrock's parts have no type, and are named by their key.
_UNTYPED = ("reasoningcontent", *_CALLS, *_RESULTS, *_FILES, "cachepoint")
_BESIDE_TEXT = {"text", "thought", "thoughtsignature", "thought_signature", "cache_control"}
_OF_AN_API = {
    *("role", "parts", "messages", "choices", "candidates", "tool_calls", "content_type"),
    *("answer_start", "aliases", *_UNTYPED),
}
_TAG = re.compile("<(image|video)>")


@dataclass
class Content:
    """Collects what a turn's parts hold. `results` are turns of their own, which come before this one."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    media: list[Medium] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def kind_of(part: Any) -> str:
    """Return a part's type, or "" if it shows none."""
    keys = keys_of(part)
    if "type" in keys:
        return str(lower_keys(part)["type"]).lower()
    if "text" in keys and keys <= _BESIDE_TEXT:
        return "text"
    if len(keys) == 1 and keys <= MARKS.keys() and "source" in keys_of(lower_keys(part)[min(keys)]):
        return min(keys)
    return next((key for key in _UNTYPED if key in keys), "")


def are_known_parts(value: Any) -> bool:
    """Return whether a value is a list of nothing but parts of text, reasoning and tool calls."""
    known = (*_TEXT, *_REASONING, *_CALLS, "cachepoint")
    return isinstance(value, list) and bool(value) and all(kind_of(part) in known for part in value)


def is_wrapping(value: Any) -> bool:
    """Return whether a list or an object looks like a format's wrapping of text, rather than plain data."""
    if isinstance(value, list):
        return any(map(_looks_like_a_part, value))
    if not (keys := keys_of(value)):
        return False
    fields = lower_keys(value)
    nested = any(isinstance(fields.get(key), list | dict) for key in ("text", "content", "message"))
    only_text = bool(keys & {"text", "content"}) and keys <= {"text", "content", "type", "format"}
    named = keys & _OF_AN_API - (set() if keys & {"content", "text"} else {"role"})
    return bool(named) or nested or only_text


def parse_content(value: Any, role: str, what: str, owner: Fields) -> Content:
    """Parse a turn's content: text, parts, or plain data, which is written as JSON."""
    if role == "tool":
        # A tool may return any data, so only text and results count as parts there.
        if isinstance(value, list) and value and all(kind_of(p) in ("text", *_RESULTS) for p in value):
            return _parts(value, what, owner)
    elif isinstance(value, list) and (not value or any(map(kind_of, value))):
        return _parts(value, what, owner)
    elif kind_of(value) in (*_TEXT, *_UNTYPED):
        return _parts([value], what, owner)
    elif is_wrapping(value) or (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise RecordError(
            f"the content of {what} is a structure that hp does not know: {as_text(value, what):.80}\n"
            'Write it as a string, or as parts such as {"type": "text", "text": "..."}.'
        )
    return Content(as_text(value, f"the content of {what}"))


def plain_text(value: Any, what: str, owner: Fields) -> str:
    """Return the text of a system message or of reasoning, which may be given as parts."""
    if "parts" in keys_of(value):
        owner = owner.inner(value, what)
        owner.take("role")
        value = owner.take("parts")
    if not isinstance(value, list):
        return parse_content(value, "system", what, owner).text
    pieces = [_parts([part], what, owner) for part in value]
    if any(piece.calls or piece.media or piece.results for piece in pieces):
        raise RecordError(f"{what} has a part that is not text.\nMove it into a turn.")
    return "\n".join(filter(None, (piece.reasoning + piece.text for piece in pieces)))


def result_text(value: Any, what: str, owner: Fields) -> str:
    """Return the text of a tool's result, which an API gives as a string, as parts or as data."""
    if isinstance(value, list) and all(kind_of(part) or keys_of(part) == {"json"} for part in value):
        texts = (one["json"] if keys_of(one) == {"json"} else plain_text([one], what, owner) for one in value)
        return "\n".join(as_text(text, what) for text in texts)
    return "" if value is None else as_text(value, what)


def _looks_like_a_part(item: Any) -> bool:
    keys, fields = keys_of(item), lower_keys(item) if isinstance(item, dict) else {}
    tagged = any(str(fields[key]).islower() for key in keys & {"type", "kind"})
    return tagged or is_wrapping(item) or (len(keys) == 1 and isinstance(fields[min(keys)], dict))


def _parts(parts: list[Any], what: str, owner: Fields) -> Content:
    content = Content()
    for part in parts:
        if not isinstance(part, dict):
            content.text += as_text(part, f"a text part of {what}")
            continue
        kind, fields = kind_of(part), owner.inner(part, what)
        fields.take("type")
        if kind in _TEXT:
            text = as_text(fields.take("text", "value", "content", kind), f"a text part of {what}")
            if fields.values.get("thought") is True and fields.take("thought"):
                content.reasoning += text
            else:
                content.text += text
        elif kind in _REASONING:
            content.reasoning += _reasoning(fields.take("text", "value", "content", kind), what, fields)
        elif kind in _CALLS:
            call = fields.take("text", "value", "content", kind)
            if call is None:
                call = {key: fields.take(key) for key in list(fields.unread)}
            content.calls += parse_calls(call, what, fields)
        elif kind in _RESULTS:
            inside = fields.take(kind)
            result = fields.inner(inside) if isinstance(inside, dict) else fields
            content.results.append(_result(result, what))
        elif medium := _medium(kind, fields):
            content.text += MARKS[medium.kind]
            content.media.append(medium)
        elif kind in _WITHOUT_TEXT:
            fields.is_envelope = True
        else:
            named = f"of type {kind!r:.60}" if kind else f"with the keys {', '.join(map(str, part)):.80}"
            raise RecordError(f"{what} has a part {named}, which the model cannot read.\nRemove it.")
    return content


def _reasoning(value: Any, what: str, owner: Fields) -> str:
    if keys_of(value) & {"reasoningtext", "redactedcontent"}:
        owner = owner.inner(value)
        value = owner.take("reasoningtext") or ""
    if "text" in keys_of(value):
        value = owner.inner(value).take("text")
    return plain_text(value, f"the reasoning of {what}", owner)


def _result(fields: Fields, what: str) -> Message:
    name, call_id = fields.take("name"), fields.take("tool_use_id", "tooluseid", "tool_call_id", "id")
    text = result_text(fields.take("content", "response", "output"), f"the tool result in {what}", fields)
    return Message("tool", text, name=name and str(name), tool_call_id=call_id and str(call_id))


def _medium(kind: str, fields: Fields) -> Medium | None:
    """Return the image or the video in a part, or None if it holds neither."""
    if kind in _FILES:
        file = lower_keys(inside) if isinstance(inside := fields.take(kind), dict) else {}
        mime = str(file.get("mimetype") or file.get("mime_type"))
        value = file.get("fileuri") or file.get("file_uri") or f"data:{mime};base64,{file.get('data')}"
        return Medium(mime[:5], value) if mime[:5] in MARKS else None
    if (medium := kind.removeprefix("input_").removesuffix("_url")) not in MARKS:
        return None
    value = fields.take(medium, f"{medium}_url", "url", "path", "bytes", "source")
    value = value.get("source", value) if isinstance(value, dict) else value
    # Anthropic and Bedrock give the bytes as base64.
    if isinstance(value, dict) and isinstance(encoded := value.get("data") or value.get("bytes"), str):
        value = encoded if encoded.startswith("data:") else f"data:{medium}/*;base64,{encoded}"
    return Medium(medium, value)


def place_media(messages: list[Message], columns: Mapping[str, Any]) -> list[Message]:
    """Return turns in which each medium has a mark in the text and a value.

    `columns` maps "image" and "video" to the record's cell for that kind. Its values fill the `<image>` and
    `<video>` tags in order, or else go at the start of the first user turn.
    """
    listed = {kind: _values(value, kind) for kind, value in columns.items()}
    placed = [_with_tags_marked(message) for message in messages]
    for kind, values in listed.items():
        wanted = sum(medium == Medium(kind, None) for message in placed for medium in message.media)
        if not wanted and values:
            first = next((index for index, message in enumerate(placed) if message.role == "user"), None)
            if first is None:
                raise RecordError(f"the record has {kind}s, and no user turn to put them in.\nAdd one.")
            turn, media = placed[first], (Medium(kind, None),) * len(values)
            content = MARKS[kind] * len(values) + turn.content
            placed[first] = replace(turn, content=content, media=media + turn.media)
        elif wanted != len(values):
            raise RecordError(
                f"the record has {wanted} <{kind}> tag(s), and {len(values)} {kind}(s).\n"
                "Give each tag one, or leave all tags out."
            )
    left = {kind: iter(values) for kind, values in listed.items()}

    def filled(medium: Medium) -> Medium:
        return Medium(medium.kind, next(left[medium.kind])) if medium.value is None else medium

    return [replace(turn, media=tuple(map(filled, turn.media))) for turn in placed]


def _with_tags_marked(message: Message) -> Message:
    """Replace a turn's `<image>` and `<video>` tags with marks, each with a medium that has no value yet."""
    if len(ANY_MARK.findall(message.content)) != len(message.media):
        raise RecordError("the text holds U+FDD0 or U+FDD1, which stand for media here.\nRemove them.")
    if message.role == "assistant":
        if message.media:
            raise RecordError("an answer holds media, which the model cannot learn to make.\nRemove it.")
        return message
    own, media = iter(message.media), []
    for piece in re.findall(f"{_TAG.pattern}|{ANY_MARK.pattern}", message.content):
        media.append(Medium(piece[0], None) if piece[0] else next(own))
    return replace(message, content=_TAG.sub(lambda tag: MARKS[tag[1]], message.content), media=tuple(media))


def _values(column: Any, kind: str) -> list[Any]:
    if isinstance(column, str) and column.lstrip().startswith("["):
        column = as_data(column, f"the {kind}s")
    values = column if isinstance(column, list) else [column] if column else []
    if not all(values):
        raise RecordError(f"one of the record's {kind}s is empty.\nGive its path or its bytes.")
    return values
