"""Joins the tokenized records of several sources under one numbering."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from hp_base import counted
from hp_data.config import DataConfig, Source
from hp_data.dataset.cache import TokenStore, open_store
from hp_data.dataset.tokenizing import too_long
from hp_data.encoding.encoder import Flag
from hp_data.errors import DataError, bad_record
from hp_data.parsing.reading import records_at
from hp_data.schema import Origin, Record, Sample
from hp_data.sources.locate import LocatedSource

RecordNumbers = NDArray[np.int64]
_MAX_SHARE_LOSING_TARGETS = 0.05


class Corpus:
    """The tokenized records of several sources.

    Records are numbered from 0 in file order, source after source. Dropped ones keep their numbers.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        tokenizer: PreTrainedTokenizerBase,
        config: DataConfig,
        *,
        evaluation: bool = False,
        located: Sequence[LocatedSource] = (),
    ) -> None:
        """`located` has what is read in place of each source, such as the head of a stream."""
        self.names, self._evaluation = _names(sources), evaluation
        self._sources: Sequence[str | LocatedSource] = located or [source.address for source in sources]
        self.stores = [open_store(one, tokenizer, config, evaluation=evaluation) for one in self._sources]
        if config.refuses_long_records:
            _refuse_long_records(self.stores, config)
        for store in self.stores:
            _refuse_heavy_losses(store, config)
        self.records = _joined([store.records for store in self.stores])
        self.starts = np.cumsum([0, *(len(store.records) for store in self.stores)])
        self._kept = np.flatnonzero(self.records["samples"])
        self.left_out_copies = self._kept[:0]
        if config.deduplicate:
            first = self.first_of_each(self._kept, "hash")
            self._kept, self.left_out_copies = first, np.setdiff1d(self._kept, first)

    def kept(self, source: int | None = None) -> RecordNumbers:
        """Return the numbers of the records, or a source's, that have a sample and are not left out."""
        if source is None:
            return self._kept
        first, end = np.searchsorted(self._kept, self.starts[source : source + 2])
        return self._kept[first:end]

    def first_of_each(self, records: RecordNumbers, column: str) -> RecordNumbers:
        """Return these records without those whose value in `column` an earlier one has."""
        return records[np.sort(np.unique(self.records[column][records], return_index=True)[1])]

    def prompts_of(self, records: RecordNumbers) -> tuple[NDArray[Any], NDArray[np.uint8], RecordNumbers]:
        """Return these records' prompts, each one's `Use`, and the index in `records` of each one's owner."""
        indices = np.full(len(self.records), -1)
        indices[records] = np.arange(len(records))
        owners = np.repeat(indices, self.records["prompts"])
        prompts, uses = _joined([s.prompts for s in self.stores]), _joined([s.uses for s in self.stores])
        return prompts[owners >= 0], uses[owners >= 0], owners[owners >= 0]

    def flagged(self, flag: Flag) -> NDArray[np.bool_]:
        """Return a mask of the records that have `flag`."""
        return np.asarray(self.records["flags"] & int(flag) != 0)

    def samples(self, records: Iterable[int]) -> list[Sample]:
        """Return the samples of these records, as one flat list in order."""
        found = []
        for record in map(int, records):
            source, index = self.place(record)
            found += self.stores[source].samples(index, record=record, source=source)
        return found

    def read(self, records: Iterable[int], config: DataConfig) -> list[Record]:
        """Read these records again from their sources, to be answered, and return them in file order."""
        places, found = {self.place(record) for record in records}, []
        for source in sorted({source for source, _ in places}):
            wanted = {index for other, index in places if other == source}
            found += records_at(self._sources[source], config, wanted, evaluation=self._evaluation)
        return found

    def origin(self, record: int) -> Origin:
        source, index = self.place(record)
        return self.stores[source].origin(index)

    def digest(self, records: RecordNumbers) -> str:
        """Return a hash that changes with these records' tokens, weights or order, and with nothing else."""
        return hashlib.sha256(self.records["hash"][records].tobytes()).hexdigest()

    def place(self, record: int) -> tuple[int, int]:
        """Return the index of a record's source, and its own index there."""
        source = int(np.searchsorted(self.starts, record, side="right")) - 1
        return source, record - int(self.starts[source])


def _joined(tables: list[NDArray[Any]]) -> NDArray[Any]:
    """Concatenate tables. A single one stays memory-mapped."""
    return tables[0] if len(tables) == 1 else np.concatenate(tables)


def _names(sources: Sequence[Source]) -> list[str]:
    """Return a distinct name for each source, taken from its address where it has none."""
    given = [source.name for source in sources if source.name]
    if len(set(given)) < len(given):
        raise DataError(f"two sources have one name: {', '.join(given)}.\nGive each its own.")
    names: list[str] = []
    for number, source in enumerate(sources, 1):
        last = PurePath(source.address.partition("?")[0]).name
        last = last.partition("@")[0] if source.address.startswith("hf://") else last
        name = last if source.address.startswith("iceberg://") else last.partition(".")[0].strip("*")
        names.append(
            source.name or (f"{name or 'source'}_{number}" if not name or name in names + given else name)
        )
    return names


def _refuse_long_records(stores: Sequence[TokenStore], config: DataConfig) -> None:
    """Raise if any record would lose targets at the limit, or is over it under `too_long=error`."""
    flag = Flag.TOO_LONG if config.too_long == "error" else Flag.LOST_TARGETS
    found = [(store, at) for store in stores for at in np.flatnonzero(store.records["flags"] & int(flag))]
    if not found:
        return
    lengths, (store, first) = [int(store.records["length"][at]) for store, at in found], found[0]
    others = f" {counted(len(found) - 1, 'more record', '[is|are] too long.')}" if len(found) > 1 else ""
    fix = (
        "Shorten such records"
        if config.limit_is_context
        else f"Set data.max_seq_len={max(lengths)} to fit all"
    )
    raise bad_record(
        store.origin(int(first)),
        f"{too_long(lengths[0], config)}{others}\n{fix}, or set data.too_long to cut or drop.",
    )


def _refuse_heavy_losses(store: TokenStore, config: DataConfig) -> None:
    """Raise if a source has nothing to train on, or if `auto` would truncate too many of its answers."""
    records, limit = store.records, f"data.max_seq_len={config.max_seq_len}"
    if not len(records):
        raise DataError(f"{store.name} holds no records.\nAdd some, or name another source.")
    flags, longest = records["flags"], int(records["length"].max())
    if not records["samples"].any():
        if len(store.problems) == len(records):
            raise DataError(
                f"{store.name}: every record is broken. The first, {store.origin(0)}: {store.problems[0]}"
            )
        if (flags & int(Flag.LABELLED_BAD)).all():
            raise DataError(f"{store.name}: every answer is labelled bad.\nCheck data.columns.label.")
        if (flags & int(Flag.EQUAL_ANSWERS)).all():
            raise DataError(
                f"{store.name}: the two answers of every pair are equal.\n"
                "Check data.columns.chosen and data.columns.rejected."
            )
        if longest > config.max_seq_len:
            raise DataError(
                f"{store.name}: no record has a target left within {limit}.\n"
                f"Set data.max_seq_len={longest} to fit all."
            )
        raise DataError(
            f"{store.name}: no record has a target, and none is over {limit}.\n"
            "A conversation needs an assistant turn with a weight above 0, and text must not be blank."
        )
    conversations = int(np.count_nonzero(flags & int(Flag.CONVERSATION)))
    losing = np.flatnonzero(flags & int(Flag.LOST_TARGETS))
    if config.too_long == "auto" and len(losing) > _MAX_SHARE_LOSING_TARGETS * conversations:
        raise DataError(
            f"{store.name}: {len(losing):,} of {counted(conversations, 'conversation')} would lose targets "
            f"at {limit} (the first is {store.origin(int(losing[0]))}).\n"
            f"Set data.max_seq_len={int(records['length'][losing].max())} to fit all, "
            "or data.too_long to cut or drop."
        )
