"""Balances a step's samples across ranks, and groups each rank's samples into micro-batches."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from hp_data.packing.dealing import cost_of, deal_in_turn
from hp_data.packing.prefixes import PrefixSharedPack
from hp_data.schema import Sample

# One more micro-batch costs about as much as this many tokens.
_BATCH_COST = 64
# A pipeline tries these multiples of the fewest micro-batches.
_MORE = (1, 1.25, 1.5, 2, 3, 4)

# It divides some of a step's samples into the units that stay together: whole groups, and single samples.
Units = Callable[[Sequence[Sample]], list[PrefixSharedPack]]


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The limits on a micro-batch, and the shapes that the engine needs. Sizes count computed tokens."""

    max_tokens: int | None = None  # a longer sample gets a micro-batch to itself
    max_samples: int | None = None
    alone_above: int | None = None  # a longer sample is never packed with another
    equal_counts: bool = False  # every rank gets as many micro-batches, some perhaps all padding
    min_count: int = 0  # the fewest micro-batches that a rank may have
    count_multiple: int = 1
    min_length: int = 2
    length_multiple: int = 1
    equal_lengths: bool = False  # a rank's micro-batches are padded to one length
    idle_batches: float = 0  # a pipeline waits so many micro-batches in each step, so it wants short ones
    batch_cost: int = _BATCH_COST  # what one more micro-batch costs a pipeline, in tokens
    min_shared: int | None = None  # the shortest run of common tokens to compute once; None shares nothing
    media_tokens: Collection[int] = ()  # the token ids that image and video features replace
    group_size: int = 1  # so many consecutive samples share a micro-batch, if they fit into one


def micro_batches(
    samples: Sequence[Sample], packing: Packing, rank: int, ranks: int
) -> list[PrefixSharedPack]:
    """Return the samples of each micro-batch of `rank`. An empty pack becomes a micro-batch of padding."""
    units = _units_of(samples, packing)
    shards, split = _balance(samples, ranks, packing, units), partial(_split, packing=packing, units=units)
    local = split(shards[rank])
    count = max(len(split(shard)) for shard in shards) if packing.equal_counts else len(local)
    count = round_up(max(count, packing.min_count), packing.count_multiple)
    if packing.equal_lengths and count:
        in_parts = partial(_in_even_parts, packing=packing, units=units)

        def time(count: int) -> float:
            parts = (part for shard in shards for part in in_parts(shard, count))
            return (count + packing.idle_batches) * (
                max((part.computed_tokens for part in parts), default=0) + packing.batch_cost
            )

        if packing.idle_batches:
            shards, rank = (shards, rank) if packing.equal_counts else ([shards[rank]], 0)
            count = min(
                sorted({round_up(int(count * more), packing.count_multiple) for more in _MORE}), key=time
            )
        local = in_parts(shards[rank], count)
    return local + [PrefixSharedPack()] * (count - len(local))


def _in_even_parts(
    shard: PrefixSharedPack, count: int, packing: Packing, units: Units
) -> list[PrefixSharedPack]:
    """Return up to `count` micro-batches of similar length, which need the least padding."""
    even = [_split(group, packing, units) for group in _balance(shard.samples, count, packing, units)]
    fit = all(len(groups) <= 1 for groups in even)
    return [group for groups in even for group in groups] if fit else _split(shard, packing, units)


def fit_together(samples: Sequence[Sample], packing: Packing) -> bool:
    """Return whether one micro-batch can hold these samples. If they are a group, one then does."""
    if len(samples) == 1:
        return True
    if len(samples) > (packing.max_samples or np.inf) or any(_goes_alone(s, packing) for s in samples):
        return False
    return _share_prefixes(samples, packing).computed_tokens <= (packing.max_tokens or np.inf)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _share_prefixes(samples: Sequence[Sample], packing: Packing) -> PrefixSharedPack:
    return PrefixSharedPack.of(samples, packing.min_shared, packing.media_tokens)


def _units_of(samples: Sequence[Sample], packing: Packing) -> Units:
    size, group_of = packing.group_size, dict[int, PrefixSharedPack]()
    for group in (samples[at : at + size] for at in range(0, len(samples) if size > 1 else 0, size)):
        if fit_together(group, packing):
            group_of |= dict.fromkeys(map(id, group), _share_prefixes(group, packing))

    def units(some: Sequence[Sample]) -> list[PrefixSharedPack]:
        found = [group_of.get(id(sample)) or PrefixSharedPack([sample], [0]) for sample in some]
        distinct = {id(unit): unit for unit in found}.values()
        return sorted(distinct, key=lambda unit: unit.computed_tokens, reverse=True)

    return units


def _load(shard: PrefixSharedPack) -> int:
    return sum(cost_of(len(sample)) for sample in shard.samples) - sum(map(cost_of, shard.shared))


def _balance(samples: Sequence[Sample], ranks: int, packing: Packing, units: Units) -> list[PrefixSharedPack]:
    """Divide the samples among the ranks, so that the busiest rank finishes as early as possible.

    One candidate gives each unit, longest first, to the rank with the least load. The other keeps samples
    with a common prefix together.
    """
    assigned: list[list[Sample]] = [[] for _ in range(ranks)]
    longest_first = units(samples)
    owners = deal_in_turn(np.array([_load(unit) for unit in longest_first], np.int64), ranks)
    for unit, rank in zip(longest_first, owners, strict=True):
        assigned[rank] += unit.samples
    candidates = [[_share_prefixes(shard, packing) for shard in assigned]]
    if ranks > 1 and packing.group_size == 1 and any((whole := _share_prefixes(samples, packing)).shared):
        candidates.append(_balanced_slices(whole, ranks))
    return min(candidates, key=lambda shards: sorted(map(_load, shards), reverse=True))


def _balanced_slices(whole: PrefixSharedPack, count: int) -> list[PrefixSharedPack]:
    """Divide a pack into `count` consecutive slices, minimizing the largest load."""
    alone = [cost_of(len(sample)) for sample in whole.samples]
    added = [cost - cost_of(shared) for cost, shared in zip(alone, whole.shared, strict=True)]

    def starts(max_load: int) -> list[int]:
        found, load = [0], 0
        for index, cost in enumerate(added):
            load += cost
            if load > max_load:
                found.append(index)
                load = alone[index]
        return found

    loads = range(max(alone), sum(added) + 1)
    edges = starts(loads[bisect_left(loads, True, key=lambda max_load: len(starts(max_load)) <= count)])
    edges += [len(whole)] * (count + 1 - len(edges))
    return [whole.slice(start, end) for start, end in pairwise(edges)]


def _split(shard: PrefixSharedPack, packing: Packing, units: Units) -> list[PrefixSharedPack]:
    """Split one rank's samples into micro-batches within the limits, in the cheaper of two ways."""
    groups = [_share_prefixes(group, packing) for group in _first_fit(units(shard.samples), packing)]
    may_slice = packing.group_size == 1 and any(shard.shared)
    candidates = [groups, _cheapest_slices(shard, packing)] if may_slice else [groups]
    return min(candidates, key=lambda packs: sum(pack.computed_tokens + _BATCH_COST for pack in packs))


def _goes_alone(sample: Sample, packing: Packing) -> bool:
    return packing.alone_above is not None and len(sample) > packing.alone_above


def _first_fit(longest_first: Sequence[PrefixSharedPack], packing: Packing) -> list[list[Sample]]:
    groups: list[list[Sample]] = []
    room: dict[int, float] = {}  # the tokens left in each group that is not full
    most, shortest = packing.max_samples or np.inf, longest_first[-1].computed_tokens if longest_first else 0
    for unit in longest_first:
        tokens, alone = unit.computed_tokens, _goes_alone(unit.samples[0], packing)
        fitting = (at for at, left in room.items() if left >= tokens and len(groups[at]) + len(unit) <= most)
        index = len(groups) if alone else next(fitting, len(groups))
        if index == len(groups):
            groups.append([])
            room[index] = packing.max_tokens or np.inf
        groups[index] += unit.samples
        room[index] -= tokens
        if alone or len(groups[index]) == most or room[index] < shortest:
            del room[index]
    return groups


def _cheapest_slices(shard: PrefixSharedPack, packing: Packing) -> list[PrefixSharedPack]:
    """Divide a pack into consecutive slices that recompute the fewest shared tokens.

    This is a dynamic program over the start of the last slice, with a sliding-window minimum.
    """
    before = list(accumulate(shard.computed_lengths, initial=0))
    cost = 0  # of the best division up to the current sample
    last_start = []  # for each sample, where the slice that ends with it starts
    starts: deque[tuple[int, int]] = deque()  # the costs and starts that are still in reach, cheapest first
    for index, sample in enumerate(shard.samples):
        if _goes_alone(sample, packing) or (index and _goes_alone(shard.samples[index - 1], packing)):
            starts.clear()
        cost += shard.shared[index] + _BATCH_COST
        while starts and starts[-1][0] > cost:
            starts.pop()
        starts.append((cost, index))
        while (start := starts[0][1]) < index and (
            shard.shared[start] + before[index + 1] - before[start] > (packing.max_tokens or np.inf)
            or index - start >= (packing.max_samples or np.inf)
        ):
            starts.popleft()
        cost = starts[0][0]
        last_start.append(start)
    edges = [len(shard)]
    while edges[-1]:
        edges.append(last_start[edges[-1] - 1])
    return [shard.slice(start, end) for start, end in pairwise(reversed(edges))]
