"""The built-in scoring functions. Each gives 0 to 1, or None where a reference lacks what it compares.

A completion is a string or a list of turns. Reasoning that ends with `</think>` is not scored.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from statistics import fmean
from typing import Any

from hp_sampling.scoring.tool_calls import find_tool_calls

Answer = str | Sequence[Mapping[str, Any]]
Answers = Sequence[Answer]
References = Sequence[Answer | None]
Scores = list[float | None]

# A hyphen after a word or a number is no sign, and commas group digits in threes.
_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_FINAL_NUMBER = re.compile(rf"(?:\A|####|\\boxed\{{|(?i:answer)(?: is)?:?)\s*\$?{_NUMBER.pattern}[}}$.%]*\Z")
_NOT_JSON = object()
_CHRF_ORDER, _CHRF_BETA = 6, 2
_MOST_WORDS_IN_A_LABEL, _MOST_OF_THEM = 5, 0.8


def exact_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for an answer that equals its reference, after trimming white space."""
    return _compare(str.__eq__, completions, references)


def json_valid(completions: Answers, **_: Any) -> Scores:
    """Score 1 for an answer that is JSON, with nothing around it."""
    return [float(_parsed(_text(completion)) is not _NOT_JSON) for completion in completions]


def json_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for an answer that equals its reference when both are parsed as JSON."""
    return _compare_json(_same, completions, references)


def json_fields(completions: Answers, references: References, **_: Any) -> Scores:
    """Score the share of the reference's top-level fields that the answer has with an equal value."""

    def share(answer: Any, reference: Any) -> float:
        if not (isinstance(answer, dict) and isinstance(reference, dict) and reference):
            return _same(answer, reference)
        return fmean(key in answer and _same(answer[key], value) for key, value in reference.items())

    return _compare_json(share, completions, references)


def number_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for an answer whose last number equals the reference's last number."""

    def equal(answer: str, reference: str) -> bool | None:
        return None if (wanted := _last_number(reference)) is None else _last_number(answer) == wanted

    return _compare(equal, completions, references)


def tool_call_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for an answer with the reference's calls in any order, or without calls if that has none."""

    def equal(answer: str, reference: str) -> bool:
        made, wanted = (Counter(_canonical(list(c)) for c in find_tool_calls(t)) for t in (answer, reference))
        return made == wanted

    return _compare(equal, completions, references)


def chrf(completions: Answers, references: References, **_: Any) -> Scores:
    """Score the F-score of character n-grams up to 6, without white space, with recall weighted twice."""
    return _compare(_chrf, completions, references)


BUILT_IN: dict[str, Callable[..., Scores]] = {
    function.__name__: function
    for function in (exact_match, json_valid, json_match, json_fields, number_match, tool_call_match, chrf)
}


def suitable_metrics(references: Sequence[Answer]) -> tuple[str, list[str]]:
    """Return the kind of most references, in words, and the names of the built-in functions that suit it."""
    texts = [_text(reference) for reference in references]

    def most(holds: Callable[[str], object]) -> bool:
        return sum(bool(holds(text)) for text in texts) >= _MOST_OF_THEM * len(texts)

    calls = sum(bool(find_tool_calls(text)) for text in texts)
    if calls:
        return "tool calls", ["tool_call_match"] if calls == len(texts) else ["tool_call_match", "chrf"]
    if most(lambda text: isinstance(_parsed(text), dict | list)):
        return "JSON", ["json_match", "json_fields", "json_valid"]
    if most(_FINAL_NUMBER.search):
        return "numbers", ["number_match"]
    if most(lambda text: len(text.split()) <= _MOST_WORDS_IN_A_LABEL and len(text) <= 40):
        return "short labels", ["exact_match"]
    return "prose", ["chrf"]


def _text(answer: Answer) -> str:
    if not isinstance(answer, str):
        calls = (json.dumps(call) for call in answer[-1].get("tool_calls") or ())
        answer = "\n".join([answer[-1].get("content") or "", *calls])
    return answer.rpartition("</think>")[2].strip()


def _compare(
    score: Callable[[str, str], float | None], completions: Answers, references: References
) -> Scores:
    pairs = zip(completions, references, strict=True)
    scores = (None if wanted is None else score(_text(given), _text(wanted)) for given, wanted in pairs)
    return [None if one is None else float(one) for one in scores]


def _compare_json(score: Callable[[Any, Any], float], completions: Answers, references: References) -> Scores:
    def parsed(answer: str, reference: str) -> float | None:
        if (wanted := _parsed(reference)) is _NOT_JSON:
            return None
        return 0 if (given := _parsed(answer)) is _NOT_JSON else score(given, wanted)

    return _compare(parsed, completions, references)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity, which are not JSON.
    except (ValueError, RecursionError):
        return _NOT_JSON


def _same(first: Any, second: Any) -> bool:
    return _canonical(first) == _canonical(second)


def _canonical(value: Any) -> object:
    """Return a hashable form in which 1 equals 1.0 and, unlike in Python, not true."""
    if isinstance(value, dict):
        return frozenset((key, _canonical(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_canonical, value))
    return str(value).encode() if isinstance(value, bool) else value


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-").replace("-$", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _chrf(answer: str, reference: str) -> float:
    texts, precisions, recalls = ["".join(text.split()) for text in (answer, reference)], [], []
    for order in range(1, min(_CHRF_ORDER, *map(len, texts)) + 1):
        given, wanted = (Counter(t[at : at + order] for at in range(len(t) - order + 1)) for t in texts)
        common = (given & wanted).total()
        precisions.append(common / given.total())
        recalls.append(common / wanted.total())
    if not any(precisions):
        return float(not any(texts))
    precision, recall, weight = fmean(precisions), fmean(recalls), _CHRF_BETA**2
    return (1 + weight) * precision * recall / (weight * precision + recall)
