"""How far a mean score may be from the one over all such records."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

import numpy as np

_Z, _RESAMPLES = NormalDist().inv_cdf(0.975), 2000


def mean_with_interval(scores: Sequence[float]) -> tuple[float, float, float]:
    """Return the mean and the ends of its 95% interval: Wilson's for zeros and ones, else a bootstrap's."""
    mean, count = fmean(scores), len(scores)
    if set(scores) <= {0, 1}:
        centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
        half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
        low, high = max(centre - half, 0.0), min(centre + half, 1.0)
    else:
        values, generator = np.array(scores), np.random.default_rng(0)
        means = [generator.choice(values, count).mean() for _ in range(_RESAMPLES)]
        low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return mean, min(low, mean), max(high, mean)
