"""The records of each training step and of an evaluation, as their samples."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np

from hp_data import Dataset, Sample
from hp_trainer.config.sections.training import Training
from hp_trainer.data.schedule import Step

T = TypeVar("T")
Records = list[list[Sample]]  # each record's samples


class DataLoader:
    """Every rank loads all of a step's records, so their order does not depend on the layout."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def records(self, step: Step) -> Records:
        numbers = self.dataset.order.take(step.cursor, step.records)
        return [self.dataset.corpus.samples([number]) for number in numbers]

    def batches(
        self, steps: Iterable[Step], prepare: Callable[[Records], T], *, prefetch: bool
    ) -> Generator[T, None, None]:
        """Yield each step's prepared records. With `prefetch`, a thread prepares them a step ahead."""

        def load(step: Step) -> T:
            return prepare(self.records(step))

        if not prefetch:
            yield from map(load, steps)
            return
        with ThreadPoolExecutor(1) as worker:
            for current, _ in pairwise(chain((worker.submit(load, step) for step in steps), [None])):
                assert current
                yield current.result()

    def held_out(self, most: int | None) -> list[int]:
        """Return the evaluation records' numbers. Under a limit the sources take turns, so each has some."""
        numbers = self.dataset.eval_records
        if most:
            sources = np.searchsorted(self.dataset.eval_corpus.starts, numbers, side="right")
            turns = np.arange(len(numbers)) - np.searchsorted(sources, sources)
            numbers = numbers[np.argsort(turns, kind="stable")][:most]
        return list(map(int, numbers))

    def evaluation(self, training: Training) -> Iterator[Records]:
        """Yield the evaluation records, a global batch at a time."""
        for numbers in self.evaluation_batches(training):
            yield [self.dataset.eval_samples(number) for number in numbers]

    def evaluation_batches(self, training: Training) -> list[list[int]]:
        size = training.global_batch_size
        numbers = self.held_out(training.eval_iters and training.eval_iters * size)
        return [numbers[start : start + size] for start in range(0, len(numbers), size)]
