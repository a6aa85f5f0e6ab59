"""Where a record's images and videos stand in its turns. Reading them is a MediaReader's job."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from hp_data.errors import RecordError
from hp_data.records import MARKS, Chat, Medium, Message, Origin
from hp_data.turns import as_data

_TAG = re.compile("<(image|video)>")
_KINDS = {mark: kind for kind, mark in MARKS.items()}
_MARK = re.compile(f"([{''.join(_KINDS)}])")


@dataclass(frozen=True)
class Attachment:
    """A medium as a sample keeps it: enough to load it again, and to know it by content."""

    kind: str
    slots: int  # tokens that its features replace
    digest: str
    path: str | None = None
    data: str | None = None  # base64, if it has no file


class MediaReader(Protocol):
    """What hp-data asks of hp-data-vlm. `str()` of it changes whenever its results may."""

    placeholders: dict[str, str]  # what the template writes for each kind that the model takes
    control_tokens: dict[int, str]  # that stand for media, and so must not come from text
    feature_tokens: frozenset[int]  # those of them that features replace

    def render(self, chat: Chat, template: str, **options: Any) -> str:
        """As `apply_chat_template`, for turns whose content holds marks."""

    def describe(self, medium: Medium, origin: Origin) -> tuple[str, Attachment]:
        """The text that replaces its placeholder. Raises RecordError if it cannot be read."""

    def files_seen(self) -> list[str]:
        """Those that `describe` has looked for since the last call."""

    def load(self, attachment: Attachment) -> dict[str, torch.Tensor]:
        """What the processor gives for this medium alone."""

    def model_inputs(
        self, input_ids: torch.Tensor, attachments: Sequence[Attachment]
    ) -> dict[str, torch.Tensor]:
        """One sample's arguments for the model's own forward."""


def as_parts(content: str) -> list[dict[str, str]]:
    """Marked text as the typed parts that vision-language templates take."""
    pieces = [piece for piece in _MARK.split(content) if piece] or [""]
    return [{"type": _KINDS[p]} if p in _KINDS else {"type": "text", "text": p} for p in pieces]


def place_media(messages: list[Message], columns: Mapping[str, Any]) -> list[Message]:
    """Turns in which each medium has a mark and a value. `columns` has each kind's column."""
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
    if len(_MARK.findall(message.content)) != len(message.media):
        raise RecordError("the text holds U+FDD0 or U+FDD1, which stand for media here.\nRemove them.")
    if message.role == "assistant":
        if message.media:
            raise RecordError("an answer holds media, which the model cannot learn to make.\nRemove it.")
        return message
    own, media = iter(message.media), []
    for piece in re.findall(f"{_TAG.pattern}|{_MARK.pattern}", message.content):
        media.append(Medium(piece[0], None) if piece[0] else next(own))
    return replace(message, content=_TAG.sub(lambda tag: MARKS[tag[1]], message.content), media=tuple(media))


def _values(column: Any, kind: str) -> list[Any]:
    if isinstance(column, str) and column.lstrip().startswith("["):
        column = as_data(column, f"the {kind}s")
    values = column if isinstance(column, list) else [column] if column else []
    if not all(values):
        raise RecordError(f"one of the record's {kind}s is empty.\nGive its path or its bytes.")
    return values
