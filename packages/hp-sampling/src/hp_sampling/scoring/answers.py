"""What the built-in functions read of a completion or a reference: its text, without reasoning."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Answer = str | Sequence[Mapping[str, Any]]  # a text, or turns of which the last counts
Answers = Sequence[Answer]
References = Sequence[Answer | None]
Scores = list[float | None]

_THINK, _END_THINK = "<think>", "</think>"


def text_of(answer: Answer) -> str:
    """Return the text outside the reasoning, followed by the turn's calls in `<tool_call>` tags."""
    if isinstance(answer, str):
        return _without_reasoning(answer)
    turn = answer[-1] if answer else {}
    functions = (call.get("function", call) for call in turn.get("tool_calls") or ())
    calls = (json.dumps(one, ensure_ascii=False, default=str) for one in functions)
    tagged = (f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return "\n".join([_without_reasoning(turn.get("content") or ""), *tagged]).strip()


def is_unfinished(answer: str, reference: str) -> bool:
    """Return whether the `text_of` an answer opens a thought. A tag that the reference has too is text."""
    return answer.count(_THINK) > reference.count(_THINK) or (
        answer.startswith(_THINK) and not reference.startswith(_THINK)
    )


def _without_reasoning(text: str) -> str:
    before, _, after = text.rpartition(_END_THINK)
    if not after.strip() and _THINK in before:
        return before.partition(_THINK)[0].rpartition(_END_THINK)[2].strip()
    return after.strip()
