"""Says in plain words whether a run worked, and what to try if it did not.

The first finding decides. Any further ones add to it, and never advise against it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from hp_base import counted
from hp_monitor.sinks import Metrics, curves_of

Curve = Mapping[int, float]  # by step
Summary = Mapping[str, Any]  # a run's scores.json, or nothing

_CLEAR_CHANGE = 0.05  # of a loss or a reward, relative to its value
CHANCE = 0.05
_EQUAL_TO_THE_REFERENCE = ("accuracy", "exact_match", "json_match", "number_match", "tool_call_match")
_RIGHT_OR_WRONG = (
    *_EQUAL_TO_THE_REFERENCE,
    *("json_valid", "tool_name_match", "tool_arguments_match", "tool_call_valid"),
)
_TRAIN_MORE = "Train longer with training.epochs, raise optimizer.lr, or add records."
_TOO_LITTLE = "It learned too little."
_SCORE_UNSEEN = "Run eval on this folder with --data and records that it never saw."
_MORE_EVIDENCE = "Score more records: run eval with --data and new ones, or raise data.eval_fraction."
_TRY_IT = "Read some of its answers, or try it with chat."
_DEVIATION = "training/reward_std/"


class Finding(NamedTuple):
    """A headline, and a few sentences on the evidence and the fix."""

    kind: Literal["good", "open", "bad"]
    headline: str
    evidence: str
    advice: str = ""

    @property
    def detail(self) -> str:
        return f"{self.evidence} {self.advice}".strip()


class Verdict(NamedTuple):
    """A run's findings, the scores that they rest on, and the one next step. `str` gives it as text."""

    findings: Sequence[Finding]
    scores: Summary
    next_step: str

    @classmethod
    def of(cls, found: Sequence[Finding], scores: Summary) -> "Verdict":
        """The first advice among the findings becomes the next step. A further fault keeps its fix."""
        next_step = next((one.advice for one in found if one.advice), _TRY_IT)
        kept = (
            one if one.kind == "bad" and one.advice != next_step else one._replace(advice="") for one in found
        )
        return cls(list(kept), scores, next_step)

    def __str__(self) -> str:
        lines = (f"{one.headline} {one.detail}".strip() for one in self.findings)
        return "\n".join([*lines, f"Next: {self.next_step}"])


def findings(losses: Curve, held_out: Curve, scores: Summary, step: int | None) -> list[Finding]:
    """Judge a run at `step`, or at its end, by its training and evaluation losses and by its scores."""
    if not losses:
        return []
    if not all(math.isfinite(list(curve.values())[-1]) for curve in (losses, held_out) if curve):
        return [Finding("bad", "It diverged.", "The loss is no longer finite.", "Lower optimizer.lr.")]
    by_loss = _judge_losses(_up_to(step, losses), _up_to(step, held_out))
    if not (by_scores := _judge_scores(scores)):
        evidence = "A low loss does not show that the answers are right."
        advice = "To score its answers, run eval on this folder." if held_out else _SCORE_UNSEEN
        by_scores = Finding("open", "Its answers have not been scored.", evidence, advice)
    elif scores.get("held_out") is not False:
        return [_joined(by_scores, by_loss), *_cut_off(scores)]
    return [*filter(None, [by_loss]), by_scores, *_cut_off(scores)]


def reward_findings(steps: Mapping[int, Metrics], scores: Summary, step: int | None) -> list[Finding]:
    """Judge a run that learns from rewards, by its metrics and its scores."""
    curves = curves_of(steps)
    verdict, further = _judge_rewards(curves, scores, step), []
    if (by_scores := _judge_scores(scores)) and not _is_held_out(scores):
        further.append(by_scores)
    if constant := _constant_rewards(steps):
        if verdict.kind != "bad":
            headline = f"{verdict.headline.removesuffix('.')}, though {' and '.join(constant)} never varied."
            verdict = verdict._replace(kind="open", headline=headline)
        advice = "Check the function on some answers, give partial credit, or fine-tune first."
        further += [
            Finding("bad", f"The reward {name} never varied.", f"It {how}, so it taught nothing.", advice)
            for name, how in constant.items()
        ]
    if (equal := curves.get("training/equal_reward_groups")) and (share := fmean(equal.values())) >= 0.9:
        evidence = f"In {share:.0%} of the groups they were, so those taught nothing."
        further.append(
            Finding("bad", "Nearly all groups had equal rewards.", evidence, "Give partial credit.")
        )
        # More of the same would teach nothing either.
        verdict = verdict._replace(advice="") if verdict.advice == _TRAIN_MORE else verdict
    if (cut_off := curves.get("training/cut_off_completions")) and (share := _ends(cut_off)[1]) > 0.5:
        limits = "grpo.max_turns, data.max_seq_len or " if "training/turns" in curves else ""
        advice = f"Raise {limits}generation.max_new_tokens, or ask for shorter answers."
        further.append(
            Finding("bad", "Most completions were cut off.", f"At the end, {share:.0%} were.", advice)
        )
    return [verdict, *further]


def ranking_findings(steps: Mapping[int, Metrics], step: int | None, *, held_out: bool) -> list[Finding]:
    """Judge a reward model by its last evaluation up to `step`, or else by its losses."""
    curves = curves_of(steps)
    losses, evaluations = (
        _up_to(step, curves.get(f"{kind}/total_loss", {})) for kind in ("training", "eval")
    )
    if not (held_out and (last := max(evaluations, default=0))):
        unjudged = Finding("open", "Its ranking has not been scored on other pairs.", "", _SCORE_UNSEEN)
        return [*filter(None, [_judge_losses(losses, {})]), unjudged]
    return [judge_ranking({name.removeprefix("eval/"): value for name, value in steps[last].items()})]


def judge_ranking(scores: Metrics) -> Finding:
    """Judge a reward model against the rule that goes by the answers' lengths, on the same pairs."""
    better, worse = int(scores["better_than_length"]), int(scores["worse_than_length"])
    said = (
        f"It ranks {scores['reward_accuracy']:.0%} of the evaluation pairs right, and the answers' length "
        f"alone {scores['length_accuracy']:.0%}. It is right on {better:,} that the length gets wrong, and "
        f"wrong on {worse:,} that it gets right ({sign_test_in_words(better, worse)})."
    )
    if better > worse and sign_test(better, worse) < CHANCE:
        return Finding("good", "It worked.", said, "Use it as the scoring function model:FOLDER.")
    if scores["reward_accuracy"] <= 0.5:
        return Finding("bad", "It ranks no better than chance.", said, _TRAIN_MORE)
    advice = "Add pairs, above all ones of about equal length."
    return Finding("open", "It is not clearly better than the answers' length.", said, advice)


def _constant_rewards(steps: Mapping[int, Metrics]) -> dict[str, str]:
    """Return the reward functions that differed within no group, each with a phrase on what it did."""
    curves, found = curves_of(steps), {}
    for name in (key.removeprefix(_DEVIATION) for key in curves if key.startswith(_DEVIATION)):
        # A run that began without this metric may have varied before.
        deviations = curves[_DEVIATION + name]
        if len(deviations) == len(curves["training/completion_length"]) and not any(deviations.values()):
            means = list(curves.get(f"training/reward/{name}", {}).values())
            found[name] = (
                f"was equal within every group, with a mean of {fmean(means):.3g}"
                if means
                else "scored no completion"
            )
    return found


def sign_test(fixed: int, broken: int) -> float:
    """Return the chance of a split as uneven as this, if a changed answer were as likely to go either way."""
    count, ways, total = fixed + broken, 1, 0
    for taken in range(min(fixed, broken) + 1):
        total, ways = total + ways, ways * (count - taken) // (taken + 1)
    return min(2 * total / (1 << count), 1.0)


def sign_test_in_words(fixed: int, broken: int) -> str:
    chance = sign_test(fixed, broken)
    return "paired sign test: " + ("p < 0.001" if chance < 0.001 else f"p = {chance:.3f}")


def _is_held_out(scores: Summary) -> bool:
    """Whether training is known to have seen none of the scored records. Older files do not say."""
    return bool(scores) and scores.get("held_out", True) is True


def _up_to(last: int | None, curve: Curve) -> Curve:
    return {step: value for step, value in curve.items() if step <= (last or step) and math.isfinite(value)}


def _ends(curve: Curve) -> tuple[float, float]:
    """Return the means of a curve's first and last tenth."""
    values = list(curve.values())
    some = max(len(values) // 10, 1)
    return fmean(values[:some]), fmean(values[-some:])


def _joined(by_scores: Finding, by_loss: Finding | None) -> Finding:
    """Join two findings. The scores decide, unless they are poor and a rising evaluation loss tells why."""
    if not by_loss or by_loss.kind == "good" or by_loss.headline == _TOO_LITTLE:
        return by_scores
    decisive = by_scores if by_scores.kind == "good" else by_loss
    return decisive._replace(evidence=f"{by_scores.evidence} {by_loss.evidence}")


def _judge_losses(losses: Curve, held_out: Curve) -> Finding | None:
    if not losses:
        return None
    first, last = _ends(losses)
    if len(held_out) < 2:
        if len(losses) > 1 and last > (1 - _CLEAR_CHANGE) * first:
            return Finding(
                "bad", _TOO_LITTLE, f"The training loss went from {first:.3g} to {last:.3g}.", _TRAIN_MORE
            )
        return None
    (_, before), *_, (end, after) = held_out.items()
    best = min(held_out, key=held_out.__getitem__)
    change = f"The evaluation loss went from {before:.3g} to {after:.3g} by step {end}."
    if after > (1 + _CLEAR_CHANGE) * held_out[best] and last < first:
        fix = "Set checkpoint.export=best or training.early_stopping_patience, train for fewer epochs"
        return Finding(
            "bad",
            "It overfitted.",
            f"The evaluation loss was lowest at step {best}, with {held_out[best]:.3g}, and rose to "
            f"{after:.3g} by step {end} while the training loss fell.",
            f"{fix if best else 'Lower optimizer.lr'}, or add records.",
        )
    if after > (1 + _CLEAR_CHANGE) * before:
        return Finding("bad", "It got worse.", change, "Lower optimizer.lr.")
    if after > (1 - _CLEAR_CHANGE) * before:
        return Finding("bad", _TOO_LITTLE, change, _TRAIN_MORE)
    return Finding("good", "The loss fell on records that it never saw.", change)


def _judge_rewards(curves: Mapping[str, Curve], scores: Summary, step: int | None) -> Finding:
    held_out = _up_to(step, curves.get("eval/reward", {}))
    if not (rewards := held_out if len(held_out) > 1 else curves.get("training/reward")):
        return Finding("bad", "No completion was scored.", "Every reward function returned None throughout.")
    (first, last), prompts = _ends(rewards), "evaluation" if rewards is held_out else "training"
    change = f"On the {prompts} prompts, the reward went from {first:.3g} to {last:.3g}."
    clear = abs(last - first) > _CLEAR_CHANGE * max(abs(first), abs(last))
    by_scores = _judge_scores(scores) if _is_held_out(scores) else None
    directions = [_direction(scores, name) for name in _scored(scores)] if by_scores else []
    # A clear score overrules the reward, unless both rose on records that training never saw.
    rose = clear and last > first
    if by_scores and (rewards is not held_out or min(directions) < 0 or (directions[0] > 0 and not rose)):
        return by_scores._replace(evidence=f"{by_scores.evidence} {change}")
    evidence = f"{change} {by_scores.evidence}" if by_scores else change
    if not clear:
        return Finding("bad", _TOO_LITTLE, evidence, _TRAIN_MORE)
    if last < first:
        return Finding("bad", "The reward fell.", evidence, "Lower optimizer.lr.")
    if rewards is not held_out:
        evidence += " That does not show how it answers others."
        return Finding("open", "The reward rose on the training prompts.", evidence, _SCORE_UNSEEN)
    if by_scores and max(directions) <= 0:
        return Finding("open", "The reward rose, but no score is clearly better.", evidence, _MORE_EVIDENCE)
    return Finding("good", "The reward rose.", evidence, "Read some answers, to see that it was earned.")


def _scored(summary: Summary) -> list[str]:
    return [name for name, found in summary.get("scores", {}).items() if found["value"] is not None]


def _paired(summary: Summary) -> tuple[int, int] | None:
    """Return how many answers the first metric scores better and worse than the base's, if that is known."""
    for better, worse in (("fixed", "broken"), ("better", "worse")):
        if summary.get(better) is not None:
            return summary[better], summary[worse]
    return None


def _direction(summary: Summary, name: str) -> int:
    """Return 1 if a score is clearly better than the base's, -1 if it is clearly worse, and else 0.

    The first metric has a paired test. Without one, each score has to lie outside the other's interval.
    """
    found = summary["scores"][name]
    if (base := found.get("base")) in (None, value := found["value"]):
        return 0
    direction = 1 if (value < base) == (name in summary["lower_is_better"]) else -1
    if name == _scored(summary)[0] and (counts := _paired(summary)):
        # A few large changes may move the mean against the majority.
        clear = sign_test(*counts) < CHANCE and direction * (counts[0] - counts[1]) > 0
    else:
        clear = not (
            found["low"] <= base <= found["high"] or found["base_low"] <= value <= found["base_high"]
        )
    return direction if clear else 0


def _paired_test(summary: Summary) -> str:
    """Return a sentence on the answers that training changed, or nothing if they were not counted."""
    if not (counts := _paired(summary)):
        return ""
    better, worse = counts
    gain, loss = ("improved", "worsened") if summary.get("fixed") is None else ("fixed", "broke")
    return f" Training {gain} {better:,} and {loss} {worse:,} ({sign_test_in_words(*counts)})."


def _judge_scores(summary: Summary) -> Finding | None:
    """Judge a run by the first metric that has a score, unless another has clearly fallen."""
    if not (name := next(iter(_scored(summary)), None)):
        return None
    found, direction = summary["scores"][name], _direction(summary, name)
    value, base = found["value"], found.get("base")
    said = f"{name} is {value:.2f}" if base is None else f"{name} went from {base:.2f} to {value:.2f}"
    said += f" on {found.get('records', summary['records']):,}"
    if summary.get("held_out") is False:
        evidence = f"{said} records that it was trained on, which shows only how well it recalls them."
        return Finding("open", "Only its recall of training records was scored.", evidence, _SCORE_UNSEEN)
    said += " held-out records." if _is_held_out(summary) else " records that it may have been trained on."
    said += _paired_test(summary)
    if fallen := [other for other in _scored(summary) if _direction(summary, other) < 0]:
        if fallen[0] != name:
            worse = summary["scores"][fallen[0]]
            said += f" {fallen[0]} went from {worse['base']:.2f} to {worse['value']:.2f}."
        if direction > 0:
            return Finding("open", "One score rose, and another fell.", said, "Read the worst answers.")
        return Finding(
            "bad", "Its answers got worse.", said, "Lower optimizer.lr, and check what data shows."
        )
    if name in _RIGHT_OR_WRONG and value < 0.5:
        if direction:
            return Finding("open", "Its answers improved, but most are still wrong.", said, _TRAIN_MORE)
        return Finding("bad", "It learned too little: most answers are wrong.", said, _TRAIN_MORE)
    constant = summary.get("commonest_share", {}).get(name, 0)
    improved_matches = direction and name in _EQUAL_TO_THE_REFERENCE
    if improved_matches and found["low"] <= constant and max(constant, value) < 1:
        said += f" Always giving the commonest answer would score {constant:.2f}."
        return Finding("open", "It is not clearly better than one constant answer.", said, _TRAIN_MORE)
    if direction and not _is_held_out(summary):
        said += " That counts only if training never saw them."
        return Finding("open", "Its answers to these records are better.", said)
    if direction:
        return Finding("good", "It worked.", said)
    if base is None:
        return Finding("open", "There is no score from before training to compare with.", said)
    if name in _RIGHT_OR_WRONG and base == value == 1:
        return Finding("open", "Its answers were all right already.", said, "Hold harder records out.")
    if sign_test(*_paired(summary) or (0, 0)) >= CHANCE:
        said += " That is within chance."
    return Finding("open", "Its answers are not clearly better.", said, _MORE_EVIDENCE)


def _cut_off(summary: Summary) -> Iterator[Finding]:
    if summary and summary["cut_off"] > summary["records"] / 10:
        advice = (
            "Raise generation.max_new_tokens if the references are so long; else it has not learned to stop."
        )
        yield Finding("bad", f"{counted(summary['cut_off'], 'answer', '[was|were] cut off')}.", "", advice)
