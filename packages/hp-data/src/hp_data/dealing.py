"""Which samples go to which rank, and which of those make a micro-batch."""

import heapq
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from hp_data.prefixes import Chain
from hp_data.samples import Sample

# The length at which a document's attention costs about as much as its matmuls.
_ATTENTION_PARITY = 8192
# What one more micro-batch costs, in tokens.
_BATCH_COST = 64


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The limits on a micro-batch, and what the engine needs. Sizes count computed tokens."""

    max_tokens: int | None = None  # a longer sample goes alone
    max_samples: int | None = None
    alone_above: int | None = None  # a longer sample must have no neighbours
    equal_counts: bool = False  # every rank gets as many micro-batches, if need be of filler
    min_count: int = 0  # of a rank's micro-batches
    count_multiple: int = 1
    min_length: int = 2
    length_multiple: int = 1
    equal_lengths: bool = False  # among a rank's micro-batches
    min_shared: int | None = None  # the shortest run of common tokens to compute once; None shares nothing
    media_tokens: Collection[int] = ()  # the ids that media's features replace


def micro_batches(samples: Sequence[Sample], packing: Packing, rank: int, ranks: int) -> list[Chain]:
    hands = _deal(samples, ranks, packing)
    mine = _fill(hands[rank], packing)
    count = max(len(_fill(hand, packing)) for hand in hands) if packing.equal_counts else len(mine)
    count = round_up(max(count, packing.min_count), packing.count_multiple)
    if packing.equal_lengths and count:
        # Groups of like length need the least filler.
        even = [_fill(group, packing) for group in _deal(hands[rank].samples, count, packing)]
        if all(len(groups) <= 1 for groups in even):
            mine = [group for groups in even for group in groups]
    return mine + [Chain()] * (count - len(mine))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _chained(samples: Sequence[Sample], packing: Packing) -> Chain:
    return Chain.of(samples, packing.min_shared, packing.media_tokens)


def _cost(length: int) -> int:
    return length * (_ATTENTION_PARITY + length)


def _load(hand: Chain) -> int:
    return sum(_cost(len(sample)) for sample in hand.samples) - sum(map(_cost, hand.shared))


def _deal(samples: Sequence[Sample], ranks: int, packing: Packing) -> list[Chain]:
    """Longest first, each to the rank with the least work; or relatives together, if that ends sooner."""
    dealt: list[list[Sample]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for sample in sorted(samples, key=len, reverse=True):
        load, rank = loads[0]
        dealt[rank].append(sample)
        heapq.heapreplace(loads, (load + _cost(len(sample)), rank))
    options = [[_chained(hand, packing) for hand in dealt]]
    if ranks > 1 and any((whole := _chained(samples, packing)).shared):
        options.append(_even_parts(whole, ranks))
    return min(options, key=lambda hands: sorted(map(_load, hands), reverse=True))


def _even_parts(whole: Chain, count: int) -> list[Chain]:
    """The cuts that leave the heaviest part lightest."""
    alone = [_cost(len(sample)) for sample in whole.samples]
    added = [cost - _cost(shared) for cost, shared in zip(alone, whole.shared, strict=True)]

    def starts(most: int) -> list[int]:
        found, load = [0], 0
        for index, cost in enumerate(added):
            load += cost
            if load > most:
                found.append(index)
                load = alone[index]
        return found

    loads = range(max(alone), sum(added) + 1)
    cuts = starts(loads[bisect_left(loads, True, key=lambda most: len(starts(most)) <= count)])
    cuts += [len(whole)] * (count + 1 - len(cuts))
    return [whole.part(start, end) for start, end in pairwise(cuts)]


def _fill(hand: Chain, packing: Packing) -> list[Chain]:
    groups = [_chained(group, packing) for group in _first_fit(hand.samples, packing)]
    options = [groups, _cheapest_parts(hand, packing)] if any(hand.shared) else [groups]
    return min(options, key=lambda chains: sum(chain.tokens + _BATCH_COST for chain in chains))


def _goes_alone(sample: Sample, packing: Packing) -> bool:
    return packing.alone_above is not None and len(sample) > packing.alone_above


def _first_fit(samples: Sequence[Sample], packing: Packing) -> list[list[Sample]]:
    longest_first = sorted(samples, key=len, reverse=True)
    groups: list[list[Sample]] = []
    room: dict[int, float] = {}  # for each group that can take more
    for sample in longest_first:
        index = next((index for index, left in room.items() if left >= len(sample)), len(groups))
        if index == len(groups):
            groups.append([])
            room[index] = packing.max_tokens or np.inf
        groups[index].append(sample)
        room[index] -= len(sample)
        full = len(groups[index]) == packing.max_samples or room[index] < len(longest_first[-1])
        if full or _goes_alone(sample, packing):
            del room[index]
    return groups


def _cheapest_parts(hand: Chain, packing: Packing) -> list[Chain]:
    """The cuts that compute the least again, found in one pass."""
    before = list(accumulate(hand.own, initial=0))
    cost, last_start = 0, []  # of the best way to the current sample; for each, where its last part starts
    starts: deque[tuple[int, int]] = deque()  # that can still reach the current sample, the cheapest first
    for index, sample in enumerate(hand.samples):
        if _goes_alone(sample, packing) or (index and _goes_alone(hand.samples[index - 1], packing)):
            starts.clear()
        cost += hand.shared[index] + _BATCH_COST
        while starts and starts[-1][0] > cost:
            starts.pop()
        starts.append((cost, index))
        while (start := starts[0][1]) < index and (
            hand.shared[start] + before[index + 1] - before[start] > (packing.max_tokens or np.inf)
            or index - start >= (packing.max_samples or np.inf)
        ):
            starts.popleft()
        cost = starts[0][0]
        last_start.append(start)
    cuts = [len(hand)]
    while cuts[-1]:
        cuts.append(last_start[cuts[-1] - 1])
    return [hand.part(start, end) for start, end in pairwise(reversed(cuts))]
