"""Places a record's images and videos in its turns. Reading them is a MediaReader's job."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hp_data.errors import RecordError
from hp_data.parsing.fields import as_data
from hp_data.schema.media import ANY_MARK
from hp_data.schema.records import MARKS, Medium, Message

_TAG = re.compile("<(image|video)>")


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
            placed[first] = replace(
                turn, content=MARKS[kind] * len(values) + turn.content, media=media + turn.media
            )
        elif wanted != len(values):
            raise RecordError(
                f"the record has {wanted} <{kind}> tag(s), and {len(values)} {kind}(s).\n"
                "Give each tag one, or leave all tags out."
            )
    left = {kind: iter(values) for kind, values in listed.items()}
    return [
        replace(
            turn,
            media=tuple(Medium(m.kind, next(left[m.kind])) if m.value is None else m for m in turn.media),
        )
        for turn in placed
    ]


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
