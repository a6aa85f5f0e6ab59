"""Builds the tensors of one rank's micro-batches. Labels are shifted here, and only here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from hp_data.packing.load_balancing import Packing, micro_batches, round_up
from hp_data.packing.prefixes import PrefixSharedPack
from hp_data.schema import Attachment, Sample

_MAX_PADDING_DOCUMENT = 256


@dataclass(frozen=True)
class Batch:
    """A packed micro-batch: documents end to end, followed by any documents of padding.

    The token at `loss_positions[i]` predicts `targets[i]`. A document's first `shared` tokens are those of
    the document before it, and are not repeated in `input_ids`. Where that makes targets of several samples
    coincide, they are merged into one with the sum of their weights. Indexing a value for each target with
    `target_index` takes them apart again: sample after sample, each in token order.
    """

    input_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], each token's position in its document
    bounds: torch.Tensor  # [documents + 1], where each document starts, then the length (cu_seqlens)
    shared: torch.Tensor  # [documents], all 0 unless `Packing.min_shared` is set
    documents: int  # how many are not padding
    loss_positions: torch.Tensor  # [targets]
    targets: torch.Tensor  # [targets]
    weights: torch.Tensor  # [targets], fp32
    records: torch.Tensor  # [targets], the first record that has each target, or -1 for padding
    sources: torch.Tensor  # [targets]
    samples: tuple[Sample, ...] = ()  # the very objects that were passed to `pack`, in document order
    media: tuple[tuple[int, Attachment], ...] = ()  # each with its document's index, in token order
    pixels: tuple[Mapping[str, torch.Tensor], ...] = ()  # the tensors of `media`, once they are loaded
    # [targets of `samples`], the index of each in `targets`
    target_index: torch.Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))


def pack(samples: Sequence[Sample], packing: Packing, *, rank: int = 0, ranks: int = 1) -> list[Batch]:
    """Return the micro-batches of one rank for a step. Every rank passes all of the step's samples."""
    groups = micro_batches(samples, packing, rank, ranks)
    lengths = [
        round_up(max(group.computed_tokens, packing.min_length), packing.length_multiple) for group in groups
    ]
    lengths = [max(lengths)] * len(groups) if packing.equal_lengths and groups else lengths
    # Padding documents are no longer than any sample, so that the model has their positions and they
    # change nothing that depends on the longest document.
    longest = min([*map(len, samples), _MAX_PADDING_DOCUMENT])
    return [_batch(group, length, longest, packing) for group, length in zip(groups, lengths, strict=True)]


def _batch(real: PrefixSharedPack, length: int, longest_padding: int, packing: Packing) -> Batch:
    missing = length - real.computed_tokens
    sizes = [min(longest_padding, missing - start) for start in range(0, missing, longest_padding)]
    padding = [Sample(np.zeros(n, np.int32), np.zeros(n, np.float32), record=-1) for n in sizes]
    padded = PrefixSharedPack([*real.samples, *padding], [*real.shared, *[0] * len(padding)])
    bounds, shared = np.cumsum([0, *padded.computed_lengths]), np.array(padded.shared)
    ids = np.concatenate([sample.input_ids[at:] for sample, at in zip(padded.samples, shared, strict=True)])
    *columns, weights = map(np.concatenate, zip(*_targets(padded, bounds), strict=True))
    table, target_index = np.stack(columns), np.arange(len(weights))
    if not len(weights):
        # A batch of padding keeps one target of weight 0, so that its backward reaches every collective.
        first = padded.samples[0]
        table, weights = np.array([[0], [ids[1]], [first.source], [first.record]]), np.zeros(1)
    elif shared.any():
        # Targets of different sources are not merged, since each source's loss is reported.
        _, firsts, inverse = np.unique(table[:3], axis=1, return_index=True, return_inverse=True)
        target_index = inverse.ravel()
        table, weights = table[:, firsts], np.bincount(target_index, weights)
    loss_positions, targets, sources, records = map(_int64, table)
    return Batch(
        input_ids=_int64(ids),
        positions=_int64(np.arange(len(ids)) - np.repeat(bounds[:-1] - shared, padded.computed_lengths)),
        bounds=_int64(bounds),
        shared=_int64(shared),
        documents=len(real),
        loss_positions=loss_positions,
        targets=targets,
        weights=torch.from_numpy(weights.astype(np.float32)),
        records=records,
        sources=sources,
        samples=tuple(real.samples),
        media=tuple(_unshared_media(real, packing)),
        target_index=_int64(target_index),
    )


def _int64(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int64))


def _targets(group: PrefixSharedPack, bounds: NDArray[np.int64]) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield, for each document, its targets' loss positions, token ids, sources, records and weights."""
    offsets = np.zeros(0, np.int64)  # of the document's tokens in the batch, shared ones included
    for index, (sample, shared) in enumerate(zip(group.samples, group.shared, strict=True)):
        offsets = np.concatenate([offsets[:shared], np.arange(bounds[index], bounds[index + 1])])
        before = np.flatnonzero(sample.weights[1:])
        origin = (np.full(len(before), number) for number in (sample.source, sample.record))
        yield offsets[before], sample.input_ids[before + 1], *origin, sample.weights[before + 1]


def _unshared_media(group: PrefixSharedPack, packing: Packing) -> Iterator[tuple[int, Attachment]]:
    """Yield the images and videos that are not in a shared prefix, each with its document's index."""
    for index, (sample, shared) in enumerate(zip(group.samples, group.shared, strict=True)):
        shared_slots = (
            int(np.isin(sample.input_ids[:shared], list(packing.media_tokens)).sum()) if sample.media else 0
        )
        for medium in sample.media:
            if shared_slots <= 0:
                yield index, medium
            shared_slots -= medium.slots
