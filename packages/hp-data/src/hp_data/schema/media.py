"""The interface to hp-data-vlm, which decodes images and videos."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from hp_data.schema.records import MARKS, Chat, Medium, Origin

_KINDS = {mark: kind for kind, mark in MARKS.items()}
ANY_MARK = re.compile(f"([{''.join(_KINDS)}])")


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
    pieces = [piece for piece in ANY_MARK.split(content) if piece] or [""]
    return [{"type": _KINDS[p]} if p in _KINDS else {"type": "text", "text": p} for p in pieces]
