"""The records of each training step and of an evaluation, as their samples."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hp_data import DataError, Dataset, Dealer, Sample, StreamedDataset, deal_records
from hp_mesh import Axis, HostGroup
from hp_trainer.config.sections.training import Training
from hp_trainer.data.schedule import Schedule, Step, StreamSchedule
from hp_trainer.errors import StreamFailed

T = TypeVar("T")
Records = list[list[Sample]]  # each record's samples
Steps = Generator[tuple[Step, T], None, None]

# Up to so many data-parallel ranks, each reads the whole step. That spares a collective, and keeps records
# with a common prefix on one rank.
MOST_RANKS_READING_ALL = 8


class Share(Records):
    """The records of a step that are one data-parallel rank's own. It may have none."""


class DataLoader:
    """A step has the same records in any layout. With `dp`, each of many ranks reads only its `Share`."""

    def __init__(self, dataset: Dataset, dp: Axis | None = None) -> None:
        self.dataset, self._dp = dataset, dp if dp and dp.size > MOST_RANKS_READING_ALL else None

    def records(self, step: Step) -> Records:
        corpus, numbers = self.dataset.corpus, self.dataset.order.take(step.cursor, step.records)
        if not self._dp:
            return [corpus.samples([number]) for number in numbers]
        owners = self._owners(corpus.records["tokens"][numbers], corpus.records["samples"][numbers])
        return Share(corpus.samples([number]) for number in numbers[owners == self._dp.rank])

    def _owners(self, tokens: ArrayLike, samples: ArrayLike) -> Any:
        """Return the data-parallel rank of each of a step's records, from the tokens and samples of each."""
        assert self._dp
        return deal_records(np.asarray(tokens, np.int64), np.asarray(samples, np.int64), self._dp.size)

    def _dealer(self, ranks: HostGroup | None) -> Dealer | None:
        if not ((dp := self._dp) and ranks):
            return None
        groups: list[list[int]] = [[] for _ in range(dp.size)]
        for rank, group in enumerate(ranks.on_each_rank(lambda: dp.rank)):
            groups[group].append(rank)
        return Dealer(groups, self._owners)

    def steps(self, schedule: Schedule, vocabulary: int, ranks: HostGroup | None) -> Steps[Records]:
        """Yield each step with its records. The `ranks` share the reading of a stream."""
        dataset = self.dataset
        if not (isinstance(dataset, StreamedDataset) and isinstance(schedule, StreamSchedule)):
            yield from ((step, self.records(step)) for step in schedule)
            return
        dealer = self._dealer(ranks)
        with closing(dataset.reader(schedule.position, vocabulary, ranks)) as reader:
            while any(schedule):
                try:
                    draw = reader.take(schedule.wanted, dealer)
                except DataError as error:
                    raise StreamFailed(str(error)) from None
                step, schedule = schedule.taking(draw)
                records = dataset.numbered(draw, step.cursor)
                yield step, Share(records) if dealer else records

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
