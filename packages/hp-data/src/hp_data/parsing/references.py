"""Chooses the reference of a prompt that is rewarded, and tells a prefill from a finished answer."""

import re
from typing import Any, NamedTuple

from hp_data.errors import Unsettled
from hp_data.parsing.fields import Fields, as_text, keys_of, lower_keys, maybe_data
from hp_data.parsing.pairs import turns_in
from hp_data.parsing.preferences import label_of, words_of
from hp_data.schema.records import Message
from hp_data.wording import listed, setting

_QUALIFIERS = (
    *("final", "gold", "golden", "correct", "expected", "reference", "ref"),
    *("short", "true", "gt", "groundtruth", "target", "verified", "numeric"),
)
# Names without their separators, from the surest. A bare `answer` may be a worked one, or a model's.
_REFERENCES = (
    {"groundtruth", "groundtruths", "answerkey", "answervalue", *(f"{word}answer" for word in _QUALIFIERS)},
    {"answer"},
    {"solution"},
)
# These may as well hold a citation, a language or a verdict.
_POSSIBLE = {
    *("answers", "target", "targets", "label", "gold", "gt", "truth", "result", "final"),
    *("reference", "expected", "expectedoutput", "expectedresult", "finalresult"),
}
_MARKED_ANSWER = re.compile(r"\\boxed\{.+\}|#### *\S|</answer>", re.S)
_OPEN_END = re.compile(r"([:,=({\[\uff1a\uff0c\u2026]|\.\.\.|<[a-z_]+>|\[[A-Z]+\]|\A```|```\w+)\s*\Z")
_OPENING_WORDS = re.compile(r"(<\w+>\s*)?(\w+, )?let('s| us| me)\b.*|(\S+ )+(is|are|that|be|equals) ?", re.I)
_LONGEST_OPENING, _WORDS_OF_WORK = 200, 3


class Reference(NamedTuple):
    """The column that rewards compare with, as the user writes it, and its answer if it has just one."""

    column: str
    turns: list[Message]

    @property
    def text(self) -> str:
        return self.turns[-1].content if self.turns else ""


def find_reference(fields: Fields) -> Reference | None:
    """Return the column that holds the final answer, in preference to one with a worked solution."""
    cells = _cells(fields)
    for names in _REFERENCES:
        found = [
            _reference(column, value, fields) for column, value in cells.items() if _plain(column) in names
        ]
        if len({one.text for one in found}) > 1:
            raise _two_candidates([one.column for one in found])
        if found:
            return found[0]
    return None


def refuse_rival(fields: Fields, column: str, answer: Message) -> None:
    """Raise Unsettled if a column of a vaguer name may hold the result that the worked `answer` reaches."""
    for name, value in _cells(fields).items():
        if _plain(name) in _POSSIBLE and not (
            _plain(name) in ("label", "result") and _is_verdict(name, value)
        ):
            text = _reference(name, value, fields).text
            if len(text.split()) + _WORDS_OF_WORK <= len(answer.content.split()) and _states(
                answer.content, text
            ):
                raise _two_candidates([name, column])


def beside_turns(fields: Fields) -> Reference | None:
    """Return a column that can only be the reference if the conversation's last turn is a prefill."""
    cells = _cells(fields)
    names = (name for name in cells if _plain(name) in (*_POSSIBLE, "completion", "response", "output"))
    name = next((name for name in names if not _is_verdict(name, cells[name])), None)
    return _reference(name, cells[name], fields) if name else None


def is_unfinished(turn: Message, reference: str) -> bool | None:
    """Return whether an assistant turn only begins an answer, or None if its text does not tell."""
    text = turn.content
    if turn.tool_calls or turn.reasoning or _MARKED_ANSWER.search(text):
        return False
    is_short = len(text) <= _LONGEST_OPENING
    if not text.strip() or (is_short and _OPEN_END.search(text)):
        return True
    if _states(text, reference):
        return False
    if _OPEN_END.search(text[-_LONGEST_OPENING:]) or (is_short and _OPENING_WORDS.fullmatch(text.strip())):
        return True
    return None


def _cells(fields: Fields) -> dict[str, Any]:
    """Return the unread values by their columns' names, with the one that verl keeps inside a column."""
    cells = {fields.names[name]: fields.values[name] for name in filter(fields.holds, fields.unread)}
    if "ground_truth" in keys_of(inside := maybe_data(fields.values.get("reward_model"))):
        cells[f"{fields.names['reward_model']}.ground_truth"] = lower_keys(inside)["ground_truth"]
    return {name: value for name, value in cells.items() if not isinstance(value, Exception)}


def _plain(column: str) -> str:
    return "".join(words_of(column.removeprefix("reward_model.")))


def _reference(column: str, value: Any, fields: Fields) -> Reference:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | int | float):
        value = value[0]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return Reference(column, [])  # They are alternatives, which only the user's own reward can read.
    turns = turns_in(value, "assistant", column, fields)
    return Reference(column, turns[-1:] if turns else [Message("assistant", as_text(value, column))])


def _is_verdict(name: str, value: Any) -> bool:
    return label_of(name, value) is not None


def _states(text: str, answer: str) -> bool:
    """Return whether an answer stands in a text, and not just as a part of a word or a number."""
    text, answer = (" ".join(one.lower().split()) for one in (text, answer))
    at = text.rfind(answer) if answer else -1
    while at >= 0:
        if not re.search("[a-z0-9]", text[max(at - 1, 0) : at] + text[at + len(answer) :][:1]):
            return True
        at = text.rfind(answer, 0, at + len(answer) - 1)
    return False


def _two_candidates(columns: list[str]) -> Unsettled:
    choices = (f"For {name}, set {setting('columns.assistant', name)}" for name in columns)
    return Unsettled(
        "\n".join([f"each of {listed(columns)} may be the reference for the rewards.", *choices])
    )
