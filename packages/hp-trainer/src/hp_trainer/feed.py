"""A step's records as this rank's micro-batches, and their losses as named sums."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import torch

from hp_data import Batch, Dataset, Packing, Sample, pack
from hp_losses import multi_token_scales, rank_average_scales
from hp_mesh import MeshContext
from hp_models import Totals
from hp_monitor import StepSizes
from hp_trainer.config.schema import Config
from hp_trainer.engine import Reported
from hp_trainer.schedule import Step

_TERM = "term "
_DECODERS = 8


@dataclass(frozen=True)
class Work:
    """`batches` are this rank's; the rest is about all ranks, and known before the forward pass."""

    batches: list[Batch]
    samples: list[Sample]
    records: list[int]
    weights: torch.Tensor  # [sources] each one's total target weight
    totals: Totals

    @classmethod
    def of(
        cls,
        samples: list[Sample],
        records: list[int],
        sources: int,
        config: Config,
        packing: Packing,
        mesh: MeshContext,
    ) -> "Work":
        weights = torch.zeros(sources, dtype=torch.float64)
        for sample in samples:
            weights[sample.source] += sample.weights.sum(dtype=np.float64)
        scales = multi_token_scales(
            [torch.from_numpy(sample.weights) for sample in samples], config.model.mtp_depth
        )
        batches = pack(samples, packing, rank=mesh.dp.rank, ranks=mesh.dp.size)
        return cls(batches, samples, records, weights, Totals(float(weights.sum()), len(samples), scales))

    @cached_property
    def sizes(self) -> StepSizes:
        supervised = sum(int(np.count_nonzero(sample.weights)) for sample in self.samples)
        return StepSizes(len(self.records), sum(map(len, self.samples)), supervised)

    def sums(self, reported: Reported, device: torch.device) -> dict[str, torch.Tensor]:
        """What this rank adds: under `sources` each one's weighted loss sum, and each further term."""
        sums = torch.zeros(len(self.weights), device=device)
        for batch, per_row in zip(self.batches, reported.per_row, strict=True):
            # A product, where index_add_ would add in any order on a GPU.
            shares = (batch.sources == torch.arange(len(sums))[:, None]) * batch.weights
            sums += (shares.to(device, non_blocking=True) * per_row).sum(1)
        return {"sources": sums} | {_TERM + name: value for name, value in reported.terms.items()}

    def losses(self, summed: Mapping[str, torch.Tensor]) -> dict[str, float]:
        """The metrics, from `sums` over all ranks. The terms add up to the total."""
        terms = {"training/lm_loss": float(summed["sources"].sum() / self.weights.sum())}
        terms |= {
            f"training/{key.removeprefix(_TERM)}": float(v)
            for key, v in summed.items()
            if key.startswith(_TERM)
        }
        return {"training/total_loss": sum(terms.values())} | terms


class Feed:
    def __init__(
        self,
        dataset: Dataset,
        config: Config,
        needs: Packing,
        micro_batch_tokens: int | None,
        mesh: MeshContext,
    ) -> None:
        self.dataset, self._mesh, self._config = dataset, mesh, config
        most = config.training.micro_batch_size if config.data.packing else 1
        self._packing = replace(
            needs, max_tokens=micro_batch_tokens, max_samples=most, media_tokens=dataset.media_tokens
        )

    def works(self, steps: Iterable[Step]) -> Generator[Work, None, None]:
        """With media or an accelerator, each step's is made while the step before it runs."""
        if self.dataset.config.media is None and self._mesh.device.type == "cpu":
            yield from map(self.training, steps)
            return
        with ThreadPoolExecutor(1) as worker:
            asked = (worker.submit(self.training, step) for step in steps)
            for current, _ in pairwise(chain(asked, [None])):
                assert current
                yield current.result()

    def training(self, step: Step) -> Work:
        corpus, records = self.dataset.corpus, self.dataset.order.take(step.cursor, step.records)
        groups = [corpus.samples([record]) for record in records]
        if self._config.training.loss_aggregation == "rank_average":
            scales = rank_average_scales(
                torch.from_numpy(corpus.records["weight"][records]), self._mesh.dp.size
            )
            groups = [
                [replace(sample, weights=sample.weights * np.float32(scale)) for sample in group]
                for group, scale in zip(groups, scales.tolist(), strict=True)
            ]
        samples = [sample for group in groups for sample in group]
        return self._work(samples, records.tolist(), len(corpus.names))

    def evaluation(self) -> Iterator[Work]:
        corpus, records, training = self.dataset.eval_corpus, self.dataset.eval_records, self._config.training
        size = training.global_batch_size
        if training.eval_iters:
            # In turns, so that a limit does not leave the later sources out.
            sources = np.searchsorted(corpus.starts, records, side="right")
            turns = np.arange(len(records)) - np.searchsorted(sources, sources)
            records = records[np.argsort(turns, kind="stable")][: training.eval_iters * size]
        for start in range(0, len(records), size):
            chosen = records[start : start + size].tolist()
            yield self._work(corpus.samples(chosen), chosen, len(corpus.names))

    def _work(self, samples: list[Sample], records: list[int], sources: int) -> Work:
        work, reader = (
            Work.of(samples, records, sources, self._config, self._packing, self._mesh),
            self.dataset.config.media,
        )
        if reader is None:
            return work
        with ThreadPoolExecutor(min(torch.get_num_threads(), _DECODERS)) as pool:
            pixels = [pool.map(reader.load, [one for _, one in batch.media]) for batch in work.batches]
            return replace(
                work, batches=[replace(b, pixels=tuple(p)) for b, p in zip(work.batches, pixels, strict=True)]
            )


def by_source(
    prefix: str, names: Sequence[str], sums: torch.Tensor, weights: torch.Tensor
) -> dict[str, float]:
    """The mean loss of each source that had targets, if there are several sources."""
    rows = zip(names, sums.tolist(), weights.tolist(), strict=True)
    return {f"{prefix}/{name}": total / weight for name, total, weight in rows if weight and len(names) > 1}
