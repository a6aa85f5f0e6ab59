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
    """A sample's reference to an image or a video, which identifies its content and can load it again."""

    kind: str
    slots: int  # the number of tokens that its features replace
    digest: str
    path: str | None = None
    data: str | None = None  # base64, if it has no file


class MediaReader(Protocol):
    """The interface that hp-data-vlm implements. Its `str()` must change whenever its results may."""

    placeholders: dict[str, str]  # what the template writes for each kind that the model takes
    control_tokens: dict[int, str]  # the tokens that stand for media, which must not come from text
    feature_tokens: frozenset[int]  # the control tokens that features replace

    def render(self, chat: Chat, template: str, **options: Any) -> str:
        """Apply a chat template to turns whose content holds media marks."""

    def describe(self, medium: Medium, origin: Origin) -> tuple[str, Attachment]:
        """Return the text that replaces the medium's placeholder, and its attachment.

        Raises RecordError if the medium cannot be read.
        """

    def files_seen(self) -> list[str]:
        """Return the paths that `describe` has looked for since the last call."""

    def load(self, attachment: Attachment) -> dict[str, torch.Tensor]:
        """Return the tensors that the processor gives for this medium alone."""

    def model_inputs(
        self, input_ids: torch.Tensor, attachments: Sequence[Attachment]
    ) -> dict[str, torch.Tensor]:
        """Return one sample's arguments for the model's own forward."""


def as_parts(content: str) -> list[dict[str, str]]:
    """Split text with media marks into the typed parts that vision-language templates take."""
    pieces = [piece for piece in ANY_MARK.split(content) if piece] or [""]
    return [{"type": _KINDS[p]} if p in _KINDS else {"type": "text", "text": p} for p in pieces]
