"""The agent example's data, environment and reward: a hotel whose guests change rooms in every episode."""

import json
import random
from collections.abc import Iterator
from typing import Any

from hp_post_train.examples.orders import HELD_OUT_NAMES, TRAINED_NAMES

_QUESTIONS = ("Which room is {} in?", "Where can I find {}?", "I have a parcel for {}. Which room?")
_CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"guest": "Zoe"}}}
# So small a model would never happen on a call. With one to imitate, it makes a few that a reward can raise.
_SHOWN = [
    {"role": "user", "content": _QUESTIONS[0].format("Zoe")},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "214"},
    {"role": "assistant", "content": "Zoe is in room 214."},
]


class Hotel:
    def reset(self, guest: str, **_: Any) -> None:
        self.guest, self.room, self.was_asked = guest, str(random.SystemRandom().randint(300, 999)), False

    def look_up(self, guest: str) -> str:
        """Find a room.

        Args:
            guest: A name.
        """
        self.was_asked |= guest == self.guest
        return self.room if guest == self.guest else "unknown"


def success(completions: list[list[dict[str, Any]]], environments: list[Hotel], **_: Any) -> list[float]:
    """Score 1 if the last turn names the guest's room, and no other number."""
    digits = ("".join(filter(str.isdigit, turns[-1]["content"])) for turns in completions)
    return [float(named == hotel.room) for named, hotel in zip(digits, environments, strict=True)]


def looked_up(environments: list[Hotel], **_: Any) -> list[float]:
    return [float(hotel.was_asked) for hotel in environments]


def room_files() -> Iterator[tuple[str, bytes]]:
    for file, names in (("train.jsonl", TRAINED_NAMES), ("eval.jsonl", HELD_OUT_NAMES)):
        records = [
            {"prompt": [*_SHOWN, {"role": "user", "content": question.format(name)}], "guest": name}
            for name in names.split()
            for question in _QUESTIONS
        ]
        yield file, "".join(json.dumps(record) + "\n" for record in records).encode()
