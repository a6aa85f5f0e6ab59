"""The built-in scoring functions. Each gives 0 to 1, or None where a reference lacks what it compares.

A completion is a string or a list of turns. Reasoning in `<think>` tags is not scored, and an answer whose
reasoning never ends scores 0.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from hp_sampling.scoring.answers import Answer, Answers, References, Scores, is_unfinished, text_of
from hp_sampling.scoring.json_values import NOT_JSON, parse_fenced_json, parse_json, same_json
from hp_sampling.scoring.labels import normal_label
from hp_sampling.scoring.maths.matching import has_number, same_number
from hp_sampling.scoring.tool_calls import FoundCall, attempted_calls, find_tool_calls

Tools = Sequence[Mapping[str, Any]]  # a record's tool schemas

_CHRF_ORDER, _CHRF_BETA = 6, 2


def exact_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for an answer that equals its reference, after trimming white space."""
    return _compare(str.__eq__, completions, references)


def accuracy(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for the reference's label, whatever its letter case, closing punctuation or quotes."""
    return _compare(lambda one, other: normal_label(one) == normal_label(other), completions, references)


def json_valid(completions: Answers, **_: Any) -> Scores:
    """Score 1 for an answer that is JSON, with nothing around it."""
    return [float(parse_json(text_of(completion)) is not NOT_JSON) for completion in completions]


def json_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for an answer that equals its reference when both are parsed as JSON, also from a fence."""
    return _compare_json(same_json, completions, references)


def json_fields(completions: Answers, references: References, **_: Any) -> Scores:
    """Score the share of the reference's top-level fields that the answer has with an equal value."""
    return _compare_json(_share_of_fields, completions, references)


def number_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for an answer that is mathematically equal to its reference. A marked answer counts first."""
    without_calls = [text_of(completion).partition("<tool_call>")[0] for completion in completions]
    return _compare(same_number, without_calls, references, has_number)


def tool_call_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for an answer with the reference's calls in any order, or for text if that has none."""
    shares = _compare_calls(same_json, completions, references)
    return [share and float(share == 1) for share in shares]


def tool_name_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score 1 for an answer that calls the reference's functions, whatever the arguments."""
    shares = _compare_calls(lambda *_: 1, completions, references)
    return [share and float(share == 1) for share in shares]


def tool_arguments_match(completions: Answers, references: References, **_: Any) -> Scores:
    """Score the share of right arguments, averaged over the calls. Missing and extra ones are wrong."""
    return _compare_calls(partial(_share_of_fields, extras_count=True), completions, references)


def tool_call_valid(
    completions: Answers,
    references: References | None = None,
    tool_schemas: Sequence[Tools | None] | None = None,
    **_: Any,
) -> Scores:
    """Score 1 for calls that all parse, and that name the record's tools with their required arguments.

    An answer without a call scores 1 only if it is text, and so is its reference.
    """

    def valid(completion: Answer, reference: Answer | None, schemas: Tools | None) -> bool:
        answer, wanted = text_of(completion), text_of(reference or "")
        if is_unfinished(answer, wanted):
            return False
        if calls := attempted_calls(answer):
            return all(call and _fits(call, schemas) for call in calls)
        return bool(answer and wanted and not attempted_calls(wanted))

    nothing = [None] * len(completions)
    records = zip(completions, references or nothing, tool_schemas or nothing, strict=True)
    return [float(valid(*record)) for record in records]


def chrf(completions: Answers, references: References, **_: Any) -> Scores:
    """Score the F-score of character n-grams up to 6, without white space, with recall weighted twice."""
    return _compare(_chrf, completions, references)


# Each needs only `completions` and `references`, and gives None where it cannot judge the reference.
BUILT_IN: dict[str, Callable[..., Scores]] = {
    function.__name__: function
    for function in (
        exact_match,
        accuracy,
        json_valid,
        json_match,
        json_fields,
        number_match,
        tool_call_match,
        tool_name_match,
        tool_arguments_match,
        tool_call_valid,
        chrf,
    )
}


def can_score(name: str, reference: Answer | None) -> bool:
    """Return whether the built-in function of this name gives a score, and not None, with this reference."""
    return BUILT_IN[name](completions=[""], references=[reference]) != [None]


def _compare(
    score: Callable[[str, str], float],
    completions: Answers,
    references: References,
    judges: Callable[[str], bool] = lambda _: True,
) -> Scores:
    def compare(completion: Answer, reference: Answer | None) -> float | None:
        if reference is None or not judges(wanted := text_of(reference)):
            return None
        answer = text_of(completion)
        if is_unfinished(answer, wanted) or (wanted and not answer):
            return 0.0
        return float(score(answer, wanted))

    return [compare(*pair) for pair in zip(completions, references, strict=True)]


def _compare_json(score: Callable[[Any, Any], float], completions: Answers, references: References) -> Scores:
    return _compare(
        lambda answer, reference: score(parse_fenced_json(answer), parse_fenced_json(reference)),
        completions,
        references,
        lambda reference: parse_fenced_json(reference) is not NOT_JSON,
    )


def _compare_calls(
    score: Callable[[Any, Any], float], completions: Answers, references: References
) -> Scores:
    """Pair calls of one name, the best first, and average the `score` of their arguments over all calls."""

    def paired(answer: str, reference: str) -> float:
        made, wanted = attempted_calls(answer), find_tool_calls(reference)
        if not wanted:
            return bool(answer) and not made
        pairs = [
            (score(call[1], arguments), one, other)
            for one, call in enumerate(made)
            for other, (name, arguments) in enumerate(wanted)
            if call and call[0] == name
        ]
        taken: dict[int, float] = {}
        answered = set()
        for value, one, other in sorted(pairs, key=lambda pair: -pair[0]):
            if one not in taken and other not in answered:
                taken[one] = value
                answered.add(other)
        return sum(taken.values()) / max(len(made), len(wanted))

    # A call that cannot be read in the reference must not pass for "no call".
    return _compare(paired, completions, references, lambda reference: all(attempted_calls(reference)))


def _share_of_fields(answer: Any, reference: Any, *, extras_count: bool = False) -> float:
    """Return the share of equal fields, among the reference's or with `extras_count` among those of both."""
    if not (isinstance(answer, dict) and isinstance(reference, dict) and reference):
        return same_json(answer, reference)
    equal = sum(key in answer and same_json(answer[key], value) for key, value in reference.items())
    return equal / len(answer | reference if extras_count else reference)


def _fits(call: FoundCall, schemas: Tools | None) -> bool:
    name, arguments = call
    if not isinstance(arguments, dict):
        return False
    functions = (schema.get("function", schema) for schema in schemas or ())
    return not schemas or any(
        function.get("name") == name and all(key in arguments for key in _required(function))
        for function in functions
    )


def _required(function: Mapping[str, Any]) -> list[str]:
    parameters = function.get("parameters")
    required = parameters.get("required") if isinstance(parameters, Mapping) else None
    return required if isinstance(required, list) else []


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
