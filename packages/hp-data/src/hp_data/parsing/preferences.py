"""Recognizes preference pairs and labelled answers, in the shapes of TRL, LLaMA-Factory and OpenAI."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from hp_data.parsing.fields import Fields, word_set
from hp_data.schema import Message

_ANSWER = ("output", "response", "answer", "completion", "messages", "text")


def _spellings(*sides: str) -> tuple[str, ...]:
    forms = ("{0}_{1}", "{1}_{0}", "{0} {1}", "{0}{1}")
    return tuple(form.format(side, noun) for side in sides for noun in _ANSWER for form in forms)


CHOSEN = ("chosen", "preferred", "accepted", *_spellings("chosen", "preferred", "accepted", "good", "better"))
REJECTED = (
    *("rejected", "reject", "dispreferred", "non_preferred"),
    *_spellings("rejected", "non_preferred", "nonpreferred", "dispreferred", "bad", "worse"),
)
_CHOSEN, _REJECTED = frozenset(CHOSEN), frozenset(REJECTED)
_YES = {"true", "1", "1.0", "yes", "y"}
_NO = {"false", "0", "0.0", "-1", "-1.0", "no", "n"}
_GOOD = word_set(
    """good correct accepted accept approved chosen desirable pass passed up thumbs_up like liked positive
    helpful ok right high excellent 👍"""
)
_PLAINLY_BAD = {"bad", "incorrect", "wrong", "rejected", "undesirable", "thumbs_down", "unhelpful", "👎"}
_BAD = {*_PLAINLY_BAD, "reject", "fail", "failed", "down", "dislike", "disliked", "negative", "low", "poor"}
_PRAISE = word_set(
    """label kto desirable good correct accepted acceptable approved helpful like liked valid verified pass
    passed success thumb thumbs feedback verdict vote preferred preference chosen safe judgement judgment
    keep resolved ok"""
)
_BLAME = {"bad", "wrong", "incorrect", "rejected", "undesirable", "hallucinated", "disliked", "unsafe"}
_SCORES = word_set(
    "score scores rating ratings reward rewards rank helpfulness correctness coherence quality stars weight"
)
_NOT_OF_THE_ANSWER = {"language", "lang", "input", "prompt", "question", "difficulty", "id", "count", "model"}
# A column with one of these words in its name says something about a pair, and is not its prompt.
NO_PROMPT = word_set(
    """system tools chosen rejected note notes comment comments reason rationale reasoning explanation
    feedback critique answer response output label"""
)
_TRANSCRIPT = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """Split a name in snake case, camel case or plain words, and leave out its digits."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+", name))


def sides_of(fields: Fields) -> tuple[str | None, str | None]:
    """Return the columns that hold a pair's chosen and its rejected answer, each where there is one."""
    chosen, rejected = (
        [name for name in fields.unused() if name in side and not is_flag(fields.values[name])]
        for side in (_CHOSEN, _REJECTED)
    )
    if not chosen and not rejected and fields.holds("chosen") and fields.holds("rejected"):
        return "chosen", "rejected"
    return next(iter(chosen), None), next(iter(rejected), None)


def truth(value: Any) -> bool | None:
    """Return what a flag says, however a file spells it, or None if it is no flag."""
    word = _word(value)
    return True if word in _YES else False if word in _NO else None


def label_of(name: str, value: Any) -> bool | None:
    """Return whether a label calls the answer good, or None if its value says neither."""
    if (said := truth(value)) is not None:
        return said != bool(_BLAME.intersection(words_of(name)))
    word = _word(value)
    return True if word in _GOOD else False if word in _BAD else None


def verdict(name: str, value: Any) -> bool | None:
    """Return whether a field calls the answer good, or None if it is no verdict of good or bad."""
    words = set(words_of(name))
    if words & _NOT_OF_THE_ANSWER or is_score(name, value):
        return None
    if words & (_PRAISE | _BLAME | _SCORES) or _word(value) in _PLAINLY_BAD:
        return label_of(name, value)
    return None


def is_score(name: str, value: Any) -> bool:
    """Return whether a field rates the answer on a scale, of which hp cannot know the good end."""
    words = set(words_of(name))
    if words & {*_NOT_OF_THE_ANSWER, "chosen", "rejected"} or not words & _SCORES:
        return False
    if isinstance(value, list | dict):
        return True
    is_number = bool(re.fullmatch(r"-?\d+([.,/]\d+)?(e-?\d+)?", _word(value)))
    return is_number and not ("weight" in words and truth(value))


def transcript_turns(text: str) -> list[Message]:
    """Return the turns of a "Human: ... Assistant: ..." transcript, or none if the text is not one."""
    before, *pieces = _TRANSCRIPT.split(text)
    if before.strip() or pieces[:1] != ["Human"]:
        return []
    roles = ("user" if speaker == "Human" else "assistant" for speaker in pieces[::2])
    return [Message(role, said) for role, said in zip(roles, pieces[1::2], strict=True)]


def last_answer_only(turns: list[Message]) -> list[Message]:
    """Make context of the answers before the user's last turn, since a preference is about the last."""
    asked = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    return as_context(turns[:asked]) + turns[asked:]


def as_context(turns: list[Message]) -> list[Message]:
    """Return the turns with a weight of 0 on each answer."""
    return [replace(turn, weight=0.0) if turn.role == "assistant" else turn for turn in turns]


def is_flag(value: Any) -> bool:
    """Return whether a value is true or false, as a boolean or as text."""
    return _word(value) in ("true", "false")


def _word(value: Any) -> str:
    if isinstance(value, list | dict):
        return ""
    return re.sub("[ ]|(?<=[a-z])-", "_", str(value)[:40].strip().lower())
