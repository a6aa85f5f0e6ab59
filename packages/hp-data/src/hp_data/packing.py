"""A step's samples dealt to ranks and packed into micro-batches. Labels are shifted here, and only here."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hp_data.samples import Sample

# The length at which a document's attention costs about as much as its matmuls.
_ATTENTION_PARITY = 8192


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The limits on a micro-batch, and what the engine needs."""

    max_tokens: int | None = None  # a longer sample goes alone
    max_samples: int | None = None
    alone_above: int | None = None  # a longer sample must have no neighbours
    equal_counts: bool = False  # every rank gets as many micro-batches, if need be of filler


@dataclass(frozen=True)
class Batch:
    """Documents end to end, with no padding. Row `loss_positions[i]` predicts `targets[i]`."""

    input_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], from 0 in each document
    bounds: torch.Tensor  # [documents + 1]
    loss_positions: torch.Tensor  # [targets]
    targets: torch.Tensor  # [targets]
    weights: torch.Tensor  # [targets], fp32
    records: torch.Tensor  # [targets] each one's record, or -1 for filler
    sources: torch.Tensor  # [targets]


_FILLER = Sample(np.zeros(2, np.int32), np.zeros(2, np.float32), record=-1)


def pack(samples: Sequence[Sample], packing: Packing, *, rank: int = 0, ranks: int = 1) -> list[Batch]:
    """One rank's micro-batches of a step. Every rank passes all of the step's samples."""
    dealt = [_fill(hand, packing) for hand in _deal(samples, ranks)]
    mine = dealt[rank]
    if packing.equal_counts:
        mine += [[_FILLER]] * (max(map(len, dealt)) - len(mine))
    return [_batch(documents) for documents in mine]


def _deal(samples: Sequence[Sample], ranks: int) -> list[list[Sample]]:
    """Longest first, each to the rank with the least work so far."""
    hands: list[list[Sample]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for sample in sorted(samples, key=len, reverse=True):
        load, rank = loads[0]
        hands[rank].append(sample)
        heapq.heapreplace(loads, (load + len(sample) * (_ATTENTION_PARITY + len(sample)), rank))
    return hands


def _fill(longest_first: list[Sample], packing: Packing) -> list[list[Sample]]:
    """First fit."""
    groups: list[list[Sample]] = []
    room: dict[int, float] = {}  # for each group that can take more
    for sample in longest_first:
        index = next((index for index, left in room.items() if left >= len(sample)), len(groups))
        if index == len(groups):
            groups.append([])
            room[index] = packing.max_tokens or np.inf
        groups[index].append(sample)
        room[index] -= len(sample)
        alone = packing.alone_above is not None and len(sample) > packing.alone_above
        if alone or len(groups[index]) == packing.max_samples or room[index] < len(longest_first[-1]):
            del room[index]
    return groups


def _batch(documents: list[Sample]) -> Batch:
    lengths = [len(document) for document in documents]
    bounds = np.cumsum([0, *lengths])
    ids = np.concatenate([document.input_ids for document in documents])
    weights = np.concatenate([document.weights for document in documents])
    weights[bounds[:-1]] = 0
    # Filler keeps one target, of weight 0, so that its backward reaches every collective.
    targets = np.flatnonzero(weights) if weights.any() else np.array([1])
    owners = np.searchsorted(bounds, targets, side="right") - 1

    def integers(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values.astype(np.int64))

    return Batch(
        input_ids=integers(ids),
        positions=integers(np.arange(len(ids)) - np.repeat(bounds[:-1], lengths)),
        bounds=integers(bounds),
        loss_positions=integers(targets - 1),
        targets=integers(ids[targets]),
        weights=torch.from_numpy(weights[targets]).float(),
        records=integers(np.array([document.record for document in documents])[owners]),
        sources=integers(np.array([document.source for document in documents])[owners]),
    )
