"""Successive halving: how far the settings train before the worse ones stop."""

import math
from typing import NamedTuple

_BUDGET = 0.8  # whole runs, that the settings of one rung have trained together
_FEW = 5  # Of so many settings, two can finish within three runs.


class Rung(NamedTuple):
    settings: int  # how many train to it
    share: float  # of each one's steps

    def step(self, total: int) -> int:
        return max(math.ceil(self.share * total), 1)


def rungs_for(settings: int) -> list[Rung]:
    """Return the rungs, of which the last is the end of training."""
    rungs, alive = [], settings
    while alive > (2 if settings <= _FEW else 1):
        rungs.append(Rung(alive, 0.5 if alive == 2 else _BUDGET / alive))
        alive = max(math.ceil(alive / 3), min(alive - 1, 3))
    return [*rungs, Rung(alive, 1.0)]
