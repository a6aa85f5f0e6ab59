"""The GRPO example's data and reward: questions whose answer is a name. The same on every call."""

import json
import random
from collections.abc import Iterator
from typing import Any

TRAINED_NAMES = """
Anna Ben Carla David Elena Frank Grace Henry Irene Jack Karen Leo Maria Nick Olivia Peter Rosa Sam Tina
Victor Wendy Adam Bella Chris Diana Eric Fiona George Helen Ivan
"""
HELD_OUT_NAMES = "Julia Kevin Laura Martin Nora Oscar Paula Robert Sara Thomas Vera Walter"
_VERBS = ("ordered", "bought", "asked for", "paid for")
_THINGS = ("a coffee", "a sandwich", "a bowl of soup", "a salad", "a cup of tea", "a muffin")
_TIMES = ("this morning", "at noon", "after work", "on Monday")


def name_alone(completions: list[str], references: list[str], **_: Any) -> list[float]:
    """Score the share of the answer that is the right name. That leads the way to the name alone."""
    return [
        len(name) / len(answer.strip()) if name in answer else 0.0
        for answer, name in zip(completions, references, strict=True)
    ]


def order_files() -> Iterator[tuple[str, bytes]]:
    rng = random.Random(0)
    for file, names, count in (("train.jsonl", TRAINED_NAMES, 3), ("eval.jsonl", HELD_OUT_NAMES, 2)):
        records = [
            {
                "question": f"{name} {verb} {rng.choice(_THINGS)} {rng.choice(_TIMES)}. Who {verb} it?",
                "answer": name,
            }
            for name in names.split()
            for verb in rng.sample(_VERBS, count)
        ]
        yield file, "".join(json.dumps(record) + "\n" for record in records).encode()
