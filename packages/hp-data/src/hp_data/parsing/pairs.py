"""Builds the prompt and the answer of a record that has them in columns of their own, as text or as ids."""

import re
from itertools import cycle
from string import ascii_uppercase
from typing import Any

from hp_data.errors import RecordError, Unsettled, setting
from hp_data.parsing.fields import Fields, as_data, as_text, keys_of, lower_keys, maybe_data
from hp_data.parsing.logs import reply_turns
from hp_data.parsing.parts import are_known_parts, is_wrapping
from hp_data.parsing.preferences import as_context
from hp_data.parsing.tools import parse_calls
from hp_data.parsing.turns import are_turns, is_turn, parse_turns
from hp_data.schema import Message

# The facts that a question is about. The first go before it, and the others after it.
FACTS_BEFORE = ("passage", "paragraph", "article", "story", "document", "background", "facts", "body")
FACTS_AFTER = ("input", "context", "contexts", "documents", "passages")
CHOICES = ("choices", "options", "answer_choices", "answer_options", "alternatives")
TURNS_IN_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""", re.I)
_ITEMS_IN_TEXT = re.compile(r"""\s*\[\s*\{.*["'](output_text|call_id)["']""", re.S)
_ONE_ANSWER_IN_TEXT = re.compile(r"""\s*\{.*["'](role|from)["']\s*:\s*["'](assistant|gpt)["']""", re.S)
_CHOICE_COLUMN = re.compile(r"(?:(?:option|choice|op)[ _-]?)?([a-j])|(?:option|choice)[ _-]?(\d)")
_LABELLED = re.compile(r"\(?[A-Ja-j][).:]")
ID_COLUMNS = ("prompt_ids", "completion_ids")
_MAX_ID = 2**31 - 1
_IF_EMPTY = {
    "prompt_ids": "so no token predicts the first target.\nGive at least one, such as BOS.",
    "completion_ids": "so the record has no target.\nGive at least one token, or leave the record out.",
}


def parse_prompt(fields: Fields, column: str, answer: Any) -> list[Message]:
    """Return the turns before the answer: the history, and the question with its facts and choices."""
    value = fields.take(column)
    asked = turns_in(value, "user", column, fields)
    if asked is None:
        text = _plain(value, column, fields)
        # The first of these is added even where it repeats the question, as it always was.
        if extra := fields.find(*(name for name in FACTS_AFTER[:2] if name != column)):
            text += "\n" + _plain(fields.take(extra), extra, fields)
        for name in (*FACTS_AFTER, *FACTS_BEFORE):
            if fields.find(name) and (facts := _facts(fields.values[name], name, fields)).strip() not in text:
                fields.take(name)
                text = f"{facts}\n{text}" if name in FACTS_BEFORE else f"{text}\n{facts}"
        asked = [Message("user", "\n".join([text, *_choices(fields, text, answer)]))]
    history = as_data(fields.take("history"), "history") or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        texts = (as_text(text, "history") for pair in history for text in pair)
        return [*map(Message, cycle(("user", "assistant")), texts), *asked]
    return parse_turns(history, "history", fields) + asked


def parse_answer(fields: Fields, column: str) -> list[Message]:
    """Return the turns of the answer in a column that hp chose itself."""
    value, name = fields.take(column), fields.names[column]
    if turns := turns_in(value, "assistant", column, fields):
        return turns
    if column == "answers":
        value = maybe_data(value)
        if fields.holds("tools") and isinstance(value, list) and all("name" in keys_of(v) for v in value):
            return [Message("assistant", "", tool_calls=parse_calls(value, column, fields))]
    if keys_of(value) >= {"text", "answer_start"} and isinstance(spans := lower_keys(value)["text"], list):
        # SQuAD lists the spans that were each marked as the answer.
        if not spans:
            raise RecordError(f"{name} is empty: the question has no answer.\nWrite one in.")
        fields.hidden += [f"{name}.text"] if len(set(map(str, spans))) > 1 else []
        value = spans[0]
    if isinstance(value, list) and _are_alternatives(value, column):
        fix = "Write the best one into a column of its own."
        if value and isinstance(value[0], str):
            fix = f"To learn the first, set {setting('columns.assistant', f'{name}.0')}"
        raise Unsettled(
            f"{name} is a list, which may hold several answers, good or bad.\n{fix}\n"
            f"Only if the model is to write the whole list as JSON, name {name} in data.columns.assistant."
        )
    if is_wrapping(value):
        raise Unsettled(
            f"{name} is a structure that hp does not know: {as_text(value, name):.80}\n"
            f"Name the text in it in data.columns.assistant, as in {name}.KEY or {name}.0.KEY\n"
            f"Only if the model is to answer with all of it as JSON, name {name} there."
        )
    if isinstance(value, dict | list):
        fields.warnings.append("[has|have] a list or an object for an answer, which is learned as JSON")
    return [Message("assistant", as_text(value, column))]


def turns_in(value: Any, role: str, column: str, owner: Fields) -> list[Message] | None:
    """Parse one side of a pair if it is turns, parts or an API's reply. Return None otherwise."""
    if isinstance(value, str) and (TURNS_IN_TEXT.match(value) or _ITEMS_IN_TEXT.match(value)):
        value = maybe_data(value)
    elif isinstance(value, str) and _ONE_ANSWER_IN_TEXT.match(value) and not owner.old_rules:
        value = turn if role == "assistant" and is_turn(turn := maybe_data(value)) else value
    if role == "assistant":
        value = reply_turns(value, column, owner) or value
    if not are_turns(value):
        if not are_known_parts(value):
            return None
        value = [{"role": role, "content": value}]
    turns = parse_turns(value, column, owner)
    return as_context(turns) if role == "user" else turns


def joined(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Return the whole conversation. An answer may bring the prompt's turns with it."""
    own = [turn for turn in prompt if turn.role != "system"]
    repeated = [turn.content for turn in answer if turn.role != "system"][: len(own)]
    if len(answer) > len(own) and repeated == [turn.content for turn in own]:
        system = [] if answer[0].role == "system" else [turn for turn in prompt if turn.role == "system"]
        return system + answer
    return prompt + answer


def _are_alternatives(items: list[Any], column: str) -> bool:
    # LLaMA-Factory once wrote a preference as a list of two answers.
    two_sentences = len(items) == 2 and all(isinstance(item, str) and item.count(" ") > 1 for item in items)
    listed = column == "answers" or (column == "answer" and all(isinstance(item, str) for item in items))
    return listed or two_sentences


def _plain(value: Any, column: str, fields: Fields) -> str:
    """Return a prompt's text. Plain data is written as JSON, and a format's wrapping is refused."""
    if is_wrapping(value):
        name = fields.names[column]
        raise Unsettled(
            f"{name} is a structure that hp does not know: {as_text(value, name):.80}\n"
            f"Map data.columns.user and data.columns.assistant; {name}.KEY or {name}.0.KEY names a part."
        )
    return as_text(value, column)


def _facts(value: Any, column: str, fields: Fields) -> str:
    if isinstance(value, RecordError):
        raise value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return _plain(value, column, fields)


def _choices(fields: Fields, question: str, answer: Any) -> list[str]:
    """Return a line for each of a question's choices, unless the question lists them itself."""
    labels: list[Any] = []
    if column := fields.find(*CHOICES):
        columns, choices = [column], maybe_data(fields.values[column])
        if keys_of(choices) == {"text", "label"}:
            labels, choices = lower_keys(choices)["label"], lower_keys(choices)["text"]
        elif isinstance(choices, dict):
            labels, choices = list(choices), list(choices.values())
        elif isinstance(choices, list) and all(keys_of(choice) == {"text", "label"} for choice in choices):
            labels, choices = ([lower_keys(choice)[key] for choice in choices] for key in ("label", "text"))
    else:
        named = {m[1] or m[2]: m[0] for m in map(_CHOICE_COLUMN.fullmatch, fields.unread) if m}
        labels = [label.upper() for label in sorted(named) if fields.holds(named[label])]
        if labels[:2] not in (["A", "B"], ["0", "1"], ["1", "2"]):
            return []
        columns = [named[label.lower()] for label in labels]
        choices = [fields.values[name] for name in columns]
    choices = [choices] if isinstance(choices, str) else choices
    if not isinstance(choices, list) or not all(isinstance(c, str | int | float) for c in choices):
        return []
    lines = [str(choice) for choice in choices]
    # A short choice may stand in the question by chance.
    if all(re.search(rf"[).:] ?{re.escape(line)}", question) or f"\n{line}" in question for line in lines):
        return []
    for name in columns:
        fields.take(name)
    if not labels and str(answer).strip().isdigit():
        # The number may count from 0 or from 1, or be the answer itself, so any label could contradict it.
        fields.warnings.append("[has|have] choices and a number for an answer, which is learned as written")
    elif not labels and 1 < len(lines) <= len(ascii_uppercase) and not all(map(_LABELLED.match, lines)):
        labels = list(ascii_uppercase[: len(lines)])
    if not isinstance(labels, list) or len(labels) != len(lines):
        return lines
    return [f"{label}. {line}" for label, line in zip(labels, lines, strict=True)]


def parse_token_ids(value: Any, column: str) -> tuple[int, ...]:
    """Return the ids in one of `ID_COLUMNS`, which may stand in a string as JSON."""
    if (ids := as_data(value, column)) is None:
        raise RecordError(
            f"the record has token ids, and no {column}.\nGive both {' and '.join(ID_COLUMNS)}."
        )
    if not isinstance(ids, list):
        raise RecordError(f"{column} is of type {type(ids).__name__}.\nGive a list of token ids.")
    if not ids:
        raise RecordError(f"{column} is empty, {_IF_EMPTY[column]}")
    for index, token in enumerate(ids):
        if isinstance(token, list):
            raise RecordError(
                f"{column} has more than one dimension.\nGive one sequence a record, as in {column}[0]."
            )
        if type(token) is not int or not 0 <= token <= _MAX_ID:
            raise RecordError(
                f"{column}[{index}] is {token!r:.40}, which is not a token id.\n"
                "Give the tokenizer's ids as integers, without padding or labels such as -100."
            )
    return tuple(ids)
