"""Refuses answers that would teach a model to say nothing."""

import re
from collections.abc import Sequence

from hp_data.errors import RecordError
from hp_data.schema.records import Message
from hp_data.templates.thoughts import THINK, Tags

_VISIBLE = re.compile(r"[^\s\u200b-\u200d\u2060\ufeff]")


def refuse_blank_answers(messages: Sequence[Message], learned: Sequence[int], tags: Tags | None) -> None:
    """Raise if one of the `learned` turns has neither a call nor text after its reasoning."""
    for turn in learned:
        message = messages[turn]
        if message.tool_calls or message.weight == 0:
            continue
        thought = (tags or THINK).thought(message.for_template())
        # A thought may have a turn of its own, before the one with the answer.
        goes_on = turn + 1 < len(messages) and messages[turn + 1].role == "assistant"
        said = message.content if thought is None else thought.answer + (thought.text if goes_on else "")
        if not _VISIBLE.search(said):
            lacks = "has reasoning and a blank answer" if thought and thought.text else "is blank"
            raise RecordError(
                f"turn {turn + 1} (assistant) {lacks}, which would teach the model to say nothing.\n"
                "Write the answer in, or remove the record."
            )
