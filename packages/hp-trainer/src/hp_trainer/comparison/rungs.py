"""Successive halving: how far the settings train before the worse ones stop."""

import math
from typing import NamedTuple

_BUDGET = 0.8  # whole runs, that the many settings of an early rung have trained together
_FEW = 5  # Of so many settings, two can finish within three runs.
_NEAR = 0.1


class Rung(NamedTuple):
    settings: int  # how many train to it
    share: float  # of each one's steps

    def step(self, total: int, evaluates_every: int = 0) -> int:
        """Return the step to stop at. One nearby where the run evaluates anyway saves an evaluation."""
        step = max(math.ceil(self.share * total), 1)
        nearest = evaluates_every and round(step / evaluates_every) * evaluates_every
        return nearest if self.share < 1 and abs(nearest - step) <= _NEAR * step else step


def rungs_for(settings: int) -> list[Rung]:
    """Return the rungs, of which the last is the end of training."""
    rungs, alive = [], settings
    while alive > (2 if settings <= _FEW else 1):
        rungs.append(Rung(alive, (1 if alive <= 3 else _BUDGET) / alive))
        alive = max(math.ceil(alive / 3), min(alive - 1, 3))
    return [*rungs, Rung(alive, 1.0)]
