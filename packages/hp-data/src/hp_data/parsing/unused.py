"""Judges the fields that a record's shape did not use: bookkeeping gets a note, and content stops the run."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from hp_data.errors import PreferenceData, RecordError, Unsettled, listed, pair_setting, setting
from hp_data.parsing.fields import Fields, as_text, maybe_data, texts_in, word_set
from hp_data.parsing.preferences import REJECTED, is_score, truth, verdict, words_of
from hp_data.schema import Message

# A name is bookkeeping if its last word is one of these.
_BOOKKEEPING = word_set(
    """id ids uid uuid guid idx index no number num hash sha checksum unnamed row line
    source sources src origin dataset subset split file filename path url urls uri link dump repo license
    licence copyright citation citations author authors annotator creator owner by username email
    date time timestamp datetime at on year created updated modified version
    category categories subcategory type types kind topic topics subject domain tag tags keywords genre task
    level difficulty language lang locale country region name format style method
    model generator engine temperature seed config configs configuration settings usage tokens length len
    size metadata meta info stats header headers moderation signature control annotations logprobs status
    count finish fingerprint"""
)
_OF_AN_API = {"encrypted_content", "redactedcontent", "reasoning_details", "stop", "stop_sequences"}
_OF_THE_PROMPT = word_set(
    """question prompt instruction instructions query problem input context passage body document facts hint
    choices options premise hypothesis history system"""
)
OF_THE_ANSWER = word_set(
    """answer answers output response responses completion reply solution target targets assistant
    correction corrected truth"""
)
_OF_THE_REASONING = word_set("reasoning rationale explanation solution thinking cot steps analysis")
_OF_A_TEXT = {"label", "labels", "class", "sentiment", "intent", "emotion", "summary", "translation", "spam"}
_OF_A_TURN = {"mask", "train", "training", "loss", "masked"}
_IDEOGRAPHS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts that put no spaces between words
_PROSE = re.compile(rf"\S\s+\S+\s+\S+\s+\S|[{_IDEOGRAPHS}].{{0,3}}[{_IDEOGRAPHS}]{{6}}|\w[?\uff1f]\s*$")
_WORDS_IN_A_TITLE, _WORDS_IN_A_SOURCE = 8, 25


class Said:
    """Holds the texts that a record does use, with which its other fields are compared."""

    def __init__(self, content: Sequence[Message] | str) -> None:
        self.is_text = isinstance(content, str)
        self._turns = [Message("assistant", content)] if isinstance(content, str) else content

    @cached_property
    def _answers(self) -> str:
        turns = (turn for turn in self._turns if turn.role == "assistant")
        return _squeezed(" ".join(f"{turn.reasoning} {turn.content}" for turn in turns))

    @cached_property
    def _all(self) -> str:
        return _squeezed(" ".join(turn.content for turn in self._turns)) + " " + self._answers

    def includes(self, value: Any, *, in_answers: bool = False) -> bool:
        """Return whether all the text in a value is already there."""
        value = maybe_data(value)
        texts = list(texts_in(value)) or [as_text(value, "")]
        return all(_squeezed(text) in (self._answers if in_answers else self._all) for text in texts)

    def is_answer(self, value: Any) -> bool:
        return isinstance(value, str | int) and _squeezed(str(value)).lower() == self._answers.lower()

    def is_formatted_in(self, value: Any, *, with_answer: bool) -> bool:
        """Return whether a text is the record in a prompt format, as Alpaca's `text` is."""
        asked = [turn.content for turn in self._turns if turn.role == "user"][-1:]
        lines = [line for text in asked for line in text.splitlines()]
        lines += [self._turns[-1].content] if with_answer else []
        whole = _squeezed(value) if isinstance(value, str) and asked else None
        return whole is not None and all(_squeezed(line) in whole for line in lines)


def unused_fields(row: Fields) -> list[str]:
    """Return the name of each field that has a value and was not used, at any depth."""
    names = (name for fields in row.walk() for name in (*fields.hidden, *map(fields.path, fields.unused())))
    return list(dict.fromkeys(names))


def refuse_bad_label(row: Fields, said: Said, settled: Collection[str], ignored: Sequence[str]) -> None:
    """Raise Unsettled if a column that was not used says that the answer is bad."""
    for name in row.unread:
        value, shown = row.values[name], row.names[name]
        if name not in settled and verdict(shown, value) is False and not said.is_answer(value):
            raise Unsettled(
                f"this is labelled data: {shown} is {as_text(value, name):.40}, which marks the answer "
                "as bad, and fine-tuning would teach it.\n"
                f"To train on the good answers alone, set {setting('columns.label', shown)}\n"
                f"Only if {shown} says nothing about the answer, add it to data.ignore_columns"
                + (f", beside {listed(ignored)}." if ignored else "."),
                PreferenceData,
            )


def refuse_lost_content(
    row: Fields,
    said: Said,
    settled: Collection[str],
    ignored: Sequence[str],
    prompt: Sequence[str],
    answer: str,
) -> None:
    """Raise Unsettled if a field that was not used may hold a part of the record, or a score for it.

    `prompt` and `answer` name the columns of a pair, for the advice, and are empty for other shapes.
    """
    scores, content = dict[str, Any](), dict[str, Any]()
    for fields in row.walk():
        for name in () if fields.is_envelope else fields.unused():
            value, shown = fields.values[name], fields.names[name]
            if name in settled or isinstance(value, RecordError):
                continue
            if not said.is_text and is_score(shown, value):
                scores[fields.path(name)] = value
            elif _is_content(shown, value, said, fields):
                content[fields.path(name)] = value
    if not scores and not content:
        return
    names = [*content, *scores]
    it, is_ = ("it", "is") if len(names) == 1 else ("them", "are")
    leave_out = setting("ignore_columns", [*ignored, *names])
    if not content:
        raise Unsettled(
            f"{listed(names)} may rate the answer, and fine-tuning would teach the poor answers too.\n"
            f"Keep only the records that are good enough. To train on all of them, set {leave_out}"
        )
    lines = [f"{listed(names)} {is_} not used, and may hold a part of the question or the answer."]
    columns = [name for name in content if name.lower() in row.values]
    if said.is_text:
        lines += _uses_beside_text(columns, row.names["text"])
    else:
        lines += _uses(columns, prompt, answer)
    raise Unsettled("\n".join([*lines, f"To train without {it}, set {leave_out}"]))


def is_bookkeeping(name: str) -> bool:
    """Return whether a name says where a record came from or how it is filed, rather than what it says."""
    words = words_of(name)
    return bool(words) and (words[-1] in _BOOKKEEPING or name.lower() in _OF_AN_API)


def _is_content(name: str, value: Any, said: Said, fields: Fields) -> bool:
    words = set(words_of(name))
    if said.is_text and name.lower() == "category" and len(fields.values) == 2:
        return True
    about_a_side = words & {"chosen", "rejected"} and not isinstance(value, list | dict | str)
    if name.lower() in REJECTED or about_a_side:
        return False
    if name.lower() in ("title", "source", "src") and isinstance(value, str):
        # A title may be the question, and a source the text to translate.
        most = _WORDS_IN_A_TITLE if name.lower() == "title" else _WORDS_IN_A_SOURCE
        long = len(value.split()) > most or (value.endswith("?") and " " in value)
        return long and not said.is_text and not said.includes(value)
    if is_bookkeeping(name):
        return False
    if said.is_text and words & _OF_A_TEXT:
        return True
    if fields.column and words & _OF_A_TURN:
        return not isinstance(value, float) and (name.lower() == "mask" or not truth(value))
    last = words_of(name)[-1:]
    is_answer = not OF_THE_ANSWER.isdisjoint(last)
    named = is_answer or not (_OF_THE_PROMPT | _OF_THE_REASONING).isdisjoint(last)
    if isinstance(value, bool) and not is_answer:
        return False
    if not named and not any(_PROSE.search(text[:1000]) for text in texts_in(value)):
        return False
    may_be_formatted = words & {"text", "prompt", "formatted"}
    if may_be_formatted and said.is_formatted_in(value, with_answer="prompt" not in words):
        return False
    return not said.includes(value, in_answers=is_answer)


def _uses(columns: list[str], prompt: Sequence[str], answer: str) -> list[str]:
    """Return advice on using the columns. It never puts into the prompt what may give the answer away."""
    after = [c for c in columns if not (OF_THE_ANSWER | _OF_THE_REASONING).isdisjoint(words_of(c))]
    facts = [name for name in columns if name not in after]
    lines = []
    if facts and prompt:
        pattern = _pattern(*facts, *prompt)
        lines.append(f"If the question needs {listed(facts)}, set {pair_setting(pattern, answer)}")
    elif len(facts) == 1 and not answer:
        lines.append(f"If the model is to see {facts[0]} first, set {setting('columns.system', facts[0])}")
    for name in after[:1]:
        if _OF_THE_REASONING.intersection(words_of(name)):
            lines.append(f"If {name} is the reasoning, set {setting('columns.reasoning', name)}")
        elif prompt:
            lines.append(f"If {name} is the answer to learn, set {pair_setting(_pattern(*prompt), name)}")
    return lines


def _pattern(*columns: str) -> str:
    return " ".join(f"{{{name}}}" for name in columns)


def _uses_beside_text(columns: list[str], text: str) -> list[str]:
    answers = [name for name in columns if {*_OF_A_TEXT, *OF_THE_ANSWER, "category"} & set(words_of(name))]
    lines = [f"To learn {text} alone, as plain text, set {setting('columns.text', text)}"]
    if not answers:
        return lines
    # Of `label` and `label_text`, the second is the one in words.
    answer = max(answers, key=lambda name: "text" in words_of(name))
    mapping = pair_setting(text, answer)
    return [f"To learn to answer {text} with {answer}, as a classifier does, set {mapping}", *lines]


def _squeezed(text: str) -> str:
    return " ".join(text.split())
