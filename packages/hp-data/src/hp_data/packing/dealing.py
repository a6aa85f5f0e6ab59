"""Deals work to ranks by its cost alone, so that a rank need read only what it gets."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

# At this length, a document's attention costs about as much as its matmuls.
_ATTENTION_PARITY = 8192

Lengths = TypeVar("Lengths", int, NDArray[np.int64])


def cost_of(length: Lengths) -> Lengths:
    """Return the work on a document of this length, in arbitrary units."""
    return length * (_ATTENTION_PARITY + length)


def deal_records(tokens: NDArray[np.int64], samples: NDArray[np.int64], ranks: int) -> NDArray[np.int64]:
    """Return the rank of each of a step's records, from their numbers of tokens and of samples."""
    costs = samples * cost_of(tokens // samples)
    dearest_first = np.argsort(-costs, kind="stable")
    owners = np.empty(len(costs), np.int64)
    owners[dearest_first] = deal_in_turn(costs[dearest_first], ranks)
    return owners


def deal_in_turn(costs: NDArray[np.int64], ranks: int) -> NDArray[np.int64]:
    """Give each cost in turn to the first of the ranks with the least load, and return those ranks."""
    owners, loads, done = np.empty(len(costs), np.int64), np.zeros(ranks, np.int64), 0
    while done < len(costs):
        # The ranks take one each, idlest first, until one that has taken is the idlest again.
        queue = np.argsort(loads, kind="stable")[: len(costs) - done]
        after = loads[queue] + costs[done : done + len(queue)]
        count = 1 + np.count_nonzero(loads[queue[1:]] < np.minimum.accumulate(after[:-1]))
        owners[done : done + count], loads[queue[:count]] = queue[:count], after[:count]
        done += int(count)
    return owners
