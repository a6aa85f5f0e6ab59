"""Scores of a whole set of answers, which can be no rewards, with how far each may be from the true one."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean

import numpy as np
from numpy.typing import NDArray

from hp_sampling.scoring.answers import text_of
from hp_sampling.scoring.labels import normal_label

_Z, _RESAMPLES = NormalDist().inv_cdf(0.975), 2000


def mean_with_interval(scores: Sequence[float]) -> tuple[float, float, float]:
    """Return the mean and the ends of its 95% interval: Wilson's for zeros and ones, else a bootstrap's."""
    mean, count = fmean(scores), len(scores)
    if set(scores) <= {0, 1}:
        centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
        half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
        low, high = max(centre - half, 0.0), min(centre + half, 1.0)
    else:
        values = np.array(scores)
        low, high = _bootstrap(lambda records: values[records].mean(), count)
    return mean, min(low, mean), max(high, mean)


def macro_f1(answers: Sequence[str], references: Sequence[str]) -> tuple[float, float, float]:
    """Return the mean F1 of the references' labels, and the ends of its 95% interval."""
    given, wanted = ([normal_label(text_of(text)) for text in texts] for texts in (answers, references))
    numbers = {label: number for number, label in enumerate(dict.fromkeys(wanted))}
    count = len(numbers)  # This number stands for every answer that is no label.
    made, right = (np.array([numbers.get(label, count) for label in some]) for some in (given, wanted))

    def mean_f1(rows: np.ndarray) -> float:
        hits = right[rows][made[rows] == right[rows]]
        true, predicted, actual = (
            np.bincount(a, minlength=count + 1) for a in (hits, made[rows], right[rows])
        )
        return float(np.mean(2 * true[actual > 0] / (predicted + actual)[actual > 0]))

    value, (low, high) = mean_f1(np.arange(len(right))), _bootstrap(mean_f1, len(right))
    # Resampling sees no doubt where all answers are right, or all wrong, so the accuracy's is the least.
    accuracy, below, above = mean_with_interval((made == right).tolist())
    return value, max(min(low, value - accuracy + below), 0.0), min(max(high, value - accuracy + above), 1.0)


def _bootstrap(statistic: Callable[[NDArray[np.int64]], float], count: int) -> tuple[float, float]:
    """Return the ends of the 95% interval of a statistic of `count` drawn records' indices."""
    generator = np.random.default_rng(0)
    values = [statistic(generator.choice(count, count)) for _ in range(_RESAMPLES)]
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return low, high
