"""Opens streamed sources as a data set, whose corpus holds their heads."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hp_base import digest
from hp_data.config import DataConfig, Source
from hp_data.dataset.corpus import Corpus
from hp_data.dataset.loading import Dataset, Sources, assemble, checked_sources
from hp_data.dataset.prompts import PROMPT, PromptSet, Use
from hp_data.errors import DataError, as_data_error
from hp_data.parsing.reading import parser_for
from hp_data.parsing.shapes import RecordParser
from hp_data.schema import Origin, Record, Sample
from hp_data.sources.locate import pin_source
from hp_data.sources.saved import from_json
from hp_data.streaming.files import Store
from hp_data.streaming.head import Head
from hp_data.streaming.reader import Cursor, Draw, Feed, Position, StreamReader
from hp_data.streaming.shards import Shards
from hp_data.streaming.sieve import Sieve, Sifted
from hp_data.streaming.windows import Alone, Ranks, Windows

_FORMAT_VERSION = 1
_STEPS_KEPT = 4  # A run reads at most two steps ahead.


class AllBut(PromptSet):
    """What a stream may have trained on, which is any prompt but those that were kept from it."""

    def saw(self, record: Record, config: DataConfig) -> bool:
        return not super().saw(record, config)


class SavedStream(NamedTuple):
    """What `StreamedDataset.as_json` has written."""

    heads: list[Head]
    unseen: AllBut
    seen: PromptSet  # the evaluation prompts that training was known to have

    @classmethod
    def read(cls, file: Path) -> "SavedStream":
        errors = (OSError, ValueError, KeyError, TypeError)
        with as_data_error(
            errors, f"{file} cannot be read", "Restore it, or upgrade hp if a later one wrote it."
        ):
            stored = json.loads(file.read_bytes(), object_hook=from_json)
            if stored["format_version"] != _FORMAT_VERSION:
                raise ValueError(f"it has format version {stored['format_version']}")
            unseen, seen = (np.array(list(map(tuple, stored[key])), PROMPT) for key in ("unseen", "seen"))
            return cls(list(map(Head.of, stored["sources"])), AllBut(unseen), PromptSet(seen))


@dataclass(frozen=True, kw_only=True)
class StreamedDataset(Dataset):
    """`corpus`, `records` and `order` are about the heads alone. Training draws from a `reader`."""

    sources: Sequence[Source]
    heads: Sequence[Head]
    tokenizer: PreTrainedTokenizerBase
    shuffle_buffer: int
    _recent: list[dict[int, Sifted]] = field(default_factory=list)

    @property
    def epoch_size(self) -> int:
        return sum(head.expected for head in self.heads)

    @property
    def longest(self) -> int:
        return self.config.max_seq_len

    @property
    def files(self) -> list[str]:
        return [*super().files, *(file.name for head in self.heads for file in head.pin.files)]

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the records' tokens and their order: the files, and how the heads were read."""
        files = [
            (head.pin.digest, source.weight) for head, source in zip(self.heads, self.sources, strict=True)
        ]
        count = sum(len(head.pin.files) for head in self.heads)
        return {"files": count, "sha256": digest([files, self.corpus.digest(self.records)])}

    @cached_property
    def unseen(self) -> AllBut:
        """The prompts that are evaluated, and that training therefore leaves out."""
        prompts, uses, _ = self.eval_corpus.prompts_of(self.eval_records)
        return AllBut(prompts[uses == Use.MAIN]) if self.held_out else AllBut()

    def was_trained(self, record: Record) -> bool:
        return self.unseen.saw(record, self.config)

    @cached_property
    def _opening_trained(self) -> set[int]:
        """Any opening may come later in the stream."""
        _, uses, owners = self.eval_corpus.prompts_of(self.eval_records)
        return set(self.eval_records[owners[uses == Use.EARLIER]].tolist()) if self.held_out else set()

    def as_json(self) -> str:
        """Return what a run must keep to go on: the pins, the heads, and the prompts that it keeps unseen."""
        seen = self.eval_corpus.prompts_of(self.overlap)[0].tolist()
        prompts = f'"unseen": {json.dumps(self.unseen.table.tolist())}, "seen": {json.dumps(seen)}'
        heads = ", ".join(head.as_json() for head in self.heads)
        return f'{{"format_version": {_FORMAT_VERSION}, "sources": [{heads}], {prompts}}}\n'

    def position(self, stored: dict[str, Any] | None) -> Position:
        """Return the place that a checkpoint holds, or the first. A source with other shards starts anew."""
        shards, fresh = tuple(map(len, self._shards)), (Cursor(),) * len(self.heads)
        shares = tuple(self.shares)
        if not stored:
            return Position(0, 0, self.epoch_size, shards, shares, fresh, {})
        at = Position.of(stored)
        if (at.shards, at.shares) == (shards, shares):
            return at
        # The counts start again, or one source would give every record until it had its new share of all.
        kept = dict(zip(enumerate(at.shards), at.cursors, strict=True))
        cursors = tuple(kept.get(key, Cursor())._replace(drawn=0) for key in enumerate(shards))
        size = at.epoch_size if at.shards == shards else at.drawn + self.epoch_size
        return replace(at, epoch_size=size, shards=shards, shares=shares, cursors=cursors)

    def reader(self, at: Position, vocabulary: int = 2**31, ranks: Ranks | None = None) -> StreamReader:
        """Return a reader that goes on from `at`. A record's tokens must be below `vocabulary`."""
        config, ranks = self.config, ranks or Alone()
        sieve, size = Sieve(self.tokenizer, config, self.unseen, vocabulary), self.shuffle_buffer
        feeds = []
        for index, (shards, cursor) in enumerate(zip(self._shards, at.cursors, strict=True)):
            seed = (config.seed, index) if config.shuffle else None
            windows = Windows(shards, -(-size // len(self.heads)), seed, ranks)
            feeds.append(Feed(shards.pin.name, windows, sieve, ranks, cursor))
        return StreamReader(feeds, at, 1 - config.eval_fraction, cycles=self.cycles)

    @property
    def cycles(self) -> bool:
        """Whether the sources have weights, and so start again when they run out."""
        return len(self.sources) > 1 and any(source.weight for source in self.sources)

    @property
    def shares(self) -> list[float]:
        """Each source's share of the records."""
        pairs = zip(self.sources, self.heads, strict=True)
        weights = [(source.weight or 1.0) if self.cycles else head.expected for source, head in pairs]
        return [weight / sum(weights) for weight in weights]

    def numbered(self, draw: Draw, first: int) -> list[list[Sample]]:
        """Return the samples of each record that this rank has. `origin` and `record` know the latest."""
        numbers = {number: one for number, one in enumerate(draw.records, first) if one[1].samples}
        self._recent[:] = [*self._recent[1 - _STEPS_KEPT :], {n: one for n, (_, one) in numbers.items()}]
        return [
            [replace(sample, record=number, source=source) for sample in one.samples]
            for number, (source, one) in numbers.items()
        ]

    def origin(self, record: int) -> Origin:
        return self._drawn(record).origin or Origin("the stream", row=record + 1)

    def record(self, number: int) -> Record:
        """Return a prompt that was drawn of late, to be answered."""
        drawn = self._drawn(number)
        assert drawn.row
        return self._parser.parse(drawn.row.value, self.origin(number), drawn.row.noted)

    def _drawn(self, number: int) -> Sifted:
        return next((step[number] for step in self._recent[::-1] if number in step), Sifted("kept"))

    @cached_property
    def _parser(self) -> RecordParser:
        return parser_for(self.config, to_learn=False)

    @cached_property
    def _shards(self) -> list[Shards]:
        pairs = zip(self.sources, self.heads, strict=True)
        return [Shards(Store(source.address), head.pin, self.config) for source, head in pairs]


def load_stream(
    sources: Sources,
    tokenizer: PreTrainedTokenizerBase,
    config: DataConfig,
    *,
    shuffle_buffer: int = 10_000,
    eval_sources: Sources = (),
    trained_before: PromptSet | None = None,
    saved: SavedStream | None = None,
    pin_anew: bool = False,
    once: Callable[[Callable[[], list[Head]]], list[Head]] = lambda work: work(),
) -> StreamedDataset:
    """Pin the sources' files, and tokenize their heads. Evaluation sources are read whole.

    A run that resumes keeps the files and heads that it has `saved`, unless it is to `pin_anew`.
    Among several ranks, `once` runs its argument on one and returns the result on all.
    """
    sources, eval_sources = checked_sources(sources, eval_sources, config)
    for key in (key for key in ("deduplicate", "max_records") if getattr(config, key)):
        raise DataError(
            f"data.{key} needs all records at once, and data.streaming reads them as it trains.\n"
            "Remove one of the two. training.train_samples sets a stream's length."
        )
    sources = [replace(source, address=pin_source(source.address)) for source in sources]
    earlier = {} if pin_anew or not saved else dict(enumerate(saved.heads))
    heads = once(lambda: [_head(one, config, earlier.get(n), len(sources)) for n, one in enumerate(sources)])
    corpus = Corpus(sources, tokenizer, config, located=[head.located for head in heads])
    found = [corpus.starts[at] + np.array(head.held_out, np.int64) for at, head in enumerate(heads)]
    held_out = np.intersect1d(np.concatenate(found), corpus.kept())
    if config.eval_fraction and not len(held_out):
        raise DataError(
            f"data.eval_fraction={config.eval_fraction} holds out none of the stream's first records.\n"
            "Raise it, set it to 0, or give data.eval_source."
        )
    for at, name in enumerate(corpus.names):
        if np.isin(corpus.kept(at), held_out).all():
            raise DataError(
                f"data.eval_fraction={config.eval_fraction} leaves nothing to train on in {name}, whose "
                "records may all have one prompt.\nSet it to 0, or give data.eval_source."
            )
    before = PromptSet(*(one.table for one in (trained_before, saved and saved.seen) if one))
    whole = assemble(corpus, held_out, sources, eval_sources, tokenizer, config, before)
    return StreamedDataset(
        **vars(whole), sources=sources, heads=heads, tokenizer=tokenizer, shuffle_buffer=shuffle_buffer
    )


def _head(source: Source, config: DataConfig, earlier: Head | None, sources: int) -> Head:
    store = Store(source.address)
    pin = store.pin(config)
    if not pin.files:
        raise DataError(f"{pin.name} holds no records.\nAdd some, or name another source.")
    # Any other is read anew, and the run's identity then tells whether it is the same data in another place.
    names = {file.name for file in pin.files}
    if earlier and earlier.pin.asked == pin.asked and any(file.name in names for file in earlier.pin.files):
        return replace(earlier, pin=earlier.pin.within(pin))
    return Head.read(store, pin, config, sources)
