"""Scored answers: their files, and their summary."""

import base64
import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hp_base import InputError, TrainingError, write_atomically
from hp_eval.classes import by_label
from hp_eval.episodes import Episode
from hp_eval.prompt_format import MediaPrompt
from hp_eval.questions import Question
from hp_sampling import Completion, Reply, Scorer, macro_f1, mean_with_interval

Line = dict[str, Any]  # one record's line in a file of answers
Summary = dict[str, dict[str, float | None]]  # each metric's `value`, `low` and `high`, and the base's

_EXAMPLES, _LONGEST_EXAMPLE = 12, 2000
_THUMBNAILS, _THUMBNAIL_SIZE = 4, (320, 320)  # of each example


def as_line(question: Question, completion: Completion, reply: Reply) -> Line:
    optional = {
        "reasoning": reply.reasoning,
        "raw_answer": completion.text if completion.text != reply.text else "",
    }
    return {
        "format_version": 1,
        "prompt": question.text,
        "reference": question.reference,
        "answer": reply.text,
        "scores": {},
        "finish_reason": completion.finish_reason,
        **{key: text for key, text in optional.items() if text},
        "record": question.place,
        "messages": question.messages,
        **({"episode": [*completion.prompt, *completion.turns]} if isinstance(completion, Episode) else {}),
    }


def write_lines(file: Path, lines: Sequence[Line], mode: int) -> None:
    text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, text.encode(errors="backslashreplace"), mode)
    except OSError as error:
        raise TrainingError(
            f"{file} cannot be written ({error.strerror}).\nMake room, and try again."
        ) from None


def read_lines(file: Path) -> list[Line]:
    """Return the lines of a file of scored answers, or none if it is gone or damaged."""
    with suppress(OSError, ValueError):
        return [json.loads(line) for line in file.read_bytes().splitlines()]
    return []


def scores_of(lines: Sequence[Line], name: str) -> list[float]:
    """Return one function's scores, without the records for which it gave None."""
    return [score for line in lines if (score := line["scores"].get(name)) is not None]


def summarize(lines: Sequence[Line], base: Sequence[Line] = ()) -> Summary:
    """Return each function's mean with its interval. Beside `accuracy` stands the labels' macro F1."""
    summary: Summary = {}
    for function in lines[0]["scores"]:
        for name in [function, "macro_f1"] if function == "accuracy" else [function]:
            found = summary.setdefault(name, {})
            for keys, some in ((("value", "low", "high"), lines), (("base", "base_low", "base_high"), base)):
                found.update(zip(keys, _estimate(some, function, name), strict=True) if some else ())
            found["records"] = len(scores_of(lines, function))
    return summary


def _estimate(lines: Sequence[Line], function: str, name: str) -> Sequence[float | None]:
    if not (scored := [line for line in lines if line["scores"].get(function) is not None]):
        return [None] * 3
    if name == function:
        return mean_with_interval(scores_of(scored, name))
    return macro_f1([line["answer"] for line in scored], [line["reference"] or "" for line in scored])


def changes(lines: Sequence[Line], base: Sequence[Line], signs: Mapping[str, int]) -> dict[str, int | None]:
    """Return how many answers training fixed and broke, by the first metric, if that is right or wrong."""
    name = first_metric(lines)
    values = {*scores_of(lines, name), *scores_of(base, name)}
    is_binary = name != "chrf" and values <= {0, 1}
    fixed, broken = paired(lines, base, signs) if is_binary else (None, None)
    return {"fixed": fixed, "broken": broken}


def first_metric(lines: Sequence[Line]) -> str:
    return next((name for name in lines[0]["scores"] if scores_of(lines, name)), "")


def paired(
    lines: Sequence[Line], base: Sequence[Line], signs: Mapping[str, int]
) -> tuple[int, int] | tuple[None, None]:
    """Return how many answers the first metric scores better than the base's, and how many worse."""
    if not (base and (name := first_metric(lines))):
        return None, None
    pairs = ((old["scores"].get(name), new["scores"].get(name)) for old, new in zip(base, lines, strict=True))
    gains = [signs[name] * (new - old) for old, new in pairs if None not in (old, new)]
    return sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)


def worst_first(lines: Sequence[Line], signs: Mapping[str, int]) -> list[int]:
    """Return the lines' indices by their scores, where the first metric counts first."""

    def goodness(index: int) -> list[float]:
        scores = lines[index]["scores"]
        return [signs[name] * score for name, score in scores.items() if score is not None] or [float("inf")]

    return sorted(range(len(lines)), key=goodness)


def signs_of(scorer: Scorer) -> dict[str, int]:
    """Return 1 for each function whose higher scores are better, and -1 for one that says otherwise."""
    return {name: 1 if getattr(f, "greater_is_better", True) else -1 for name, f in scorer.functions.items()}


def outcome(
    lines: Sequence[Line],
    base: Sequence[Line],
    signs: Mapping[str, int],
    held_out: bool | None,
    trained_on: int,
) -> dict[str, Any]:
    """Return the scores, and what they were measured on."""
    return {
        "records": len(lines),
        "scores": summarize(lines, base),
        "held_out": held_out,
        "trained_on": trained_on,
        **changes(lines, base, signs),
        "cut_off": sum(line["finish_reason"] == "length" for line in lines),
        **by_label(lines),
    }


def for_report(
    step: int | None,
    lines: Sequence[Line],
    base: Sequence[Line],
    signs: Mapping[str, int],
    questions: Sequence[Question] = (),
) -> dict[str, Any]:
    """Return what the report shows beside the `outcome`: some answers, from the worst to the best."""
    order, asked = worst_first(lines, signs), {one.place: one for one in questions}
    last, count = len(order) - 1, min(_EXAMPLES, len(order))
    examples = [
        {key: lines[at][key] and lines[at][key][:_LONGEST_EXAMPLE] for key in ("prompt", "reference")}
        | {"answer": shown(lines[at], _LONGEST_EXAMPLE), "scores": lines[at]["scores"]}
        | {"base": shown(base[at], _LONGEST_EXAMPLE) if base else None}
        | _thumbnails(asked.get(lines[at].get("record", "")))
        for at in (order[number * last // max(count - 1, 1)] for number in range(count))
    ]
    better, worse = paired(lines, base, signs)
    return {
        "step": step,
        "better": better,
        "worse": worse,
        "lower_is_better": [name for name in signs if signs[name] < 0],
        "commonest_share": {name: _commonest_share(lines, name) for name in signs},
        "examples": examples,
    }


def image_files(questions: Sequence[Question]) -> list[str]:
    """Return the files that `for_report` may show small copies of, beside the records' own."""
    prompts = (one.prompt for one in questions if isinstance(one.prompt, MediaPrompt))
    return [medium.path for prompt in prompts for medium in prompt.media if medium.path]


def _thumbnails(question: Question | None) -> dict[str, list[str]]:
    """Return a question's first images as small JPEG files in base64, if it has any that can be read."""
    found = []
    with suppress(InputError):
        for image in question.images()[:_THUMBNAILS] if question else ():
            image.thumbnail(_THUMBNAIL_SIZE)
            image.save(file := io.BytesIO(), "JPEG")
            found.append(base64.b64encode(file.getvalue()).decode())
    return {"images": found} if found else {}


def _commonest_share(lines: Sequence[Line], name: str) -> float:
    """Return the share of a function's records that one constant answer would get right."""
    counts = Counter(line["reference"] for line in lines if line["scores"].get(name) is not None)
    return max(counts.values(), default=0) / max(counts.total(), 1)


def shown(line: Line, width: int) -> str:
    """Return the start of an answer for people to read, with a mark if it is not whole."""
    mark = {"length": " [cut off]", "refused": " [refused]"}.get(line["finish_reason"], "")
    if line.get("reasoning") and not line["answer"]:
        return f"[only reasoning]{mark}"
    return f"{line['answer'][:width]}{'...' if len(line['answer']) > width else ''}{mark}"
