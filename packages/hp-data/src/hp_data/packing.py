"""A step's samples as one rank's micro-batches. Labels are shifted here, and only here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from hp_data.dealing import Packing, micro_batches, round_up
from hp_data.media import Attachment
from hp_data.prefixes import Chain
from hp_data.samples import Sample

_LONGEST_FILLER = 256


@dataclass(frozen=True)
class Batch:
    """Documents end to end, then any filler. Row `loss_positions[i]` predicts `targets[i]`.

    A document's first `shared` tokens are those of the document before it, and have no rows of their own.
    """

    input_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], each token's place in its document
    bounds: torch.Tensor  # [documents + 1] of their own rows
    shared: torch.Tensor  # [documents], all 0 unless `Packing.min_shared` is set
    documents: int  # those that are not filler
    loss_positions: torch.Tensor  # [targets]
    targets: torch.Tensor  # [targets]
    weights: torch.Tensor  # [targets], fp32
    records: torch.Tensor  # [targets] the first record that has each, or -1 for filler
    sources: torch.Tensor  # [targets]
    samples: tuple[Sample, ...] = ()  # the documents that are not filler
    media: tuple[tuple[int, Attachment], ...] = ()  # each with its document, in the order of their tokens
    pixels: tuple[Mapping[str, torch.Tensor], ...] = ()  # each of `media`, once it is loaded


def pack(samples: Sequence[Sample], packing: Packing, *, rank: int = 0, ranks: int = 1) -> list[Batch]:
    """One rank's micro-batches of a step. Every rank passes all of the step's samples."""
    mine = micro_batches(samples, packing, rank, ranks)
    lengths = [round_up(max(group.tokens, packing.min_length), packing.length_multiple) for group in mine]
    lengths = [max(lengths)] * len(mine) if packing.equal_lengths and mine else lengths
    # No filler is longer than a real sample, so its positions exist and change nothing for its neighbours.
    longest = min([*map(len, samples), _LONGEST_FILLER])
    return [_batch(group, length, longest, packing) for group, length in zip(mine, lengths, strict=True)]


def _batch(real: Chain, length: int, longest_filler: int, packing: Packing) -> Batch:
    missing = length - real.tokens
    sizes = [min(longest_filler, missing - start) for start in range(0, missing, longest_filler)]
    fillers = [Sample(np.zeros(n, np.int32), np.zeros(n, np.float32), record=-1) for n in sizes]
    chain = Chain([*real.samples, *fillers], [*real.shared, *[0] * len(fillers)])
    bounds, shared = np.cumsum([0, *chain.own]), np.array(chain.shared)
    ids = np.concatenate([sample.input_ids[at:] for sample, at in zip(chain.samples, shared, strict=True)])
    *columns, weights = map(np.concatenate, zip(*_targets(chain, bounds), strict=True))
    table = np.stack(columns)
    if not len(weights):
        # Filler keeps one target, of weight 0, so that its backward reaches every collective.
        first = chain.samples[0]
        table, weights = np.array([[0], [ids[1]], [first.source], [first.record]]), np.zeros(1)
    elif shared.any():
        # A source's targets stay apart from another's, since each source's loss is reported.
        _, firsts, same = np.unique(table[:3], axis=1, return_index=True, return_inverse=True)
        table, weights = table[:, firsts], np.bincount(same.ravel(), weights)
    rows, targets, sources, records = map(_integers, table)
    return Batch(
        input_ids=_integers(ids),
        positions=_integers(np.arange(len(ids)) - np.repeat(bounds[:-1] - shared, chain.own)),
        bounds=_integers(bounds),
        shared=_integers(shared),
        documents=len(real),
        loss_positions=rows,
        targets=targets,
        weights=torch.from_numpy(weights.astype(np.float32)),
        records=records,
        sources=sources,
        samples=tuple(real.samples),
        media=tuple(_own_media(real, packing)),
    )


def _integers(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int64))


def _targets(chain: Chain, bounds: NDArray[np.int64]) -> Iterator[tuple[np.ndarray, ...]]:
    """For each document, its targets' rows, tokens, sources, records and weights."""
    rows = np.zeros(0, np.int64)
    for index, (sample, shared) in enumerate(zip(chain.samples, chain.shared, strict=True)):
        rows = np.concatenate([rows[:shared], np.arange(bounds[index], bounds[index + 1])])
        before = np.flatnonzero(sample.weights[1:])
        origin = (np.full(len(before), number) for number in (sample.source, sample.record))
        yield rows[before], sample.input_ids[before + 1], *origin, sample.weights[before + 1]


def _own_media(chain: Chain, packing: Packing) -> Iterator[tuple[int, Attachment]]:
    for index, (sample, shared) in enumerate(zip(chain.samples, chain.shared, strict=True)):
        taken = (
            int(np.isin(sample.input_ids[:shared], list(packing.media_tokens)).sum()) if sample.media else 0
        )
        for medium in sample.media:
            if taken <= 0:
                yield index, medium
            taken -= medium.slots
