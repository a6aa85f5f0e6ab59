"""Scoring functions whose weighted sum a method of training raises."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hp_eval.answers import signs_of
from hp_eval.episodes import Player
from hp_sampling import Scorer, total_reward


@dataclass(frozen=True)
class WeightedScorer:
    """Its metrics are `name` for the sum, and `name/FUNCTION` for each function.

    Attributes:
        weights: By each function's short name.
        turns: Whether the functions get turns, and not strings.
        columns: Those of the records that they get. Every call has them all, whichever records it holds.
        player: What plays the answers, if they are episodes.
    """

    name: str
    scorer: Scorer
    weights: Mapping[str, float]
    turns: bool
    columns: Sequence[str]
    player: Player | None = None

    @property
    def signs(self) -> dict[str, int]:
        """1 for each function whose scores training raises, and -1 for one whose scores it lowers."""
        return signs_of(self.scorer) | {name: 1 if w > 0 else -1 for name, w in self.weights.items() if w}

    @property
    def metric_signs(self) -> dict[str, int]:
        return {self.name: 1} | {f"{self.name}/{name}": sign for name, sign in self.signs.items()}

    def metrics(self, answers: Sequence[Mapping[str, float | None]]) -> dict[str, list[float]]:
        """Return each metric's values over some answers' scores, without those that nothing scored."""
        totals = [
            total_reward((one[name] for name in self.weights), self.weights.values()) for one in answers
        ]
        each = {f"{self.name}/{name}": [one[name] for one in answers] for name in self.weights}
        return {
            name: [v for v in values if v is not None]
            for name, values in ({self.name: totals} | each).items()
        }
