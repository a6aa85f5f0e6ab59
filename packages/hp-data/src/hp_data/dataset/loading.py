"""Loads the data that a run trains and evaluates on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hp_data.config import DataConfig, Source
from hp_data.dataset.corpus import Corpus, RecordNumbers
from hp_data.dataset.order import Order
from hp_data.dataset.prompts import PromptSet, Use
from hp_data.dataset.split import hold_out
from hp_data.encoding.encoder import Flag
from hp_data.encoding.prompt_settings import PromptSettings
from hp_data.errors import DataError
from hp_data.schema import Origin, Record, Sample

Sources = str | Sequence[Source]


@dataclass(frozen=True)
class Dataset:
    """The tokenized training and evaluation records, and the order in which to train on them."""

    config: DataConfig
    corpus: Corpus
    records: RecordNumbers  # those of `corpus` that are trained on, in file order
    order: Order
    eval_corpus: Corpus  # `corpus` itself, unless evaluation has its own sources
    eval_split: RecordNumbers  # all of `eval_corpus` that is for evaluation, in file order
    trained_before: PromptSet = field(default_factory=PromptSet)  # by the runs that made the model

    @property
    def epoch_size(self) -> int:
        """The records in an epoch, or an estimate of them for a stream."""
        return self.order.epoch_size

    @property
    def files(self) -> list[str]:
        """The names of all that the records come from."""
        return [file for store in self.corpus.stores + self.eval_corpus.stores for file in store.part_names]

    def origin(self, record: int) -> Origin:
        """Return the place of a record that a step trains on."""
        return self.corpus.origin(record)

    @cached_property
    def trained_prompts(self) -> PromptSet:
        """The prompts that the model has seen once it is trained on this data."""
        return PromptSet(self.trained_before.table, self.corpus.prompts_of(self.records)[0])

    @cached_property
    def overlap(self) -> RecordNumbers:
        """The records of `eval_split` whose prompt training sees."""
        return self._with_trained_prompt(Use.MAIN)

    @cached_property
    def eval_records(self) -> RecordNumbers:
        """The records that are evaluated: each once, and none of `overlap` unless there are no others."""
        if self.config.old_rules:  # Such a run's best step was chosen on all of them.
            return self.eval_split
        unseen = np.setdiff1d(self.eval_split, self.overlap)
        return self.eval_corpus.first_of_each(unseen if len(unseen) else self.eval_split, "copy")

    @property
    def trained_on(self) -> int:
        """The number of evaluation records whose prompt training sees."""
        return len(self.overlap)

    @property
    def held_out(self) -> bool:
        """Whether there are `eval_records`, and training sees the prompt of none."""
        return bool(len(self.eval_records)) and not np.isin(self.eval_records, self.overlap).any()

    def was_trained(self, record: Record) -> bool:
        """Return whether training sees the prompt of this record's last answer."""
        return self.trained_prompts.saw(record, self.config)

    def eval_samples(self, record: int) -> list[Sample]:
        """Return a record's samples to evaluate. If its opening is trained on, only its last answer is."""
        samples = self.eval_corpus.samples([record])
        if record not in self._opening_trained:
            return samples
        last = samples[-1]
        return [replace(last, weights=last.weights * (np.arange(len(last)) >= last.last_answer_start))]

    @cached_property
    def _opening_trained(self) -> set[int]:
        if self.config.old_rules or not self.held_out:
            return set()
        return set(self._with_trained_prompt(Use.EARLIER).tolist())

    def _with_trained_prompt(self, use: Use) -> RecordNumbers:
        if not len(self.eval_split):
            return self.eval_split
        prompts, uses, owners = self.eval_corpus.prompts_of(self.eval_split)
        return self.eval_split.take(np.unique(owners[(uses == use) & self.trained_prompts.holds(prompts)]))

    @property
    def end_tokens(self) -> list[int]:
        """The tokens that training teaches to end with, which generation must stop on."""
        return sorted({token for store in self.corpus.stores for token in store.end_tokens})

    @property
    def system_prompt(self) -> str | None:
        """The system prompt to serve the model with."""
        return self._prompt_settings.system_prompt(self.config.system)

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """The template variables that nearly all records set alike."""
        return self._prompt_settings.template_kwargs

    @cached_property
    def _prompt_settings(self) -> PromptSettings:
        settings = PromptSettings()
        for store in self.corpus.stores:
            settings.add(store.prompt_settings)
        return settings

    @property
    def learned_tokens(self) -> list[int]:
        """The tokenizer's added tokens that are among the targets."""
        return sorted({token for store in self.corpus.stores for token in store.learned_tokens})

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
    trained_before: PromptSet | None = None,
) -> Dataset:
    """Read and tokenize the sources, or open their cached tokens, and set the order of their records.

    `trained_before` has the prompts that the model has been trained on already, which are not held out.
    """
    config, trained_before = config or DataConfig(), trained_before or PromptSet()
    sources, eval_sources = checked_sources(sources, eval_sources, config)
    corpus = Corpus(sources, tokenizer, config)
    held_out = hold_out(corpus, config, trained_before)
    return assemble(corpus, held_out, sources, eval_sources, tokenizer, config, trained_before)


def checked_sources(
    sources: Sources, eval_sources: Sources, config: DataConfig
) -> tuple[Sequence[Source], Sequence[Source]]:
    sources, eval_sources = ([Source(s)] if isinstance(s, str) else s for s in (sources, eval_sources))
    if eval_sources and config.eval_fraction:
        raise DataError("data.eval_source and data.eval_fraction are both set.\nKeep one.")
    if any(source.weight is not None for source in eval_sources):
        raise DataError("an evaluation source has a weight, and each of its records counts once.\nRemove it.")
    if not sources or any(source.weight is not None and not 0 < source.weight < np.inf for source in sources):
        raise DataError("data.source needs at least one source, and weights above 0.\nCorrect it.")
    return sources, eval_sources


def assemble(
    corpus: Corpus,
    held_out: RecordNumbers,
    sources: Sequence[Source],
    eval_sources: Sequence[Source],
    tokenizer: PreTrainedTokenizerBase,
    config: DataConfig,
    trained_before: PromptSet,
) -> Dataset:
    """Order a corpus's records but those that are `held_out`, and add the evaluation sources."""
    eval_corpus, eval_split = corpus, held_out
    pools = [
        np.setdiff1d(corpus.kept(index), eval_split, assume_unique=True) for index in range(len(sources))
    ]
    if eval_sources:
        eval_corpus = Corpus(eval_sources, tokenizer, config, evaluation=True)
        eval_split = eval_corpus.kept()
    weighted = len(sources) > 1 and any(source.weight for source in sources)
    for name in (name for name, pool in zip(corpus.names, pools, strict=True) if weighted and not len(pool)):
        raise DataError(
            f"every record of {name} repeats an earlier source's, so data.deduplicate leaves none to draw.\n"
            "Remove that source."
        )
    weights = [source.weight or 1.0 for source in sources] if weighted else None
    order = Order(pools, weights, shuffle=config.shuffle, seed=config.seed)
    return Dataset(config, corpus, np.concatenate(pools), order, eval_corpus, eval_split, trained_before)
