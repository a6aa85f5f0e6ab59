"""Parses records that are to be answered, and need not have an answer of their own."""

from contextlib import suppress

from hp_data.config import DataConfig
from hp_data.errors import RecordError, Unsettled
from hp_data.parsing.fields import Fields
from hp_data.parsing.references import Reference, beside_turns, find_reference, is_unfinished, refuse_rival
from hp_data.parsing.shapes import ANSWERS, TURN_COLUMNS, Found, RecordParser, with_prefill
from hp_data.parsing.token_ids import parse_token_ids
from hp_data.parsing.unknown import UnknownShape
from hp_data.schema.records import Message, Origin, Record
from hp_data.wording import listed, setting


class PromptParser(RecordParser):
    """Parses the prompts of GRPO. Every other column may be meant for a reward function.

    A record's last turn is its reference, if it has one. The start of an answer is its `prefill`.
    """

    def __init__(self, config: DataConfig, *, prefer_token_ids: bool = False, to_learn: bool = False) -> None:
        super().__init__(config, prefer_token_ids=prefer_token_ids, to_learn=False)
        self._is_trained_on = to_learn

    def _record(self, fields: Fields, origin: Origin, noted: set[str], mapped: bool) -> Record:
        if self._is_token_ids(fields, mapped) and not fields.holds("completion_ids"):
            return Record(
                origin, "token ids", prompt_ids=parse_token_ids(fields.take("prompt_ids"), "prompt_ids")
            )
        return super()._record(fields, origin, noted, mapped)

    def _content(self, fields: Fields) -> Found:
        if "assistant" in self._columns or "chosen" in self._columns:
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
        from_turns = "user" not in self._columns and (
            "messages" in self._columns or any(fields.holds(name) for name in TURN_COLUMNS)
        )
        if from_turns and not is_unfinished(prompt[-1], answer.content):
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
    reference = find_reference(fields)
    if reference and reference.column != found.answer:
        answer, own = reference.turns, reference.column.lower().partition(".")[0]
        if found.answer:
            found = found._replace(
                shape=f"{found.prompt[0] if found.prompt else 'prompt'}/{reference.column}"
            )
    fields.unread.pop(own, None)
    if answer and own in (*ANSWERS, "solution"):
        refuse_rival(fields, fields.names[own], answer[-1])
    return with_prefill(found, prompt, answer)


def _from_conversation(found: Found, fields: Fields, column: str) -> Found:
    """Return a conversation that ends on the assistant's turn, which is the reference unless a column is."""
    *prompt, last = found.turns
    sure = find_reference(fields)
    if not (reference := sure or beside_turns(fields)):
        return found
    unfinished = is_unfinished(last, reference.text)
    if not sure and not unfinished:
        return found
    # Where the question has a column too, the turns were made from the columns, for fine-tuning.
    if unfinished is None and not fields.find("problem", "question", "instruction", "prompt", "query"):
        raise _prefill_or_answer(column, reference)
    fields.unread.pop(reference.column.lower().partition(".")[0], None)
    return with_prefill(found, [*prompt, last] if unfinished else prompt, reference.turns)


def _prefill_or_answer(column: str, reference: Reference) -> Unsettled:
    assistant = setting("columns.assistant", reference.column)
    return Unsettled(
        f"{column} ends on the assistant's turn, and {reference.column} may be the reference too.\n"
        f"If the model is to continue that turn, set {setting('columns.user', column)} {assistant}\n"
        f"If it is a finished answer, and {reference.column} is the reference, set {assistant}\n"
        f"If the turn is the reference, set {setting('columns.messages', column)}"
    )
