"""What a data set holds and what became of it, for people and for scripts."""

from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from hp_data.corpus import Corpus
from hp_data.dataset import Dataset
from hp_data.samples import Flag, Sample

_SKIPPED_SHOWN = 20
_BAR_WIDTH = 40


class Report:
    def __init__(self, dataset: Dataset, tokenizer: PreTrainedTokenizerBase) -> None:
        self._dataset, self._tokenizer, self._corpus = dataset, tokenizer, dataset.corpus
        self._trained = dataset.corpus.records[dataset.records]

    def as_json(self, show: int = 0) -> dict[str, Any]:
        dataset, corpus = self._dataset, self._corpus
        kept = corpus.records["samples"] > 0
        sources = zip(corpus.names, corpus.stores, dataset.order.draws, strict=True)
        found = {
            "records": len(kept),
            "dropped": int((~kept).sum()),
            "cut": int((kept & corpus.flagged(Flag.TOO_LONG)).sum()),
            "tokens": int(self._trained["tokens"].sum()),
            "supervised_tokens": int(self._trained["supervised"].sum()),
            "training_records": len(dataset.records),
            "eval_records": len(dataset.eval_records),
            "duplicates": len(self._repeats()),
            "eval_overlap": len(self._overlap()),
            "special_text": int(corpus.flagged(Flag.SPECIAL_TEXT).sum()),
            "longest": dataset.longest,
            "sources": [
                {
                    "name": name,
                    "shapes": store.shapes,
                    "records": len(store.records),
                    "drawn_each_epoch": draws,
                }
                for name, store, draws in sources
            ],
            "skipped": _skipped(corpus),
        }
        samples = [
            {
                "record": sample.record,
                "input_ids": sample.input_ids.tolist(),
                "weights": sample.weights.tolist(),
            }
            for sample in self._first(show)
        ]
        return found | {"samples": samples} if show else found

    def summary(self) -> list[str]:
        """A line for each source, and one for the totals."""
        dataset, lines = self._dataset, []
        for name, store, draws in zip(
            self._corpus.names, self._corpus.stores, dataset.order.draws, strict=True
        ):
            files = (
                store.part_names[0]
                if len(store.part_names) == 1
                else f"{name} ({len(store.part_names)} files)"
            )
            share = (
                f"; {draws / dataset.order.epoch_size:.0%} of each epoch"
                if len(self._corpus.names) > 1
                else ""
            )
            unused = (
                f"; columns not used: {', '.join(store.unused_columns[:12])}" if store.unused_columns else ""
            )
            lines.append(
                f"{files}: {len(store.records):,} records, shape {' and '.join(store.shapes)}{share}{unused}"
            )
        tokens, supervised = int(self._trained["tokens"].sum()), int(self._trained["supervised"].sum())
        held_out = (
            f"; {len(dataset.eval_records):,} records for evaluation" if len(dataset.eval_records) else ""
        )
        lines.append(
            f"training on {len(dataset.records):,} records: {tokens:,} tokens, "
            f"{supervised:,} of them learned ({supervised / tokens:.0%}){held_out}"
        )
        return lines

    def warnings(self) -> list[str]:
        """A line for each thing that was cut, dropped or is suspect, with its first record."""
        dataset = self._dataset
        lines = _fates(self._corpus, "records", dataset.config.max_seq_len)
        lines += _counted(self._corpus, self._repeats(), "records repeat an earlier one, and are kept")
        if dataset.eval_corpus is not self._corpus:
            lines += _fates(dataset.eval_corpus, "evaluation records", dataset.config.max_seq_len)
        return lines + _counted(
            dataset.eval_corpus, self._overlap(), "evaluation records are also trained on"
        )

    def histogram(self) -> list[str]:
        """Samples by length, in powers of two."""
        lengths = np.concatenate([store.lengths for store in self._corpus.stores])
        counts = np.bincount(np.ceil(np.log2(lengths)).astype(np.int64))
        lines = [f"sample lengths: median {int(np.median(lengths)):,} tokens, longest {int(lengths.max()):,}"]
        for power in range(int(np.flatnonzero(counts)[0]), len(counts)):
            bar = "#" * int(np.ceil(_BAR_WIDTH * counts[power] / counts.max()))
            lines.append(f"  {2 ** (power - 1) + 1:>6} - {2**power:<6} {counts[power]:>9,} {bar}")
        return lines

    def samples(self, show: int, *, colour: bool = False) -> list[str]:
        """The first samples in file order, with what is learned in green or between [[ and ]]."""
        opening, closing = ("\x1b[32m", "\x1b[0m") if colour else ("[[", "]]")
        shown = []
        for sample in self._first(show):
            text = ""
            pairs = zip(sample.input_ids.tolist(), sample.weights.tolist(), strict=True)
            for weight, run in groupby(pairs, key=lambda pair: pair[1]):
                piece = str(self._tokenizer.decode([token for token, _ in run])).replace("\x1b", "\\x1b")
                text += f"{opening}{piece}{closing}" if weight else piece
                text += f"(weight {weight:g})" if weight not in (0, 1) else ""
            counts = f"{len(sample)} tokens, {np.count_nonzero(sample.weights)} learned"
            shown.append(f"--- {self._corpus.origin(sample.record)}: {counts}\n{text}")
        return shown

    def _first(self, count: int) -> list[Sample]:
        return self._corpus.samples(self._dataset.records[:count])[:count]

    def _repeats(self) -> NDArray[np.int64]:
        return np.delete(self._dataset.records, np.unique(self._trained["hash"], return_index=True)[1])

    def _overlap(self) -> NDArray[np.int64]:
        records = self._dataset.eval_records
        return records[np.isin(self._dataset.eval_corpus.records["hash"][records], self._trained["hash"])]


def _fates(corpus: Corpus, noun: str, limit: int) -> list[str]:
    kept, too_long = corpus.records["samples"] > 0, corpus.flagged(Flag.TOO_LONG)
    fates = {
        f"were cut to data.max_seq_len={limit}": kept & too_long,
        f"were dropped: over data.max_seq_len={limit}": ~kept & too_long,
        "were dropped: nothing in them is a target": ~kept & ~too_long & ~corpus.flagged(Flag.BROKEN),
        f"were split into samples of data.max_seq_len={limit}, and lose nothing": corpus.flagged(Flag.SPLIT),
        "give several samples, since the template rewrites earlier turns": corpus.flagged(Flag.PER_TURN),
        "hold a special token's text, which the model sees as that token": corpus.flagged(Flag.SPECIAL_TEXT),
        "have an empty answer, which teaches the model to say nothing": corpus.flagged(Flag.EMPTY_ANSWER),
    }
    lines = [
        line
        for fate, mask in fates.items()
        for line in _counted(corpus, np.flatnonzero(mask), f"{noun} {fate}")
    ]
    if skipped := _skipped(corpus):
        more = ["and more; `data --json` lists them all"] if len(skipped) > _SKIPPED_SHOWN else []
        lines.append(
            "\n  ".join([f"{len(skipped):,} {noun} were skipped:", *skipped[:_SKIPPED_SHOWN], *more])
        )
    for store in corpus.stores:
        if store.left_out:
            lines.append(
                f"files named for another split were left out of the {noun}: {', '.join(store.left_out)}"
            )
    return lines


def _counted(corpus: Corpus, records: NDArray[np.int64], what: str) -> list[str]:
    return [f"{len(records):,} {what} (first: {corpus.origin(int(records[0]))})"] if len(records) else []


def _skipped(corpus: Corpus) -> list[str]:
    problems = [problem.splitlines()[0] for store in corpus.stores for problem in store.problems]
    broken = np.flatnonzero(corpus.flagged(Flag.BROKEN))
    return [
        f"{corpus.origin(int(record))}: {problem}" for record, problem in zip(broken, problems, strict=True)
    ]
