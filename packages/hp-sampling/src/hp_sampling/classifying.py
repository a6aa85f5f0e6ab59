"""Chooses among labels by their log-probabilities, with a confidence that is calibrated."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hp_sampling.scoring.choice import are_labels
from hp_sampling.scoring.labels import normal_label

MOST_LABELS = 200  # that hp takes for such unasked
_FEWEST_COPIES = 3  # of a label, on average
# The share of answers that come once estimates the chance that the next one is new (Good-Turing).
_MOST_SINGLES = 0.1
_TEMPERATURES = np.geomspace(0.25, 16, 121)
_PRIOR_WIDTH = 0.7  # of the temperature's logarithm, around 0


@dataclass(frozen=True)
class Labels:
    """The answers that a classifier chooses among. Their log-probabilities are divided by `temperature`."""

    names: tuple[str, ...]
    temperature: float = 1.0

    @classmethod
    def among(cls, answers: Mapping[str, int]) -> "Labels | None":
        """Return the labels, if these answers with their counts are few, short and no numbers."""
        counts, spellings = Counter[str](), commonest_spellings(answers)
        for answer, count in answers.items():
            counts[normal_label(answer)] += count
        singles = sum(count == 1 for count in counts.values())
        if not 2 <= len(counts) <= min(MOST_LABELS, counts.total() / _FEWEST_COPIES):
            return None
        if singles > _MOST_SINGLES * counts.total() or not are_labels([*spellings.values()] * _FEWEST_COPIES):
            return None
        return cls(tuple(sorted(spellings.values())))

    def named(self, answer: str | None) -> str | None:
        """Return the label that an answer spells, whatever its letter case or its closing punctuation."""
        return self._by_normal_form.get(normal_label(answer or ""))

    @cached_property
    def _by_normal_form(self) -> dict[str, str]:
        return {normal_label(name): name for name in self.names}

    def probabilities(self, logprobs: Sequence[float]) -> dict[str, float]:
        """Return each label's probability, the likeliest first, from a log-probability for each name."""
        shares = zip(self.names, _softmax(logprobs, self.temperature).tolist(), strict=True)
        return dict(sorted(shares, key=lambda pair: -pair[1]))

    def calibrated(self, logprobs: Sequence[Sequence[float]], references: Sequence[str | None]) -> "Labels":
        """Fit the temperature, so that the chosen label's probability is the chance that it is right.

        Platt's targets and a prior keep a few records that are all right from making every answer certain.
        """
        chosen = (self.names[at] for at in np.argmax(logprobs, axis=1))
        right = np.array([one == self.named(other) for one, other in zip(chosen, references, strict=True)])
        hits, misses = right.sum(), (~right).sum()
        targets = np.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2))

        def cost(temperature: float) -> float:
            sure = _softmax(logprobs, temperature).max(axis=1).clip(max=1 - 1e-12)
            fit = targets @ np.log(sure) + (1 - targets) @ np.log1p(-sure)
            return float((np.log(temperature) / _PRIOR_WIDTH) ** 2 / 2 - fit)

        return replace(self, temperature=round(float(min(_TEMPERATURES, key=cost)), 4))


def commonest_spellings(answers: Mapping[str, int]) -> dict[str, str]:
    """Return each label's commonest spelling among these answers with their counts, by its normal form."""
    return {normal_label(answer): answer for answer in sorted(answers, key=lambda one: (answers[one], one))}


def _softmax(logprobs: ArrayLike, temperature: float) -> NDArray[np.float64]:
    scaled = np.asarray(logprobs, np.float64) / temperature
    weights: NDArray[np.float64] = np.exp(scaled - scaled.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights
