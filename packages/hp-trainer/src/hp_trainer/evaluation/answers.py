"""Scored answers: their files, and their summary."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hp_sampling import Completion, Scorer, ScoringError, mean_with_interval
from hp_trainer.checkpoint.durable import FORMAT_VERSION, read_versioned, write_atomically, write_versioned
from hp_trainer.errors import InputError, TrainingError
from hp_trainer.evaluation.questions import Question, columns_of

Line = dict[str, Any]  # one record's line in a file of answers
Summary = dict[str, dict[str, float | None]]  # each metric's `value`, `low` and `high`, and the base's

_EXAMPLES, _LONGEST_EXAMPLE = 12, 2000


def as_line(question: Question, completion: Completion) -> Line:
    return {
        "format_version": FORMAT_VERSION,
        "prompt": question.text,
        "reference": question.reference,
        "answer": completion.text,
        "scores": {},
        "finish_reason": completion.finish_reason,
        "record": str(question.record.origin),
        "messages": question.messages,
    }


def score_into(
    file: Path, scorer: Scorer, questions: Sequence[Question], completions: Sequence[Completion]
) -> list[Line]:
    """Score the answers and write them to `file`. They are written first, so that a failure loses none."""
    write_lines(file, lines := list(map(as_line, questions, completions)))
    columns = columns_of(questions, [c.text for c in completions], [c.token_ids for c in completions])
    try:
        scores = scorer(columns, [line["record"] for line in lines])
    except ScoringError as error:
        raise InputError(f"{error}\nThe answers are kept in {file}.") from error
    for index, line in enumerate(lines):
        line["scores"] = {name: values[index] for name, values in scores.items()}
    write_lines(file, lines)
    return lines


def write_lines(file: Path, lines: Sequence[Line]) -> None:
    text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, text.encode(errors="backslashreplace"))
    except OSError as error:
        raise TrainingError(
            f"{file} cannot be written ({error.strerror}).\nMake room, and try again."
        ) from None


def read_lines(file: Path) -> list[Line]:
    """Return the lines of a file that `score_into` wrote, or none if it is gone or damaged."""
    with suppress(OSError, ValueError):
        return [json.loads(line) for line in file.read_bytes().splitlines()]
    return []


def scores_of(lines: Sequence[Line], name: str) -> list[float]:
    """Return one function's scores, without the records for which it gave None."""
    return [score for line in lines if (score := line["scores"].get(name)) is not None]


def summarize(lines: Sequence[Line], base: Sequence[Line] = ()) -> Summary:
    summary: Summary = {name: {} for name in lines[0]["scores"]}
    for name, found in summary.items():
        for keys, some in ((("value", "low", "high"), lines), (("base", "base_low", "base_high"), base)):
            if some:
                scores = scores_of(some, name)
                found.update(zip(keys, mean_with_interval(scores) if scores else [None] * 3, strict=True))
    return summary


def worst_first(lines: Sequence[Line], signs: Mapping[str, int]) -> list[int]:
    """Return the lines' indices by their scores, where the first metric counts first."""

    def goodness(index: int) -> list[float]:
        scores = lines[index]["scores"]
        return [float("inf") if scores[name] is None else signs[name] * scores[name] for name in scores]

    return sorted(range(len(lines)), key=goodness)


def signs_of(scorer: Scorer) -> dict[str, int]:
    """Return 1 for each function whose higher scores are better, and -1 for one that says otherwise."""
    return {name: 1 if getattr(f, "greater_is_better", True) else -1 for name, f in scorer.functions.items()}


def read_summary(file: Path) -> dict[str, Any]:
    return read_versioned(file) if file.is_file() else {}


def write_summary(
    file: Path, step: int | None, lines: Sequence[Line], base: Sequence[Line], signs: Mapping[str, int]
) -> Summary:
    """Write what the report shows: the scores, and some answers from the worst to the best."""
    order, summary = worst_first(lines, signs), summarize(lines, base)
    last, count = len(order) - 1, min(_EXAMPLES, len(order))
    examples = [
        {
            key: lines[at][key] and lines[at][key][:_LONGEST_EXAMPLE]
            for key in ("prompt", "reference", "answer")
        }
        | {"base": base[at]["answer"][:_LONGEST_EXAMPLE] if base else None, "scores": lines[at]["scores"]}
        for at in (order[number * last // max(count - 1, 1)] for number in range(count))
    ]
    content = {
        "records": len(lines),
        "step": step,
        "scores": summary,
        "lower_is_better": [name for name in summary if signs[name] < 0],
        "cut_off": sum(line["finish_reason"] == "length" for line in lines),
        "examples": examples,
    }
    write_versioned(file, content)
    return summary
