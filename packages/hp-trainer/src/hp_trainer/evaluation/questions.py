"""Records as questions: their prompts, their references, and what scoring functions get to see of them."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from hp_data import Message, Record, as_parts
from hp_sampling import Prompt, Scorer, find_tool_calls, suitable_metrics
from hp_trainer.errors import InputError
from hp_trainer.trainer.sampling.prompts import Prompter

_OWN_ARGUMENTS = ("prompts", "completions", "completion_ids", "references")


@dataclass(frozen=True)
class Question:
    """A record that is to be answered. `reference` is its own last answer, if it has one."""

    record: Record
    prompt: Prompt
    reference: str | None

    @property
    def messages(self) -> list[dict[str, Any]]:
        return as_messages(self.record.prompt)

    @property
    def text(self) -> str:
        """The last turn that is answered, or the token ids."""
        return str(self.messages[-1]["content"] if self.messages else list(self.prompt.token_ids))

    @property
    def is_conversation(self) -> bool:
        """Whether the row holds turns. As in TRL, one that holds plain strings is scored on strings."""
        record = self.record
        if record.shape in ("messages", "ShareGPT") or sum(m.role != "system" for m in record.prompt) > 1:
            return True
        lists = (value for value in record.columns.values() if isinstance(value, list))
        return any(isinstance(item, dict) and "role" in item for items in lists for item in items)


def as_messages(turns: Sequence[Message]) -> list[dict[str, Any]]:
    """Return turns as dicts, with a tag such as `<image>` for each medium."""

    def tagged(content: str) -> str:
        return "".join(part.get("text", f"<{part['type']}>") for part in as_parts(content))

    return [turn.for_template() | {"content": tagged(turn.content)} for turn in turns]


def as_questions(records: Iterable[Record], prompter: Prompter) -> list[Question]:
    """Return the records' questions. An answer that is labelled bad is no reference, and is left out."""
    return [
        Question(record, prompter.encode(record, str(record.origin)), prompter.reference(record))
        for record in records
        if record.label is not False
    ]


def choose_metrics(questions: Sequence[Question]) -> tuple[str, list[str]]:
    """Return the references' kind, in words, and the built-in functions that suit it."""
    references = [question.reference for question in questions if question.reference is not None]
    if not references:
        raise InputError(
            f"{questions[0].record.origin} and the other records end without an answer to compare with.\n"
            "Add their answers, or set eval.metrics to functions that need none."
        )
    if _unreadable_call(questions):
        return "tool calls in a form of the template's own", ["exact_match", "chrf"]
    return suitable_metrics(references)


def check_scorer(scorer: Scorer, questions: Sequence[Question]) -> None:
    """Refuse functions that cannot score these questions, before any answer is generated."""
    scorer.check_arguments(list(columns_of(questions, [], [])))
    if "tool_call_match" in scorer.functions and (question := _unreadable_call(questions)):
        raise InputError(
            f"{question.record.origin}: tool_call_match cannot read this chat template's calls.\n"
            "Use exact_match, or a scoring function of your own."
        )


def has_turns(questions: Iterable[Question]) -> bool:
    """Return whether functions get turns and not strings. It is one form for all, as they are written for."""
    return any(question.is_conversation for question in questions)


def columns_of(
    questions: Sequence[Question],
    texts: Sequence[str],
    token_ids: Sequence[Sequence[int]],
    turns: bool = False,
) -> dict[str, list[Any]]:
    """Return the scoring functions' arguments. A column that a record lacks is None there."""
    names = dict.fromkeys(name for question in questions for name in question.record.columns)
    # A function may change what it is given, and a record may come again.
    columns = {str(name): [deepcopy(one.record.columns.get(name)) for one in questions] for name in names}
    turns = turns or has_turns(questions)
    own: tuple[list[Any], ...] = (
        [question.messages if turns else question.text for question in questions],
        [[{"role": "assistant", "content": text}] if turns else text for text in texts],
        [list(ids) for ids in token_ids],
        [question.reference for question in questions],
    )
    return columns | dict(zip(_OWN_ARGUMENTS, own, strict=True))


def _unreadable_call(questions: Sequence[Question]) -> Question | None:
    for question in questions:
        calls = question.record.answer.tool_calls if question.record.answer else ()
        if calls and [name for name, _ in find_tool_calls(question.reference or "")] != [
            c.name for c in calls
        ]:
            return question
    return None
