"""Refuses a side of a preference pair that is not one answer, and would be learned as JSON."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hp_data.errors import RecordError, Unsettled
from hp_data.parsing.fields import as_text, maybe_data
from hp_data.parsing.parts import is_wrapping
from hp_data.parsing.turns import are_turns
from hp_data.schema.records import Message
from hp_data.wording import setting

_SENTENCE_ENDS = (".", "!", "?", "\u3002")


class Side(NamedTuple):
    """One answer of a pair: its cell, and the turns that were made of that."""

    role: str  # chosen or rejected
    column: str
    value: Any
    turns: list[Message]
    is_pattern: bool  # the user wrote out its text in `data.columns`


def refuse_unclear_sides(sides: Sequence[Side]) -> None:
    """Raise if the chosen or the rejected side, in that order, lists several answers or wraps one."""
    data = [maybe_data(side.value) for side in sides]
    is_data = [isinstance(one, list | dict) for one in data]
    # Answers that are meant as JSON come in twos, and are rarely lists of sentences.
    meant_as_json = all(is_data) and not any(map(_lists_answers, data))
    for side, one in zip(sides, data, strict=True):
        name, key = side.column, f"columns.{side.role}"
        if len(side.turns) > 1 and all(t.role == "assistant" and not t.tool_calls for t in side.turns):
            raise RecordError(f"{name} holds {len(side.turns)} answers.\nWrite a record for each pair.")
        is_string = isinstance(side.value, str)
        # Beside prose, a string of JSON may be chosen for being JSON.
        if side.is_pattern or (side.role == "chosen" and is_string and not is_data[1]):
            continue
        if [turn.content for turn in side.turns] != [as_text(side.value, name)]:
            continue
        as_json = f"Only if the answer is all of it, as JSON, set {setting(key, '{' + name + '}')}"
        if isinstance(one, list) and one and not meant_as_json:
            raise Unsettled(
                f"{name} is a list, which may hold several answers.\nWrite a record for each pair.\n"
                f"To compare the first alone, set {setting(key, f'{name}.0')}\n{as_json}"
            )
        if not is_string and is_wrapping(one):
            raise Unsettled(
                f"{name} is a structure that hp does not know: {as_text(one, name):.80}\n"
                f"Name the text in it in data.{key}, as in {name}.KEY\n{as_json}"
            )


def _lists_answers(value: Any) -> bool:
    items = value if isinstance(value, list) else []
    return any(are_turns(one) or (isinstance(one, str) and one.endswith(_SENTENCE_ENDS)) for one in items)
