"""Loads the data that a run trains and evaluates on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from hp_data.config import DataConfig, Source
from hp_data.dataset.corpus import Corpus, RecordNumbers
from hp_data.dataset.order import Order, seeded_permutation
from hp_data.encoding.encoder import Flag
from hp_data.errors import DataError
from hp_data.schema.samples import Sample
from hp_data.wording import counted

Sources = str | Sequence[Source]


@dataclass(frozen=True)
class Dataset:
    """The tokenized training and evaluation records, and the order in which to train on them."""

    config: DataConfig
    corpus: Corpus
    records: RecordNumbers  # those of `corpus` that are trained on, in file order
    order: Order
    eval_corpus: Corpus  # `corpus` itself, unless evaluation has its own sources
    eval_records: RecordNumbers

    @property
    def end_tokens(self) -> list[int]:
        """The tokens that training teaches to end with, which generation must stop on."""
        return sorted({token for store in self.corpus.stores for token in store.end_tokens})

    @property
    def system_prompt(self) -> str | None:
        """The system prompt that all training records have, if there is one."""
        prompts = {store.system_prompt for store in self.corpus.stores}
        return prompts.pop() if len(prompts) == 1 else None

    @property
    def longest(self) -> int:
        """The number of tokens in the longest sample, evaluation included."""
        return max(int(store.lengths.max()) for store in self.corpus.stores + self.eval_corpus.stores)

    @property
    def label_counts(self) -> tuple[int, int]:
        """The numbers of good and of bad answers in training. A pair has one of each."""
        good, bad = (self.corpus.flagged(flag) for flag in (Flag.LABELLED_GOOD, Flag.LABELLED_BAD))
        return int(good[self.records].sum()), int(bad[self.records].sum())

    @property
    def largest_token(self) -> int:
        """The largest token id in the data, evaluation included."""
        return max(store.largest_token for store in self.corpus.stores + self.eval_corpus.stores)

    @property
    def media_tokens(self) -> Collection[int]:
        """The token ids that media features replace, for `Packing.media_tokens`."""
        return self.config.media.feature_tokens if self.config.media else ()

    def first_steps(self, records_a_step: int, tokens: int) -> Iterator[list[Sample]]:
        """Yield the samples of each step in training order, up to one epoch or this many tokens."""
        for start in range(0, self.order.epoch_size, records_a_step):
            yield (samples := self.corpus.samples(self.order.take(start, records_a_step)))
            if (tokens := tokens - sum(map(len, samples))) <= 0:
                return


def load_dataset(
    sources: Sources,
    tokenizer: PreTrainedTokenizerBase,
    config: DataConfig | None = None,
    *,
    eval_sources: Sources = (),
) -> Dataset:
    """Read and tokenize the sources, or open their cached tokens, and set the order of their records."""
    config = config or DataConfig()
    sources, eval_sources = ([Source(s)] if isinstance(s, str) else s for s in (sources, eval_sources))
    if eval_sources and config.eval_fraction:
        raise DataError("data.eval_source and data.eval_fraction are both set.\nKeep one.")
    if any(source.weight is not None for source in eval_sources):
        raise DataError("an evaluation source has a weight, and each of its records counts once.\nRemove it.")
    if not sources or any(source.weight is not None and not 0 < source.weight < np.inf for source in sources):
        raise DataError("data.source needs at least one source, and weights above 0.\nCorrect it.")
    corpus = Corpus(sources, tokenizer, config)
    split = [_hold_out(corpus, index, config) for index in range(len(sources))]
    pools, held_out = [pool for pool, _ in split], np.concatenate([held for _, held in split])
    eval_corpus = corpus
    if eval_sources:
        eval_corpus = Corpus(eval_sources, tokenizer, config, evaluation=True)
        held_out = np.flatnonzero(eval_corpus.records["samples"])
    weighted = len(sources) > 1 and any(source.weight for source in sources)
    weights = [source.weight or 1.0 for source in sources] if weighted else None
    order = Order(pools, weights, shuffle=config.shuffle, seed=config.seed)
    return Dataset(config, corpus, np.concatenate(pools), order, eval_corpus, held_out)


def _hold_out(corpus: Corpus, source: int, config: DataConfig) -> tuple[RecordNumbers, RecordNumbers]:
    """Split a source's records into those for training and those for evaluation."""
    kept = corpus.kept(source)
    if not config.eval_fraction:
        return kept, kept[:0]
    count = max(1, round(config.eval_fraction * len(kept)))
    if count >= len(kept):
        raise DataError(
            f"data.eval_fraction={config.eval_fraction} leaves nothing to train on in "
            f"{corpus.names[source]}, which has {counted(len(kept), 'record')}.\nLower it, or add records."
        )
    # The split goes by content, so that copies of one record stay on one side where the count allows.
    shuffled = kept[seeded_permutation(corpus.records["hash"][kept], config.seed, "held out")]
    return np.sort(shuffled[count:]), np.sort(shuffled[:count])
