"""Parses prompts that are to be answered and rewarded: their reference, and any prefill of the answer."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from hp_data.config import DataConfig
from hp_data.errors import RecordError, Unsettled, listed, setting
from hp_data.parsing.fields import Fields, as_text, keys_of, lower_keys, maybe_data
from hp_data.parsing.pairs import parse_token_ids, turns_in
from hp_data.parsing.preferences import label_of, words_of
from hp_data.parsing.shapes import ANSWERS, TURN_COLUMNS, Found, RecordParser, with_prefill
from hp_data.parsing.unknown import UnknownShape
from hp_data.schema import Message, Origin, Record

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


class _Reference(NamedTuple):
    """The column that rewards compare with, as the user writes it, and its answer if it has just one."""

    column: str
    turns: list[Message]

    @property
    def text(self) -> str:
        return self.turns[-1].content if self.turns else ""


class PromptParser(RecordParser):
    """Parses the prompts of GRPO. Every other column may be meant for a reward function.

    A record's last turn is its reference, if it has one. The start of an answer is its `prefill`.
    """

    def __init__(
        self,
        config: DataConfig,
        *,
        prefer_token_ids: bool = False,
        to_learn: bool = False,
        takes_media: bool = False,
    ) -> None:
        super().__init__(config, prefer_token_ids=prefer_token_ids, to_learn=False, takes_media=takes_media)
        self._is_trained_on = to_learn

    def _record(self, fields: Fields, origin: Origin, noted: set[str], mapped: bool) -> Record:
        if self._is_token_ids(fields, mapped) and not fields.holds("completion_ids"):
            ids = parse_token_ids(fields.take("prompt_ids"), "prompt_ids")
            return Record(origin, "token ids", prompt_ids=ids)
        return super()._record(fields, origin, noted, mapped)

    def _content(self, fields: Fields) -> Found:
        if self._columns.first("assistant", "chosen"):
            found = self._shape(fields) if self._is_trained_on else super()._content(fields)
            return found if fields.old_rules else self._with_mapped_reference(found, fields)
        unread = dict(fields.unread)
        found = self._prompt_and_answer(fields)
        if fields.old_rules or not found.turns:
            return found
        taken = unread.keys() - fields.unread.keys()
        if found.turns[-1].role == "assistant" and not found.prefill:
            if "messages" in self._columns:
                return found
            if taken <= set(TURN_COLUMNS):
                return _from_conversation(found, fields, fields.names[min(taken)])
        return _with_best_reference(found, fields)

    def _prompt_and_answer(self, fields: Fields) -> Found:
        """Return the record as fine-tuning would read it, or else its prompt alone."""
        if "messages" in self._columns:
            return Found("data.columns", self._mapped_prompt(fields) or [])
        if "user" not in self._columns:
            unread = dict(fields.unread)
            with suppress(RecordError):
                if not isinstance((found := self._shape(fields)).content, str):
                    return found
            # What stands beside the prompt is no answer that hp can read.
            fields.unread = unread
        if question := self._question_alone(fields):
            return question
        raise UnknownShape(
            f"none of the columns {listed(fields.names.values())} is known to hold a prompt.\n"
            "Name it in data.columns.user."
        )

    def _with_mapped_reference(self, found: Found, fields: Fields) -> Found:
        if [turn.role for turn in found.turns[-2:]] != ["assistant"] * 2:
            return found
        *prompt, answer = found.turns
        has_turns = "messages" in self._columns or any(map(fields.holds, TURN_COLUMNS))
        if has_turns and "user" not in self._columns and not _is_unfinished(prompt[-1], answer.content):
            # As a prefill, a finished answer would give the reference away.
            return found._replace(content=[*prompt[:-1], answer])
        return with_prefill(found, prompt, [answer])


def _with_best_reference(found: Found, fields: Fields) -> Found:
    """Return a prompt with its final answer, which may not be the column that fine-tuning would learn."""
    prompt, answer = found.turns, list[Message]()
    if prompt[-1].role == "assistant":
        answer = [prompt.pop()]
    if own := found.answer.lower():
        fields.unread[own] = None
    reference = _find_reference(fields)
    if reference and reference.column != found.answer:
        answer, own = reference.turns, reference.column.lower().partition(".")[0]
        if found.answer:
            question = found.prompt[0] if found.prompt else "prompt"
            found = found._replace(shape=f"{question}/{reference.column}")
    fields.unread.pop(own, None)
    if answer and own in (*ANSWERS, "solution"):
        _refuse_rival(fields, fields.names[own], answer[-1])
    return with_prefill(found, prompt, answer)


def _from_conversation(found: Found, fields: Fields, column: str) -> Found:
    """Return a conversation that ends on the assistant's turn, which is the reference unless a column is."""
    *prompt, last = found.turns
    sure = _find_reference(fields)
    if not (reference := sure or _beside_turns(fields)):
        return found
    unfinished = _is_unfinished(last, reference.text)
    if not sure and not unfinished:
        return found
    # Where the question has a column too, the turns were made from the columns, for fine-tuning.
    if unfinished is None and not fields.find("problem", "question", "instruction", "prompt", "query"):
        raise _prefill_or_answer(column, reference)
    fields.unread.pop(reference.column.lower().partition(".")[0], None)
    return with_prefill(found, [*prompt, last] if unfinished else prompt, reference.turns)


def _prefill_or_answer(column: str, reference: _Reference) -> Unsettled:
    assistant = setting("columns.assistant", reference.column)
    return Unsettled(
        f"{column} ends on the assistant's turn, and {reference.column} may be the reference too.\n"
        f"If the model is to continue that turn, set {setting('columns.user', column)} {assistant}\n"
        f"If it is a finished answer, and {reference.column} is the reference, set {assistant}\n"
        f"If the turn is the reference, set {setting('columns.messages', column)}"
    )


def _find_reference(fields: Fields) -> _Reference | None:
    """Return the column that holds the final answer, in preference to one with a worked solution."""
    cells = _cells(fields)
    for names in _REFERENCES:
        found = [_reference(name, value, fields) for name, value in cells.items() if _plain(name) in names]
        if len({one.text for one in found}) > 1:
            raise _two_candidates([one.column for one in found])
        if found:
            return found[0]
    return None


def _refuse_rival(fields: Fields, column: str, answer: Message) -> None:
    """Raise Unsettled if a column of a vaguer name may hold the result that the worked `answer` reaches."""
    for name, value in _cells(fields).items():
        is_verdict = _plain(name) in ("label", "result") and label_of(name, value) is not None
        if _plain(name) in _POSSIBLE and not is_verdict:
            text, worked = _reference(name, value, fields).text, answer.content
            if len(text.split()) + _WORDS_OF_WORK <= len(worked.split()) and _states(worked, text):
                raise _two_candidates([name, column])


def _beside_turns(fields: Fields) -> _Reference | None:
    """Return a column that can only be the reference if the conversation's last turn is a prefill."""
    for name, value in _cells(fields).items():
        if _plain(name) in (*_POSSIBLE, "completion", "response", "output") and label_of(name, value) is None:
            return _reference(name, value, fields)
    return None


def _is_unfinished(turn: Message, reference: str) -> bool | None:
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
    cells = {fields.names[name]: fields.values[name] for name in fields.unused()}
    if "ground_truth" in keys_of(inside := maybe_data(fields.values.get("reward_model"))):
        cells[f"{fields.names['reward_model']}.ground_truth"] = lower_keys(inside)["ground_truth"]
    return {name: value for name, value in cells.items() if not isinstance(value, Exception)}


def _plain(column: str) -> str:
    return "".join(words_of(column.removeprefix("reward_model.")))


def _reference(column: str, value: Any, fields: Fields) -> _Reference:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | int | float):
        value = value[0]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return _Reference(column, [])  # They are alternatives, which only the user's own reward can read.
    turns = turns_in(value, "assistant", column, fields)
    return _Reference(column, turns[-1:] if turns else [Message("assistant", as_text(value, column))])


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
    choices = "\n".join(f"For {name}, set {setting('columns.assistant', name)}" for name in columns)
    return Unsettled(f"each of {listed(columns)} may be the reference for the rewards.\n{choices}")
