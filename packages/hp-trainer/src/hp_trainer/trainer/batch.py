"""A global batch: all ranks' samples, packed into this rank's micro-batches."""

from collections.abc import Iterator, Sequence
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
from hp_models import LossNormalizer

_MEDIA_DECODERS = 8


@dataclass(frozen=True, eq=False)
class GlobalBatch(Sequence[Sample]):
    """It is the sequence of its samples. Only `micro_batches` differs between ranks."""

    samples: list[Sample]
    micro_batches: list[Batch]
    source_weights: Tensor  # [sources] the total weight of each source's targets, in fp64
    normalizer: LossNormalizer
    packing: Packing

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
        weights = np.zeros(1 + max(sample.source for sample in samples))
        for sample in samples:
            weights[sample.source] += sample.weights.sum(dtype=np.float64)
        scales = multi_token_scales([torch.from_numpy(sample.weights) for sample in samples], mtp_depth)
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

    @cached_property
    def target_counts(self) -> list[int]:
        return [int(np.count_nonzero(sample.weights)) for sample in self.samples]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.samples))

    def source_sums(self, losses: Sequence[Tensor], device: torch.device) -> Tensor:
        """Return this rank's weighted sums [sources] of each micro-batch's `losses` [targets]."""
        sums = torch.zeros(len(self.source_weights), device=device)
        for batch, own in zip(self.micro_batches, losses, strict=True):
            # This is a product because index_add_ would add in any order on a GPU.
            shares = (batch.sources == torch.arange(len(sums))[:, None]) * batch.weights
            sums += (to_device(shares, device) * own).sum(1)
        return sums

    def unpack(self, losses: Sequence[Tensor], device: torch.device) -> Tensor:
        """Return this rank's `losses` among all samples' targets, in order, with zeros for other ranks'."""
        flat = torch.zeros(sum(self.target_counts), device=device)
        for batch, places, own in zip(self.micro_batches, self._places, losses, strict=True):
            flat[places.to(device)] = own[batch.target_index.to(device)]
        return flat

    def reweighted(self, weights: Tensor) -> "GlobalBatch":
        """Return the batch whose loss is the sum of `weights` [all targets] times the cross-entropies."""
        batches = [
            # Samples that share a prefix may share a target, which gets the sum of their weights.
            replace(b, weights=torch.zeros_like(b.weights).index_add_(0, b.target_index, weights[places]))
            for b, places in zip(self.micro_batches, self._places, strict=True)
        ]
        return replace(self, micro_batches=batches, normalizer=LossNormalizer(1.0, len(self)))

    @cached_property
    def _places(self) -> list[Tensor]:
        """For each micro-batch, where its samples' targets stand among all samples' targets."""
        ends = accumulate(self.target_counts)
        spans = {
            id(sample): torch.arange(end - count, end)
            for sample, count, end in zip(self.samples, self.target_counts, ends, strict=True)
        }
        nothing = torch.zeros(0, dtype=torch.long)
        return [
            torch.cat([nothing, *(spans[id(sample)] for sample in b.samples)]) for b in self.micro_batches
        ]


def _decoded(batches: list[Batch], media: MediaReader) -> list[Batch]:
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MEDIA_DECODERS)) as pool:
        pixels = [pool.map(media.load, [one for _, one in batch.media]) for batch in batches]
        return [replace(batch, pixels=tuple(own)) for batch, own in zip(batches, pixels, strict=True)]
