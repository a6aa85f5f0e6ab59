"""Expands each media placeholder in a rendering to the text that the processor makes of it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hp_data.errors import RecordError
from hp_data.schema import Attachment, MediaReader, Record
from hp_data.templates.boundaries import any_of
from hp_data.templates.spans import Rendering, Span

# This goes inside a placeholder's text that a message only quotes, so that it is not taken for one.
_BREAK = "\ufdd2"
Ranges = list[tuple[int, int]]


class MediaExpansion:
    """The media of one record. Render its `record`, and pass each rendering to `expanded`."""

    def __init__(self, record: Record, reader: MediaReader) -> None:
        self._reader, quoted = reader, any_of(reader.placeholders.values())
        self._media = [
            (turn, *reader.describe(medium, record.origin))
            for turn, message in enumerate(record.messages)
            for medium in message.media
        ]

        def escaped(text: str) -> str:
            return quoted.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)

        messages = (
            replace(m, content=escaped(m.content), reasoning=escaped(m.reasoning)) for m in record.messages
        )
        self.record = replace(record, messages=tuple(messages), prefill=escaped(record.prefill))
        self._changing = re.compile(f"{quoted.pattern}|{_BREAK}")

    def expanded(self, rendering: Rendering) -> tuple[Rendering, list[Attachment]]:
        """Return the rendering with its placeholders expanded, and their attachments.

        The rendering gains one span for each medium, after the spans of its turns.
        """
        media = [(text, attachment) for turn, text, attachment in self._media if turn < rendering.turns]
        found = list(self._changing.finditer(rendering.text))
        expected = [self._reader.placeholders[attachment.kind] for _, attachment in media]
        if [match[0] for match in found if match[0] != _BREAK] != expected:
            raise RecordError(
                "the chat template does not write one placeholder for each image and video.\n"
                "Move them into user turns, or set model.chat_template."
            )
        texts = iter(text for text, _ in media)
        changes = [(match, "" if match[0] == _BREAK else next(texts)) for match in found]

        def moved(at: int) -> int:
            return at + sum(len(new) - len(match[0]) for match, new in changes if match.end() <= at)

        spans = [Span(moved(span.start), moved(span.end), span.turn) for span in rendering.spans]
        spans += [Span(moved(match.start()), moved(match.end()), -1) for match, new in changes if new]
        replacements = iter(new for _, new in changes)
        text = self._changing.sub(lambda _: next(replacements), rendering.text)
        expanded = replace(rendering, text=text, spans=spans, quoted=list(map(moved, rendering.quoted)))
        return expanded, [attachment for _, attachment in media]

    def escape_control_tokens(
        self, ids: list[int], ranges: Ranges, media: Ranges, as_text: Callable[[str], Sequence[int]]
    ) -> tuple[list[int], Ranges]:
        """Replace each media control token outside `media` with the tokens of its text, and move `ranges`."""
        control = self._reader.control_tokens
        inside = {at for first, end in media for at in range(first, end)}
        pieces = [
            as_text(control[t]) if t in control and at not in inside else [t] for at, t in enumerate(ids)
        ]
        starts = np.cumsum([0, *map(len, pieces)]).tolist()
        return [token for piece in pieces for token in piece], [
            (starts[first], starts[end]) for first, end in ranges
        ]
