"""The steps of a run that stand for all of them."""

from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from hp_data import Dataset, Packing, Sample, pack
from hp_trainer.config.schema import Config
from hp_trainer.data.schedule import Schedule
from hp_trainer.trainer.model.spec import DataProfile

# A whole epoch is looked at, and at least so many steps.
_FEWEST_STEPS = 1000


@dataclass(frozen=True)
class Workload:
    """The heaviest steps of a run, which decide its memory, and a usual one, which decides its pace."""

    dataset: Dataset
    steps: int
    usual: list[Sample]  # of the step of median size
    fullest: list[Sample]
    heaviest: list[list[Sample]]  # of the step with the longest sample, and the one with the most tokens

    @classmethod
    def of(cls, dataset: Dataset, config: Config, profile: DataProfile) -> "Workload":
        schedule, table = Schedule(config, dataset.order.epoch_size), dataset.corpus.records
        count = max(_FEWEST_STEPS, dataset.order.epoch_size // config.training.global_batch_size + 1)
        steps, tokens, longest = list(islice(schedule, count)), [], []
        for step in steps:
            rows = table[dataset.order.take(step.cursor, step.records)]
            tokens.append(rows["tokens"].sum())
            longest.append(np.minimum(rows["length"], rows["tokens"]).max())
        by_size = np.argsort(tokens)
        usual, fullest = steps[by_size[len(steps) // 2]], steps[by_size[-1]]
        heaviest = list(dict.fromkeys([steps[np.lexsort((tokens, longest))[-1]], fullest]))
        usual_samples, fullest_samples, *heaviest_samples = (
            _as_trained(
                dataset.corpus.samples(dataset.order.take(step.cursor, step.records)), config, profile
            )
            for step in (usual, fullest, *heaviest)
        )
        length = Schedule(config, dataset.epoch_size).stop  # A stream's `order` is only its head's.
        return cls(dataset, length, usual_samples, fullest_samples, heaviest_samples)


def _as_trained(samples: list[Sample], config: Config, profile: DataProfile) -> list[Sample]:
    """Where answers are sampled, give each prompt the longest ones that it may get."""
    if not profile.completions:
        return samples
    found = []
    for sample, token in product(samples, range(profile.completions)):
        answer = np.full(
            profile.longest if profile.turns else config.generation.max_new_tokens, token, np.int32
        )
        ids = np.concatenate([sample.input_ids[: sample.last_answer_start], answer])[: profile.longest]
        found.append(Sample(ids, (np.arange(len(ids)) >= sample.last_answer_start).astype(np.float32)))
    return found


def lengths(samples: list[Sample], config: Config, tokens: int | None, ranks: int) -> list[int]:
    """Return the tokens in each micro-batch of rank 0, which gets the longest sample, before padding."""
    most = config.training.micro_batch_size if config.data.packing else 1
    packing = Packing(max_tokens=tokens, max_samples=most)
    return [len(batch.input_ids) for batch in pack(samples, packing, ranks=ranks)]
