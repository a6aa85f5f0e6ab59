"""A global batch: all ranks' samples, packed into this rank's micro-batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hp_data import Batch, MediaReader, Packing, Sample, pack
from hp_losses import multi_token_scales
from hp_mesh import Axis, to_device
from hp_models import HeadTask, LossNormalizer, Reweighting

_MEDIA_DECODERS = 8


@dataclass(frozen=True)
class BatchWithTask(Batch):
    """A micro-batch whose head does more than the cross-entropy. Only hp's own engines read `task`."""

    task: HeadTask | None = None


@dataclass(frozen=True, eq=False)
class GlobalBatch(Sequence[Sample]):
    """It is the sequence of its samples. Only `micro_batches` differs between ranks."""

    samples: list[Sample]
    micro_batches: list[Batch]
    source_weights: Tensor  # [sources] the total weight of each source's targets, in fp64
    normalizer: LossNormalizer
    packing: Packing
    packed_for: Packing | None = None  # the module's own, of which `packing` may be a variant
    terms: tuple[str, ...] = ()  # those that the micro-batches' tasks add to the loss
    keeps_losses: bool = False  # whether a backward pass brings each target's cross-entropy to every rank

    @classmethod
    def pack(
        cls,
        samples: Sequence[Sample],
        packing: Packing,
        dp: Axis,
        mtp_depth: int = 0,
        media: MediaReader | None = None,
    ) -> "GlobalBatch":
        """Balance the samples over the data-parallel ranks, pack this rank's, and decode their media."""
        # Copies let one sample be told from another by identity, even if the caller gave it twice.
        samples = [replace(sample) for sample in samples]
        weights = np.zeros(1 + max((sample.source for sample in samples), default=0))
        for sample in samples:
            weights[sample.source] += sample.weights.sum(dtype=np.float64)
        scales = multi_token_scales([torch.from_numpy(s.weights) for s in samples if mtp_depth], mtp_depth)
        batches = pack(samples, packing, rank=dp.rank, ranks=dp.size)
        normalizer = LossNormalizer(float(weights.sum()), len(samples), scales)
        return cls(
            samples,
            _decoded(batches, media) if media else batches,
            torch.from_numpy(weights),
            normalizer,
            packing,
        )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.samples[index]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    def suits(self, packing: Packing, group_size: int) -> bool:
        """Return whether it was packed for the module that has this `packing`, with such groups together."""
        return self.packed_for is packing and group_size in (1, self.packing.group_size)

    @cached_property
    def target_counts(self) -> list[int]:
        return [int(np.count_nonzero(sample.weights)) for sample in self.samples]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.samples))

    @property
    def targets(self) -> int:
        return sum(self.target_counts)

    def source_sums(self, losses: Sequence[Tensor], device: torch.device) -> Tensor:
        """Return this rank's weighted sums [sources] of each micro-batch's `losses` [targets]."""
        sums = torch.zeros(len(self.source_weights), device=device)
        for batch, own in zip(self.micro_batches, losses, strict=True):
            # This is a product because index_add_ would add in any order on a GPU.
            shares = (batch.sources == torch.arange(len(sums))[:, None]) * batch.weights
            sums += (to_device(shares, device) * own).sum(1)
        return sums

    def terms_of(self, found: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """Return the terms that an engine has `found`, with zeros for a task's where it ran no head."""
        return {name: torch.zeros((), device=device) for name in self.terms} | dict(found)

    def unpack(self, losses: Sequence[Tensor], device: torch.device) -> Tensor:
        """Return this rank's `losses` among all samples' targets, in order, with zeros for other ranks'."""
        flat = torch.zeros(sum(self.target_counts), device=device)
        for batch, places, own in zip(self.micro_batches, self.places, losses, strict=True):
            flat[to_device(places, device)] = own[to_device(batch.target_index, device)]
        return flat

    def reweighted(self, weights: Tensor) -> "GlobalBatch":
        """Return the batch whose loss is the sum of `weights` [all targets] times the cross-entropies."""
        batches = [replace(b, weights=self.merged(at, weights)) for at, b in enumerate(self.micro_batches)]
        return replace(self, micro_batches=batches, normalizer=LossNormalizer(1.0, len(self)))

    def merged(self, at: int, weights: Tensor) -> Tensor:
        """Return one micro-batch's part of `weights` [all targets]. A shared target gets its samples' sum."""
        batch = self.micro_batches[at]
        return torch.zeros_like(batch.weights).index_add_(0, batch.target_index, weights[self.places[at]])

    def with_tasks(
        self, tasks: Sequence[HeadTask | None], *, terms: tuple[str, ...] = (), keeps_losses: bool = False
    ) -> "GlobalBatch":
        """Return the batch with a task for the head in each micro-batch."""
        batches: list[Batch] = []
        for batch, task in zip(self.micro_batches, tasks, strict=True):
            weights = torch.ones_like(batch.weights) if isinstance(task, Reweighting) else batch.weights
            batches.append(BatchWithTask(**vars(replace(batch, weights=weights)) | dict[str, Any](task=task)))
        return replace(self, micro_batches=batches, terms=terms, keeps_losses=keeps_losses)

    def places_of(self, indices: Iterable[int]) -> Tensor:
        """Return where the targets of the samples at `indices` stand among all samples' targets."""
        spans = (torch.arange(self._starts[index], self._starts[index + 1]) for index in indices)
        return torch.cat([torch.zeros(0, dtype=torch.long), *spans])

    @cached_property
    def places(self) -> list[Tensor]:
        """For each micro-batch, where its samples' targets stand among all samples' targets."""
        index_of = {id(sample): index for index, sample in enumerate(self.samples)}
        return [self.places_of(index_of[id(sample)] for sample in b.samples) for b in self.micro_batches]

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(self.target_counts, initial=0))


def _decoded(batches: list[Batch], media: MediaReader) -> list[Batch]:
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MEDIA_DECODERS)) as pool:
        pixels = [pool.map(media.load, [one for _, one in batch.media]) for batch in batches]
        return [replace(batch, pixels=tuple(own)) for batch, own in zip(batches, pixels, strict=True)]
