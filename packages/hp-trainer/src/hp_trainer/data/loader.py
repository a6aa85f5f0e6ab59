"""The records of each training step and of an evaluation, as their samples."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

import numpy as np

from hp_data import DataError, Dataset, Sample, StreamedDataset
from hp_mesh import HostGroup
from hp_trainer.config.sections.training import Training
from hp_trainer.data.schedule import Schedule, Step, StreamSchedule
from hp_trainer.errors import StreamFailed

T = TypeVar("T")
Records = list[list[Sample]]  # each record's samples
Steps = Generator[tuple[Step, T], None, None]


class DataLoader:
    """Every rank loads all of a step's records, so their order does not depend on the layout."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def records(self, step: Step) -> Records:
        numbers = self.dataset.order.take(step.cursor, step.records)
        return [self.dataset.corpus.samples([number]) for number in numbers]

    def steps(self, schedule: Schedule, vocabulary: int, ranks: HostGroup | None) -> Steps[Records]:
        """Yield each step with its records. The `ranks` share the reading of a stream."""
        dataset = self.dataset
        if not (isinstance(dataset, StreamedDataset) and isinstance(schedule, StreamSchedule)):
            yield from ((step, self.records(step)) for step in schedule)
            return
        with closing(dataset.reader(schedule.position, vocabulary, ranks)) as reader:
            while any(schedule):
                try:
                    draw = reader.take(schedule.wanted)
                except DataError as error:
                    raise StreamFailed(str(error)) from None
                step, schedule = schedule.taking(draw)
                yield step, dataset.numbered(draw, step.cursor)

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


def prepared(steps: Steps[Records], prepare: Callable[[Records], T], *, prefetch: bool) -> Steps[T]:
    """Yield each step with its prepared records. With `prefetch`, a thread gets them a step ahead."""
    ready = ((step, prepare(records)) for step, records in steps)
    with closing(steps), ThreadPoolExecutor(1) as worker:
        if not prefetch:
            yield from ready
            return
        ahead = worker.submit(next, ready, None)
        while current := ahead.result():
            ahead = worker.submit(next, ready, None)
            yield current
