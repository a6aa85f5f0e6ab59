"""Chooses the built-in functions that suit each record's reference."""

import os
import re
from collections import Counter
from collections.abc import Sequence

from hp_sampling.scoring.answers import Answer, References, text_of
from hp_sampling.scoring.json_values import is_json_document
from hp_sampling.scoring.labels import count_words, is_phrase, is_short, normal_label
from hp_sampling.scoring.maths.matching import has_number, is_number
from hp_sampling.scoring.tool_calls import has_marked_call

_CALLS, _JSON, _NUMBERS, _LABELS, _PROSE = "tool calls", "JSON", "numbers", "short labels", "prose"
_METRICS = {
    _CALLS: ["tool_call_match", "tool_name_match", "tool_arguments_match", "tool_call_valid"],
    _JSON: ["json_match", "json_fields", "json_valid"],
    _NUMBERS: ["number_match"],
    _LABELS: ["accuracy", "exact_match"],
    _PROSE: ["chrf"],
}
_CALCULATION = re.compile(r"[\d)] ?= ?\W?\d")
_SUBSTANTIAL = 0.2  # the share of records below which a kind may be an accident


def metrics_by_record(references: References) -> tuple[str, dict[str, list[bool]]]:
    """Return the references' kinds in words, and for each function that suits some, which those are.

    The first function is the one to judge by: that of the most records, or of the tool calls if they are a
    fifth or more. No function suits a reference that is blank or None.
    """
    kinds = _kinds(references)
    *others, last = order = _in_order(kinds)
    applies = {name: [one == kind for one in kinds] for kind in order for name in _METRICS[kind]}
    return f"{', '.join(others)} and {last}" if others else last, applies


def suitable_metrics(references: Sequence[Answer]) -> tuple[str, list[str]]:
    """Return the references' main kind, in words, and the names of the built-in functions that suit them."""
    order = _in_order(_kinds(references))
    return order[0], [name for kind in order for name in _METRICS[kind]]


def are_labels(references: Sequence[str]) -> bool:
    """Return whether all these references are short labels, of which none is a number."""
    return set(_kinds(references)) == {_LABELS} and not any(map(is_number, set(references)))


def _in_order(kinds: Sequence[str | None]) -> list[str]:
    counts = Counter(kind for kind in kinds if kind)
    if counts[_CALLS] and counts[_CALLS] >= _SUBSTANTIAL * counts.total():
        counts[_CALLS] = counts.total()
    return sorted((kind for kind in _METRICS if counts[kind]), key=lambda kind: -counts[kind]) or [_PROSE]


def _kinds(references: References) -> list[str | None]:
    """Return each reference's kind: its own, unless it only looks so among the others."""
    texts = [text_of(reference or "") for reference in references]
    copies = Counter(filter(None, texts))
    kinds = {text: _own_kind(text) for text in copies}

    def those(*some: str) -> list[str]:
        return [text for text in copies.elements() if kinds[text] in some]

    # Among numbers, `[1, 2]` is an interval and `5 apples` a number.
    if len(those(_NUMBERS)) > len(those(_JSON, _LABELS, _PROSE)):
        kinds |= {text: _NUMBERS for text in those(_JSON, _LABELS) if is_short(text) and has_number(text)}

    # chrF would give nearly full marks to the right words around a wrong result.
    worked = [text for text in those(_PROSE) if _CALCULATION.search(text) and has_number(text)]
    if _are_few(those(_PROSE)[len(worked) :], worked + those(_NUMBERS)):
        kinds |= dict.fromkeys(worked, _NUMBERS)
    if _are_one_sentence(those(_PROSE)):
        kinds |= dict.fromkeys(those(_PROSE), _LABELS)

    short, prose = those(_LABELS), those(_PROSE)
    phrases = list(filter(is_phrase, prose))
    if _are_few(prose, short) or (_are_few(prose[len(phrases) :], short + phrases) and _repeat(phrases)):
        kinds |= dict.fromkeys(phrases, _LABELS)
    elif _are_few(short, prose) or not (_repeat(short) or _are_terse(short)):
        kinds |= dict.fromkeys(short, _PROSE)

    # Among labels, `404` is a label.
    labels, numbers = those(_LABELS), those(_NUMBERS)
    if _are_few(numbers, labels) or (_repeat(numbers) and _repeat(labels) and not _are_few(labels, numbers)):
        kinds |= dict.fromkeys(filter(is_short, numbers), _LABELS)
    return [kinds.get(text) for text in texts]


def _own_kind(text: str) -> str:
    if has_marked_call(text):
        return _CALLS
    if is_json_document(text):
        return _JSON
    if is_number(text):
        return _NUMBERS
    return _LABELS if is_short(text) else _PROSE


def _are_few(some: Sequence[str], others: Sequence[str]) -> bool:
    return len(some) <= _SUBSTANTIAL * (len(some) + len(others))


def _repeat(texts: Sequence[str]) -> bool:
    """Return whether texts come from a small set, as labels do."""
    return 2 * len(set(map(normal_label, texts))) <= len(texts)


def _are_one_sentence(texts: Sequence[str]) -> bool:
    """Return whether texts are a few labels in one frame, as in "This review is positive."."""
    if len(distinct := list(set(texts))) < 2 or not _repeat(texts):
        return False
    frame = sum(len(os.path.commonprefix([text[::step] for text in distinct])) for step in (1, -1))
    return 2 * frame >= max(map(len, distinct))


def _are_terse(texts: Sequence[str]) -> bool:
    return _are_few([t for t in texts if count_words(t) > 2], [t for t in texts if count_words(t) <= 2])
