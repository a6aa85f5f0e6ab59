"""Printing scores and answers."""

from collections.abc import Mapping, Sequence

from hp_trainer.evaluation.answers import Line, Summary, worst_first
from hp_trainer.runtime.console import note, say

_WORST, _WIDTH = 3, 200


def print_scores(summary: Summary, heading: str) -> None:
    """Print each metric with its 95% interval, after the base model's if there is one."""

    def cell(value: float | None, low: float | None, high: float | None) -> str:
        return "no record has one" if value is None else f"{value:.3f} ({low:.2f} to {high:.2f})"

    with_base = any("base" in found for found in summary.values())
    rows = [["", "before", "after"]] if with_base else []
    for name, found in summary.items():
        before = [cell(found["base"], found["base_low"], found["base_high"])] if with_base else []
        rows.append([name, *before, cell(found["value"], found["low"], found["high"])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say(f"{heading}, with 95% intervals:")
    for row in rows:
        say("  " + "   ".join(map(str.ljust, row, widths)).rstrip())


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
        for key in (key for key in ("prompt", "reference", "answer") if line[key] is not None):
            text = " ".join(line[key].split())
            say(f"    {key:<10} {text[:_WIDTH]}{'...' * (len(text) > _WIDTH)}")


def note_cut_answers(lines: Sequence[Line], max_new_tokens: int) -> None:
    if cut := sum(line["finish_reason"] == "length" for line in lines):
        note(
            f"{cut} of {len(lines)} answers were cut off at generation.max_new_tokens={max_new_tokens}. "
            "Raise that if the references are so long; if not, the model has not learned to stop"
        )
