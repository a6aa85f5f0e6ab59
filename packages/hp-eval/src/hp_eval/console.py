"""Printing scores and answers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from hp_base import note, say
from hp_eval.answers import Line, Summary, shown, worst_first
from hp_eval.evaluation_set import FREE_ACCURACY

_WORST, _WIDTH = 3, 200


def score_table(summary: Summary, heading: str) -> str:
    """Return each metric with its 95% interval, after the base model's if there is one."""

    def cell(value: float | None, low: float | None, high: float | None) -> str:
        return "no record has one" if value is None else f"{value:.3f} ({low:.2f} to {high:.2f})"

    with_base = any("base" in found for found in summary.values())
    counts = {name: found.get("records") for name, found in summary.items()}
    rows = [["", "before", "after", ""]] if with_base else []
    for name, found in summary.items():
        before = [cell(found["base"], found["base_low"], found["base_high"])] if with_base else []
        count = f"on {counts[name]:,}" if counts[name] and len(set(counts.values())) > 1 else ""
        rows.append([name, *before, cell(found["value"], found["low"], found["high"]), count])
    free = f"\n{FREE_ACCURACY} is without hp's choice among the labels, as on another server."
    return f"{heading}, with 95% intervals:\n{aligned(rows)}{free if FREE_ACCURACY in summary else ''}"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Return rows of cells as an indented table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def print_labels(found: Mapping[str, Any]) -> None:
    """Print what an `outcome` says of each label, if it has any."""
    if "recall" not in found:
        return
    recall = [
        [name, f"{one['value']:.2f}", f"of {one['records']:,}"] for name, one in found["recall"].items()
    ]
    say(f"\nEach label's recall, the lowest first:\n{aligned(recall)}")
    if wrong := [
        [f"{one['records']:,}", one["reference"], f"as {one['answer']}"] for one in found["confusions"]
    ]:
        say(f"\nThe commonest confusions:\n{aligned(wrong)}")
    say(f"\nThe confidence is off by {found['calibration_error']:.3f} (the expected calibration error).")


def print_worst(lines: Sequence[Line], signs: Mapping[str, int]) -> None:
    """Print the answers with the lowest scores, unless all have full marks."""
    imperfect = (
        lines[at] for at in worst_first(lines, signs) if set(lines[at]["scores"].values()) - {1, None}
    )
    for number, line in zip(range(_WORST), imperfect, strict=False):
        say("\nThe worst answers:" if not number else "")
        scores = ", ".join(
            f"{name} {score:.3g}" for name, score in line["scores"].items() if score is not None
        )
        say(f"  {line['record']}: {scores}")
        for key in (key for key in ("prompt", "reference") if line[key] is not None):
            text = " ".join(line[key].split())
            say(f"    {key:<10} {text[:_WIDTH]}{'...' if len(text) > _WIDTH else ''}")
        say(f"    {'answer':<10} {' '.join(shown(line, _WIDTH).split())}")


def note_missing_answers(who: str, lines: Sequence[Line], limit: int, *, chosen: bool) -> None:
    """Count the answers that are cut off, refused or empty. `chosen` says that hp chose the token limit."""
    reasons, total = Counter(line["finish_reason"] for line in lines), len(lines)
    if reasons["length"]:
        cause = (
            "That is over twice the longest reference, so it has not learned to stop, or it reasons at length"
            if chosen
            else "Raise that if right answers are so long; if not, it has not learned to stop"
        )
        note(
            f"{reasons['length']} of {total} answers of {who} were cut off at "
            f"generation.max_new_tokens={limit}. {cause}"
        )
    if reasons["refused"]:
        note(f"{who} refused {reasons['refused']} of {total} questions, which count as wrong")
    if empty := sum(line["finish_reason"] == "stop" and not line["answer"].strip() for line in lines):
        note(f"{empty} of {total} answers of {who} are empty, or hold only reasoning")
