"""A step's records as this rank's micro-batches, and their losses as sums for each source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from hp_data import Batch, Corpus, Dataset, Packing, Sample, pack
from hp_losses import rank_average_scales
from hp_mesh import MeshContext
from hp_monitor import StepSizes
from hp_trainer.config.schema import Training
from hp_trainer.schedule import Step


@dataclass(frozen=True)
class Work:
    """`batches` are this rank's; the rest is about all ranks, and known before the forward pass."""

    batches: list[Batch]
    records: list[int]
    sizes: StepSizes
    weights: torch.Tensor  # [sources] each one's total target weight

    def sums(self, losses: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        """[sources] this rank's weighted loss sums."""
        sums = torch.zeros(len(self.weights), device=device)
        for batch, per_row in zip(self.batches, losses, strict=True):
            # A product, where index_add_ would add in any order on a GPU.
            shares = (batch.sources == torch.arange(len(sums))[:, None]) * batch.weights
            sums += (shares.to(device, non_blocking=True) * per_row).sum(1)
        return sums


class Feed:
    def __init__(self, dataset: Dataset, packing: Packing, mesh: MeshContext, training: Training) -> None:
        self.dataset, self._packing, self._mesh, self._training = dataset, packing, mesh, training

    def training(self, step: Step) -> Work:
        corpus, records = self.dataset.corpus, self.dataset.order.take(step.cursor, step.records)
        groups = [corpus.samples([record]) for record in records]
        if self._training.loss_aggregation == "rank_average":
            scales = rank_average_scales(
                torch.from_numpy(corpus.records["weight"][records]), self._mesh.dp_size
            )
            groups = [
                [replace(sample, weights=sample.weights * np.float32(scale)) for sample in group]
                for group, scale in zip(groups, scales.tolist(), strict=True)
            ]
        return self._work(corpus, records.tolist(), [sample for group in groups for sample in group])

    def evaluation(self) -> Iterator[Work]:
        corpus, records, size = (
            self.dataset.eval_corpus,
            self.dataset.eval_records,
            self._training.global_batch_size,
        )
        if self._training.eval_iters:
            # In turns, so that a limit does not leave the later sources out.
            sources = np.searchsorted(corpus.starts, records, side="right")
            turns = np.arange(len(records)) - np.searchsorted(sources, sources)
            records = records[np.argsort(turns, kind="stable")][: self._training.eval_iters * size]
        for start in range(0, len(records), size):
            chosen = records[start : start + size].tolist()
            yield self._work(corpus, chosen, corpus.samples(chosen))

    def _work(self, corpus: Corpus, records: list[int], samples: list[Sample]) -> Work:
        weights = torch.zeros(len(corpus.names), dtype=torch.float64)
        for sample in samples:
            weights[sample.source] += sample.weights.sum(dtype=np.float64)
        supervised = sum(int(np.count_nonzero(sample.weights)) for sample in samples)
        batches = pack(samples, self._packing, rank=self._mesh.dp_rank, ranks=self._mesh.dp_size)
        return Work(batches, records, StepSizes(len(records), sum(map(len, samples)), supervised), weights)


def by_source(
    prefix: str, names: Sequence[str], sums: torch.Tensor, weights: torch.Tensor
) -> dict[str, float]:
    """The mean loss of each source that had targets, if there are several sources."""
    rows = zip(names, sums.tolist(), weights.tolist(), strict=True)
    return {f"{prefix}/{name}": total / weight for name, total, weight in rows if weight and len(names) > 1}
