"""How well rewards rank pairs, beside a rule that goes by the answers' lengths alone."""

from collections.abc import Sequence
from statistics import fmean


def pair_scores(margins: Sequence[float], longer_by: Sequence[int]) -> dict[str, list[float]]:
    """Return whether the rewards, and whether the length, give each pair to its chosen answer.

    `longer_by` is in tokens. The rule prefers the longer or the shorter answer, whichever suits more of these
    pairs, and gets half a pair of equal lengths.
    """
    longer = [0.5 if not gap else float(gap > 0) for gap in longer_by]
    by_length = longer if fmean(longer) >= 0.5 else [1 - right for right in longer]
    return {"reward_accuracy": [float(margin > 0) for margin in margins], "length_accuracy": by_length}


def against_length(scores: dict[str, list[float]]) -> dict[str, int]:
    """Return on how many pairs the rewards are right and the length wrong, and the other way round.

    Where the lengths are equal, the rule is taken to guess right every other time.
    """
    pairs = list(zip(scores["reward_accuracy"], scores["length_accuracy"], strict=True))
    better, worse = (sum(max(sign * (ours - rule), 0) for ours, rule in pairs) for sign in (1, -1))
    return {"better_than_length": round(better), "worse_than_length": round(worse)}
