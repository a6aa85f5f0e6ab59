"""The rules, as arithmetic. docs/defaults.md gives the measurements that they were fitted on."""

import math
from typing import NamedTuple

from hp_trainer.choices.survey import Kind, Survey


class _Rule(NamedTuple):
    passes: float  # over 100 records. Their number falls with the square root of the records'.
    most_epochs: float
    rate: float  # as a share of that for exact answers


# For answers in free prose, which is soon only memorized, and for those that follow a pattern.
_RULES: dict[Kind, tuple[_Rule, _Rule]] = {
    "exact": (_EXACT := _Rule(11, 16, 1.0), _EXACT),
    # Calls copy from their prompts, which a model can do already and a high rate spoils.
    "calls": (_CALLS := _Rule(5, 8, 0.2), _CALLS),
    "facts": (_FACTS := _Rule(11, 16, 0.7), _FACTS),
    "prose": (_Rule(1.3, 3, 0.12), _EXACT),
    "preferences": (_Rule(2, 3, 0.04), _Rule(3.5, 4, 0.17)),
    "rewards": (_REWARDS := _Rule(3, 4, 0.06), _REWARDS),
}
_FREE_PROSE, _PATTERNED = 0.1, 0.8
_SMALL_FILE, _LARGE_FILE = 200, 20_000  # records
# The rates for 100 steps of 8 records, on SmolLM2-135M, whose weights have this size and width.
_FULL_RATE, _LORA_RATE, _LORA_ALPHA = 4e-4, 2e-3, 32
_RMS, _WIDTH = 0.19, 576
_FROM_SCRATCH = 0.4  # over the width; this one is a guess
PROMPT_WEIGHT = 1.0  # A small classifier generalizes better if it learns its texts too.
_WARM_UP, _LONGEST_WARM_UP = 0.05, 100

FEWEST_TO_SPLIT, _FEWEST_HELD_OUT, _ENOUGH_HELD_OUT, _MOST_HELD_OUT = 50, 10, 50, 1000
_FEWEST_SCORED, _ENOUGH_SCORED, _MOST_RECALLED = 8, 40, 50
# Costs are in tokens of training. Evaluation gets a share of the run's, or more of a small run's.
_SHARE, _SMALL_SHARE, _SMALL_BUDGET = 0.07, 1.0, 100_000
_READING, _WRITING, _SCORING_A_LABEL = 1 / 3, 4, 1.5


def _rule(survey: Survey) -> _Rule:
    weight = _between(_FREE_PROSE, survey.pattern, _PATTERNED)
    ends = zip(*_RULES[survey.kind], strict=True)
    return _Rule(*(free * (patterned / free) ** weight for free, patterned in ends))


def epochs(survey: Survey, records: int) -> int:
    rule = _rule(survey)
    return max(round(min(rule.passes * math.sqrt(100 / records), rule.most_epochs)), 1)


def held_out(survey: Survey) -> int:
    """Return a tenth of the records, or fewer where even their loss would cost too much."""
    affordable = _SHARE / 3 * survey.records * epochs(survey, survey.records) / (5 * _READING)
    most = min(max(affordable, _ENOUGH_HELD_OUT), _MOST_HELD_OUT)
    return round(max(min(survey.records / 10, most), _FEWEST_HELD_OUT))


class Evaluations(NamedTuple):
    times: int  # after the one before training
    scored: int  # the records that each answers
    cost: float  # of all, in tokens of training


def evaluations(survey: Survey, passes: float, held: int, count: int | None) -> Evaluations:
    """Divide the budget, for a run of so many `passes` over the data. The `count` may be given."""
    total = passes * survey.records * survey.tokens
    budget = max(_SHARE * total, min(_SMALL_SHARE * total, _SMALL_BUDGET) if passes > 1 else 0)
    loss = held * survey.tokens * _READING
    labels = len(survey.labels.names) * _SCORING_A_LABEL if survey.labels else 0
    answer = survey.tokens * _READING + survey.answer_tokens * (_WRITING + labels)
    most = (held or min(survey.records, _MOST_RECALLED)) if survey.answer_tokens else 0
    fewest = min(_ENOUGH_SCORED if survey.has_clear_score else _FEWEST_SCORED, most)
    if count is None:
        # The best of many scores on a few records is mostly luck.
        wanted = 2 if held < _ENOUGH_SCORED / 2 else 3 if passes <= 1 or held < _ENOUGH_SCORED else 6
        count = min(max(int(budget / (loss + fewest * answer or 1)) - 1, 1 if passes <= 1 else 2), wanted)
    scored = min(max(int((budget / (count + 1) - loss) / answer), fewest), most)
    return Evaluations(count, scored, (count + 1) * (loss + scored * answer))


def rate(
    survey: Survey, rms: float | None, width: int, lora_alpha: float | None, steps: int, batch: int
) -> float:
    """Return the peak rate for weights of this root mean square, or with None for new ones.

    Adam moves each weight by about the rate, so full training's goes with the weights' own size.
    """
    if rms is None:
        return _rounded(min(_FROM_SCRATCH / width, 3e-3))
    size, share = rms / _RMS, _rule(survey).rate
    if survey.kind in ("prose", "calls"):  # A large file has enough to teach to bear the whole rate.
        share **= 1 - _between(*map(math.log, (_SMALL_FILE, survey.records, _LARGE_FILE)))
    own = _FULL_RATE * share * size
    if lora_alpha:
        own = _LORA_RATE * math.sqrt(share * size * _LORA_ALPHA / lora_alpha)
    length = min(max((100 / steps) ** 0.25, 0.4), 1.2)
    return _rounded(own * length * (min(batch / 8, 16) * min(_WIDTH / width, 1)) ** 0.25)


def warm_up(steps: int) -> int:
    return min(math.ceil(_WARM_UP * steps), _LONGEST_WARM_UP)


def _between(low: float, value: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0), 1)


def _rounded(value: float) -> float:
    return float(f"{value:.1e}")
