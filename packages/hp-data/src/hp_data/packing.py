"""A step's samples dealt to ranks and packed into micro-batches. Labels are shifted here, and only here."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hp_data.media import Attachment
from hp_data.samples import Sample

# The length at which a document's attention costs about as much as its matmuls.
_ATTENTION_PARITY = 8192
_LONGEST_FILLER = 256


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The limits on a micro-batch, and what the engine needs."""

    max_tokens: int | None = None  # a longer sample goes alone
    max_samples: int | None = None
    alone_above: int | None = None  # a longer sample must have no neighbours
    equal_counts: bool = False  # every rank gets as many micro-batches, if need be of filler
    min_count: int = 0  # of a rank's micro-batches
    count_multiple: int = 1
    min_length: int = 2
    length_multiple: int = 1
    equal_lengths: bool = False  # among a rank's micro-batches


@dataclass(frozen=True)
class Batch:
    """Documents end to end, then any filler. Row `loss_positions[i]` predicts `targets[i]`."""

    input_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], from 0 in each document
    bounds: torch.Tensor  # [documents + 1]
    documents: int  # those that are not filler
    loss_positions: torch.Tensor  # [targets]
    targets: torch.Tensor  # [targets]
    weights: torch.Tensor  # [targets], fp32
    records: torch.Tensor  # [targets] each one's record, or -1 for filler
    sources: torch.Tensor  # [targets]
    media: tuple[tuple[int, Attachment], ...] = ()  # each with its document, in the order of their tokens
    pixels: tuple[Mapping[str, torch.Tensor], ...] = ()  # each of `media`, once it is loaded


def pack(samples: Sequence[Sample], packing: Packing, *, rank: int = 0, ranks: int = 1) -> list[Batch]:
    """One rank's micro-batches of a step. Every rank passes all of the step's samples."""
    hands = _deal(samples, ranks)
    mine = _fill(hands[rank], packing)
    count = max(len(_fill(hand, packing)) for hand in hands) if packing.equal_counts else len(mine)
    count = _round_up(max(count, packing.min_count), packing.count_multiple)
    mine += [[] for _ in range(count - len(mine))]
    # Groups of like length need the least filler.
    if packing.equal_lengths and all(_allowed(group, packing) for group in _deal(hands[rank], count)):
        mine = _deal(hands[rank], count)
    lengths = [
        _round_up(max(sum(map(len, group)), packing.min_length), packing.length_multiple) for group in mine
    ]
    lengths = [max(lengths)] * count if packing.equal_lengths and count else lengths
    # No filler is longer than a real sample, so its positions exist and change nothing for its neighbours.
    longest = min([*map(len, samples), _LONGEST_FILLER])
    return [_batch(group, length, longest) for group, length in zip(mine, lengths, strict=True)]


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _allowed(group: list[Sample], packing: Packing) -> bool:
    return len(_fill(group, packing)) <= 1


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


def _batch(real: list[Sample], length: int, longest_filler: int) -> Batch:
    missing = length - sum(map(len, real))
    fillers = [min(longest_filler, missing - start) for start in range(0, missing, longest_filler)]
    documents = real + [Sample(np.zeros(n, np.int32), np.zeros(n, np.float32), record=-1) for n in fillers]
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
        documents=len(real),
        loss_positions=integers(targets - 1),
        targets=integers(ids[targets]),
        weights=torch.from_numpy(weights[targets]).float(),
        records=integers(np.array([document.record for document in documents])[owners]),
        sources=integers(np.array([document.source for document in documents])[owners]),
        media=tuple((index, one) for index, document in enumerate(documents) for one in document.media),
    )
