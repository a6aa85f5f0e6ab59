"""The macro F1 of labels. It is a score of a whole set of answers, so it can be no reward."""

from collections.abc import Sequence

import numpy as np

from hp_sampling.scoring.answers import text_of
from hp_sampling.scoring.intervals import bootstrap
from hp_sampling.scoring.labels import normal_label


def macro_f1(answers: Sequence[str], references: Sequence[str]) -> tuple[float, float, float]:
    """Return the mean F1 of the references' labels, and the ends of its 95% bootstrap interval."""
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

    value, (low, high) = mean_f1(np.arange(len(right))), bootstrap(mean_f1, len(right))
    return value, min(low, value), max(high, value)
