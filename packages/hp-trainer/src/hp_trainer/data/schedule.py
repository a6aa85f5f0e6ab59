"""How long a run is, and its learning rate at each step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from hp_data import Dataset, Draw, Position, Sifted, StreamedDataset
from hp_trainer.checkpoint.state import Progress
from hp_trainer.config.schema import Config


@dataclass(frozen=True)
class Step:
    """One step of a run."""

    number: int  # from 1
    cursor: int  # how many records came before it
    records: int
    ends_epoch: int | None  # the epoch that it ends, from 1
    lr_factor: float
    last: bool
    total: int = 0  # the run's steps, which a stream may only estimate
    stream: dict[str, Any] | None = None  # a stream's position after it
    left_out: Sequence[Sifted] = ()  # the records that the stream has cut or passed over for it


class Schedule:
    """The steps that follow `done` steps over `cursor` records. A step never crosses an epoch's end."""

    def __init__(
        self, config: Config, epoch_size: int, done: int = 0, cursor: int = 0, shift: int = 0
    ) -> None:
        """`cursor` is `shift` more than the records that were trained on."""
        training = config.training
        self._config, self._epoch_size, self._done, self._cursor = config, epoch_size, done, cursor
        self._batch = training.global_batch_size
        self._records: int | None = None
        if training.train_iters:
            self.total = max(training.train_iters, done)
        else:
            samples = training.train_samples
            self._records = samples + shift if samples else _share(training.epochs or 1, epoch_size)
            self.total = done + self._steps_to(self._records)
        self.stop = max(min(self.total, training.stop_at_step or self.total), done)

    @property
    def epochs_done(self) -> int:
        return self._cursor // self._epoch_size

    @property
    def repeats_records(self) -> bool:
        """Whether the steps that are left go past one epoch."""
        return self.stop - self._done > math.ceil(self._epoch_size / self._batch)

    def __iter__(self) -> Iterator[Step]:
        cursor = self._cursor
        for number in range(self._done + 1, self.stop + 1):
            epoch_end = (cursor // self._epoch_size + 1) * self._epoch_size
            end = min(cursor + self._batch, epoch_end, self._records or epoch_end)
            epoch = end // self._epoch_size if end == epoch_end else None
            factor, total = self.lr_factor(number), self.total
            yield Step(number, cursor, end - cursor, epoch, factor, number == total, total)
            cursor = end

    def lr_factor(self, number: int, total: int | None = None) -> float:
        """Return a step's share of the peak rate.

        Warm-up ends on the peak and decay starts there, so no step has the rate 0.
        """
        scheduler, peak = self._config.lr_scheduler, self._config.optimizer.lr
        length = self._config.training.lr_scheduler_iters or total or self.total
        warmup = scheduler.warmup_steps or _share(scheduler.warmup_ratio, length)
        if number <= warmup:
            return number / warmup
        if scheduler.name == "constant":
            return 1.0
        decay_from = (
            max(warmup, length - _share(scheduler.decay_ratio, length)) if scheduler.name == "wsd" else warmup
        )
        progress = min(max((number - 1 - decay_from) / max(length - decay_from, 1), 0), 1)
        height = (1 + math.cos(math.pi * progress)) / 2 if scheduler.name == "cosine" else 1 - progress
        floor = scheduler.min_lr / peak if peak else 0
        return floor + (1 - floor) * height

    def _steps_to(self, records: int) -> int:
        rest_of_epoch = min(-self._cursor % self._epoch_size, max(records - self._cursor, 0))
        epochs, tail = divmod(max(records - self._cursor - rest_of_epoch, 0), self._epoch_size)
        first, each, last = (
            math.ceil(count / self._batch) for count in (rest_of_epoch, self._epoch_size, tail)
        )
        return first + epochs * each + last


class StreamSchedule(Schedule):
    """A stream's epoch ends where its records do, so its size is estimated anew after each step."""

    def __init__(self, config: Config, at: Position, done: int, records: int) -> None:
        cursor = at.epoch * at.epoch_size + at.drawn
        super().__init__(config, at.epoch_size, done, cursor, cursor - records)
        self.position, self.records = at, records

    @property
    def wanted(self) -> int:
        """The records of the next step, unless the epoch ends before."""
        if self._records and (self._config.training.train_samples or self._records % self._epoch_size):
            return min(self._batch, self._records - self._cursor)
        return self._batch

    def taking(self, draw: Draw) -> tuple[Step, "StreamSchedule"]:
        """Return the next step as it has turned out, and the steps that follow it."""
        number, count, at = self._done + 1, len(draw.records), draw.position
        rest = StreamSchedule(self._config, at, number, self.records + count)
        epoch, ending = None if at.drawn else at.epoch, (number == rest.total, rest.total)
        step = Step(
            number, self.records, count, epoch, rest.lr_factor(number), *ending, vars(at), draw.left_out
        )
        return step, rest


def schedule_after(progress: Progress, config: Config, dataset: Dataset) -> Schedule:
    if isinstance(dataset, StreamedDataset):
        return StreamSchedule(config, dataset.position(progress.stream), progress.step, progress.records)
    return Schedule(config, dataset.epoch_size, progress.step, progress.records)


def is_due(count: int, every: int) -> bool:
    """Return whether something that happens `every` so many times, or never at 0, happens at `count`."""
    return every > 0 and count % every == 0


def _share(ratio: float, count: int) -> int:
    """Round up from the decimal that the user wrote, so that 0.07 of 100 is 7, where floats give 8."""
    return math.ceil(Fraction(str(ratio)) * count)
