"""Joins the tokenized records of several sources under one numbering."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from hp_data.config import DataConfig, Source
from hp_data.dataset.cache import TokenStore, open_store
from hp_data.encoding.encoder import Flag
from hp_data.errors import DataError
from hp_data.parsing.reading import records_at
from hp_data.schema.records import Origin, Record
from hp_data.schema.samples import Sample
from hp_data.wording import counted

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
    ) -> None:
        self.names, self._sources, self._evaluation = _names(sources), sources, evaluation
        self.stores = [
            open_store(source.address, tokenizer, config, evaluation=evaluation) for source in sources
        ]
        for store in self.stores:
            _refuse_heavy_losses(store, config)
        tables = [store.records for store in self.stores]
        # A single source's table stays memory-mapped.
        self.records = tables[0] if len(tables) == 1 else np.concatenate(tables)
        self.starts = np.cumsum([0, *(len(store.records) for store in self.stores)])

    def kept(self, source: int) -> RecordNumbers:
        """Return the numbers of a source's records that have at least one sample."""
        return np.flatnonzero(self.stores[source].records["samples"]) + int(self.starts[source])

    def flagged(self, flag: Flag) -> NDArray[np.bool_]:
        """Return a mask of the records that have `flag`."""
        return np.asarray(self.records["flags"] & int(flag) != 0)

    def samples(self, records: Iterable[int]) -> list[Sample]:
        """Return the samples of these records, as one flat list in order."""
        found = []
        for record in map(int, records):
            source, index = self._find(record)
            found += self.stores[source].samples(index, record=record, source=source)
        return found

    def read(self, records: Iterable[int], config: DataConfig) -> list[Record]:
        """Read these records again from their sources, to be answered, and return them in file order."""
        places, found = {self._find(record) for record in records}, []
        for source in sorted({source for source, _ in places}):
            wanted = {index for other, index in places if other == source}
            found += records_at(self._sources[source].address, config, wanted, evaluation=self._evaluation)
        return found

    def origin(self, record: int) -> Origin:
        source, index = self._find(record)
        return self.stores[source].origin(index)

    def digest(self, records: RecordNumbers) -> str:
        """Return a hash that changes with these records' tokens, weights or order, and with nothing else."""
        return hashlib.sha256(self.records["hash"][records].tobytes()).hexdigest()

    def _find(self, record: int) -> tuple[int, int]:
        source = int(np.searchsorted(self.starts, record, side="right")) - 1
        return source, record - int(self.starts[source])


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
