"""How far a mean score may be from the one over all such records."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean

import numpy as np
from numpy.typing import NDArray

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
        low, high = bootstrap(lambda records: values[records].mean(), count)
    return mean, min(low, mean), max(high, mean)


def bootstrap(statistic: Callable[[NDArray[np.int64]], float], count: int) -> tuple[float, float]:
    """Return the ends of the 95% interval of a statistic of `count` drawn records' indices."""
    generator = np.random.default_rng(0)
    values = [statistic(generator.choice(count, count)) for _ in range(_RESAMPLES)]
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return low, high
