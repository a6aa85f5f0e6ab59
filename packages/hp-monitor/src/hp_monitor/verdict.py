"""Says in plain words whether a run worked, and what to try if it did not."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, Literal, NamedTuple

_CLEAR_CHANGE = 0.05  # of a loss, relative to its value
_RIGHT_OR_WRONG = ("exact_match", "json_match", "number_match", "tool_call_match")
_TRAIN_MORE = "Train longer with training.epochs, raise optimizer.lr, or add records."


class Finding(NamedTuple):
    """A headline, and a few sentences on the evidence and the fix."""

    kind: Literal["good", "open", "bad"]
    headline: str
    detail: str


def findings(
    losses: Mapping[int, float], held_out: Mapping[int, float], scores: Mapping[str, Any]
) -> list[Finding]:
    """Judge a run by its training and evaluation losses by step, and its scores.json, which may be empty."""
    if not losses:
        return []
    if not all(math.isfinite(list(curve.values())[-1]) for curve in (losses, held_out) if curve):
        return [Finding("bad", "It diverged.", "The loss is no longer finite. Lower optimizer.lr.")]
    losses, held_out = ({s: v for s, v in curve.items() if math.isfinite(v)} for curve in (losses, held_out))
    by_loss = list(_judge_losses(losses, held_out))
    if scores:
        return [*_judge_scores(scores), *(finding for finding in by_loss if finding.kind == "bad")]
    more = "" if held_out else " with --data and records that it never saw"
    detail = (
        f"A low loss does not show that the answers are right. To score them, run eval on this folder{more}."
    )
    return [*by_loss, Finding("open", "Its answers have not been scored.", detail)]


def reward_findings(
    rewards: Mapping[int, float],
    held_out: Mapping[int, float],
    equal: Mapping[int, float],
    cut_off: Mapping[int, float],
) -> list[Finding]:
    """Judge a run by its rewards, and its shares of equal groups and of cut-off answers, each by step."""
    first, last = _ends(held_out if len(held_out) > 1 else rewards)
    change = f"The {'held-out' if len(held_out) > 1 else 'mean'} reward went from {first:.3g} to {last:.3g}."
    clear = abs(last - first) > _CLEAR_CHANGE * max(abs(first), abs(last))
    if clear and last > first:
        found = [
            Finding("good", "The reward rose.", f"{change} Read some answers, to see that it was earned.")
        ]
    elif clear:
        found = [Finding("bad", "The reward fell.", f"{change} Lower optimizer.lr.")]
    else:
        found = [Finding("bad", "It learned too little.", f"{change} {_TRAIN_MORE}")]
    if equal and (share := fmean(equal.values())) >= 0.9:
        detail = f"In {share:.0%} of the groups they were, so those taught nothing. Give partial credit."
        found.append(Finding("bad", "Nearly all groups had equal rewards.", detail))
    if cut_off and (share := _ends(cut_off)[1]) > 0.5:
        detail = f"At the end, {share:.0%} were. Raise generation.max_new_tokens, or ask for shorter answers."
        found.append(Finding("bad", "Most completions were cut off.", detail))
    return found


def _ends(curve: Mapping[int, float]) -> tuple[float, float]:
    """Return the means of a curve's first and last tenth."""
    values = list(curve.values())
    some = max(len(values) // 10, 1)
    return fmean(values[:some]), fmean(values[-some:])


def _judge_losses(losses: Mapping[int, float], held_out: Mapping[int, float]) -> Iterator[Finding]:
    first, last = _ends(losses)
    if len(held_out) < 2:
        if len(losses) > 1 and last > (1 - _CLEAR_CHANGE) * first:
            detail = f"The training loss went from {first:.3g} to {last:.3g}. {_TRAIN_MORE}"
            yield Finding("bad", "It learned too little.", detail)
        return
    (_, before), *_, (end, after) = held_out.items()
    best = min(held_out, key=held_out.__getitem__)
    change = f"The evaluation loss went from {before:.3g} to {after:.3g}"
    if after > (1 + _CLEAR_CHANGE) * held_out[best] and last < first:
        fix = "Set checkpoint.export=best or training.early_stopping_patience, train for fewer epochs"
        yield Finding(
            "bad",
            "It overfitted.",
            f"The evaluation loss was lowest at step {best}, with {held_out[best]:.3g}, and rose to "
            f"{after:.3g} by step {end} while the training loss fell. "
            f"{fix if best else 'Lower optimizer.lr'}, or add records.",
        )
    elif after > (1 + _CLEAR_CHANGE) * before:
        yield Finding("bad", "It got worse.", f"{change}. Lower optimizer.lr.")
    elif after > (1 - _CLEAR_CHANGE) * before:
        yield Finding("bad", "It learned too little.", f"{change}. {_TRAIN_MORE}")
    else:
        yield Finding("good", "The loss fell on records that it never saw.", f"{change}.")


def _judge_scores(summary: Mapping[str, Any]) -> Iterator[Finding]:
    """The first metric decides. A change is clear if each score lies outside the other's interval."""
    scored = [(name, found) for name, found in summary["scores"].items() if found["value"] is not None]
    if not scored:
        return
    name, found = scored[0]
    value, base, records = found["value"], found.get("base"), f"on {summary['records']:,} held-out records"
    said = (
        f"{name} is {value:.2f} {records}."
        if base is None
        else f"{name} went from {base:.2f} to {value:.2f} {records}."
    )
    clear = base is not None and not (
        found["low"] <= base <= found["high"] or found["base_low"] <= value <= found["base_high"]
    )
    better = base is not None and (value < base if name in summary["lower_is_better"] else value > base)
    if clear and not better:
        yield Finding(
            "bad", "Its answers got worse.", f"{said} Lower optimizer.lr, and check what data shows."
        )
    elif name in _RIGHT_OR_WRONG and value < 0.5:
        headline = (
            "Its answers improved, but most are still wrong."
            if clear
            else "It learned too little: most answers are wrong."
        )
        yield Finding("open" if clear else "bad", headline, f"{said} {_TRAIN_MORE}")
    elif clear:
        yield Finding("good", "It worked.", said)
    elif base is None:
        yield Finding("open", "There is no score from before training to compare with.", said)
    elif name in _RIGHT_OR_WRONG and base == value == 1:
        yield Finding("open", "Its answers were all right already.", f"{said} Hold harder records out.")
    else:
        detail = f"{said} That is within chance for so few. Hold more records out, or train longer."
        yield Finding("open", "Its answers are not clearly better.", detail)
    if summary["cut_off"] > summary["records"] / 10:
        yield Finding(
            "bad",
            f"{summary['cut_off']:,} answers were cut off.",
            "Raise generation.max_new_tokens if the references are so long; else it has not learned to stop.",
        )
