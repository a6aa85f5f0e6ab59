"""Explains a row of no known shape. It suggests a mapping only where the columns leave little doubt."""

import re
from typing import Any

from hp_data.errors import RecordError, Unsettled, listed, pair_setting, setting
from hp_data.parsing.fields import Fields, keys_of, lower_keys, maybe_data
from hp_data.parsing.preferences import is_score, verdict, words_of
from hp_data.parsing.turns import ROLES, are_turns
from hp_data.parsing.unused import OF_THE_ANSWER, is_bookkeeping

SPEAKERS = ("role", "from", "speaker", "sender", "author_role", "author")
_UTTERANCES = ("text", "content", "value", "message", "utterance")
_THREADS = ("parent_id", "conversation_id", "dialogue_id", "dialog_id", "thread_id", "turn", "turn_id")
_ASKING = {"question", "prompt", "instruction", "query", "problem", "input", "q", "user", "request", "问题"}
_ANSWERING = {*OF_THE_ANSWER, "a", "label", "summary", "translation", "答案", "回答"}
_NOT_TO_LEARN = {"rejected", "bad", "wrong", "incorrect", "negative", "worse", "loser", "distractor", "non"}


class UnknownShape(RecordError):
    """A row's columns fit no shape."""


def refuse_single_turn(fields: Fields) -> None:
    """Raise Unsettled if the row is one turn of a conversation."""
    speaker, said = fields.find(*SPEAKERS), fields.find(*_UTTERANCES)
    if not speaker or not said:
        return
    in_thread = speaker != "author" and any(name in fields.values for name in _THREADS)
    if in_thread or str(fields.values[speaker]).strip().lower() in ROLES:
        raise Unsettled(
            f"the file has one turn a row (a {fields.names[speaker]} and its {fields.names[said]}), and hp "
            "needs one conversation a row.\n"
            'Group the turns of each, in order, as {"messages": [{"role": ..., "content": ...}, ...]}.'
        )


def unknown_shape(fields: Fields) -> RecordError:
    """Return the error for a row of no known shape."""
    opening = f"no known shape has the columns {listed(fields.names[name] for name in fields.values)}."
    values = {fields.names[name]: maybe_data(value) for name, value in fields.values.items()}
    for name, value in values.items():
        items = value if isinstance(value, list) and len(value) > 1 else []
        rated = any(is_score(key, item) for one in items if keys_of(one) for key, item in one.items())
        if (rated and not are_turns(value)) or (items and name.lower() in ("completions", "responses")):
            return Unsettled(
                f"this is preference data: {name} holds several answers or steps, not all of them good.\n"
                "Write the best answer of each record into a column named response."
            )
    content = [name for name, value in values.items() if _may_be_content(name, value)]
    if len(content) < 2 and len(values) == 2 and not any("id" in words_of(name) for name in values):
        content = list(values)
    advice = (
        "Say which is which, as in data.columns.user='ONE COLUMN' data.columns.assistant='ANOTHER', or "
        "with data.columns.text for plain text. "
        "For a classifier, the first is the text and the second its label."
    )
    if any(_NOT_TO_LEARN.intersection(words_of(name)) for name in content):
        return UnknownShape(f"{opening}\n{advice}")
    if len(turns := [name for name in content if are_turns(values[name])]) == 1:
        advice = _for_turns(turns[0], [name for name in content if name not in turns], values) or advice
    elif len(turns) == 2:
        asked, answer = sorted(turns, key=_how_like_an_answer)
        advice = (_is_unanswered(values[asked]) and _for_turns(asked, [answer], values)) or advice
    elif not any(isinstance(fields.values[name.lower()], list | dict) for name in content):
        content = [name for name in content if len(content) < 3 or verdict(name, values[name]) is None]
        if len(content) == 2:
            user, answer = sorted(content, key=_how_like_an_answer)
            mapping = pair_setting(user, answer)
            if _how_like_an_answer(user) < 1 and _how_like_an_answer(answer) > -1:
                advice = f"If {user:.60} is the question and {answer:.60} its answer, set {mapping}"
        elif len(content) == 1 and not _how_like_an_answer(content[0]):
            advice = f"To learn {content[0]:.60} as plain text, set {setting('columns.text', content[0])}"
    return UnknownShape(f"{opening}\n{advice}")


def refuse_unmapped_answer(fields: Fields, column: str) -> None:
    """Raise Unsettled if the answer to a mapped conversation's last question stands in another column."""
    names = [fields.names[name] for name in fields.unused()]
    if answers := [name for name in names if not OF_THE_ANSWER.isdisjoint(words_of(name)[-1:])]:
        raise Unsettled(
            f"{column} ends on a question, and {answers[0]} is not used.\n"
            f"If it is the answer, also set {setting('columns.assistant', answers[0])}\n"
            "If not, add it to data.ignore_columns."
        )


def names_a_question(name: str) -> bool:
    """Return whether a column's name is one such as `user_query` or `Questions`, and no sentence."""
    words = words_of(name)
    is_name = len(words) <= 2 and bool(re.fullmatch(r"[\w -]+", name))
    return is_name and any(word.removesuffix("s") in _ASKING or word == "queries" for word in words)


def _may_be_content(name: str, value: Any) -> bool:
    return not (is_bookkeeping(name) or is_score(name, value) or isinstance(value, bool))


def _for_turns(column: str, others: list[str], values: dict[str, Any]) -> str | None:
    """Return advice that maps a column of turns, and with it the answer that they lack."""
    mapping = setting("columns.messages", column)
    answers = [name for name in others if _how_like_an_answer(name) > 0]
    if not _is_unanswered(values[column]):
        return None if answers else f"If {column} is the whole conversation, set {mapping}"
    if len(answers := answers or others) != 1:
        return f"{column} ends on a question. Set {mapping} and name the answer in data.columns.assistant."
    answer = setting("columns.assistant", answers[0])
    return f"If {column} is the conversation and {answers[0]} its answer, set {mapping} {answer}"


def _is_unanswered(turns: list[dict[str, Any]]) -> bool:
    last = lower_keys(turns[-1])
    return ROLES.get(str(last.get("role") or last.get("from")).lower(), "assistant") != "assistant"


def _how_like_an_answer(name: str) -> int:
    words = set(words_of(name))
    return 1 if words & _ANSWERING else -1 if words & _ASKING else 0
