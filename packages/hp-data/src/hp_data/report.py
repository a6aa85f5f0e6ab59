"""Reports what a data set holds and what became of its records."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from hp_base import counted, printable
from hp_data.dataset.corpus import Corpus
from hp_data.dataset.loading import Dataset
from hp_data.dataset.split import share_of
from hp_data.encoding.advice import OFF_PROMPT
from hp_data.encoding.encoder import Flag
from hp_data.errors import listed, one_line
from hp_data.packing.prefixes import PrefixSharedPack
from hp_data.schema import Sample
from hp_data.streaming.loading import StreamedDataset

_SKIPPED_SHOWN = 20
_BAR_WIDTH = 40
_LOWERED_BY = {"image": "data.max_image_tokens", "video": "data.video_frames"}
_TOKENS_TO_LOOK_AT = 1_000_000
_VERDICTS = {"pairs": ("rejected", "chosen"), "labels": ("bad", "good")}


@dataclass(frozen=True)
class Sharing:
    """The saving from shared prefixes in the first `steps`, if each step were one micro-batch."""

    steps: int
    tokens: int
    computed: int

    def __str__(self) -> str:
        return (
            f"shared prefixes save up to {1 - self.computed / self.tokens:.0%}: {self.computed:,} of the "
            f"{self.tokens:,} tokens in the first {counted(self.steps, 'step')} need computing"
        )


class Report:
    """A description of a Dataset, as lines for people or as JSON for scripts."""

    def __init__(self, dataset: Dataset, tokenizer: PreTrainedTokenizerBase) -> None:
        self._dataset, self._tokenizer, self._corpus = dataset, tokenizer, dataset.corpus
        self._tokens, self._supervised = (int(self._trained(key).sum()) for key in ("tokens", "supervised"))

    def as_json(self, show: int = 0) -> dict[str, Any]:
        """Return the counts, and the tokens of the first `show` samples."""
        dataset, corpus = self._dataset, self._corpus
        kept = corpus.records["samples"] > 0
        sources = zip(corpus.names, corpus.stores, dataset.order.draws, strict=True)
        found = {
            "records": len(kept),
            "dropped": int((~kept).sum()),
            "cut": int((kept & corpus.flagged(Flag.TOO_LONG)).sum()),
            "tokens": self._tokens,
            "supervised_tokens": self._supervised,
            "training_records": len(dataset.records),
            "eval_records": len(dataset.eval_split),
            "duplicates": len(self._duplicates) + len(corpus.left_out_copies),
            "eval_overlap": dataset.trained_on,
            "special_text": int(corpus.flagged(Flag.SPECIAL_TEXT).sum()),
            "equal_pairs": int(corpus.flagged(Flag.EQUAL_ANSWERS).sum()),
            "longest": dataset.longest,
            "media": self._media(),
            "ignored_columns": sorted(
                {
                    name
                    for store in corpus.stores + dataset.eval_corpus.stores
                    for name in store.unused_columns
                }
            ),
            "sources": [
                {
                    "name": name,
                    "shapes": store.shapes,
                    "records": len(store.records),
                    "drawn_each_epoch": draws,
                }
                for name, store, draws in sources
            ],
            "skipped": _skipped(corpus)
            + (_skipped(dataset.eval_corpus) if dataset.eval_corpus is not corpus else []),
        }
        samples = [
            {
                "record": sample.record,
                "input_ids": sample.input_ids.tolist(),
                "weights": sample.weights.tolist(),
            }
            | ({} if sample.label is None else {"label": sample.label})
            for sample in self._first(show)
        ]
        if isinstance(dataset, StreamedDataset):
            found["stream"] = [
                {"files": len(head.pin.files), "bytes": head.pin.size, "estimated_records": head.expected}
                for head in dataset.heads
            ]
        return found | {"samples": samples} if show else found

    def summary(self) -> list[str]:
        """Return a line for each source, and one for the totals."""
        dataset, corpus, lines = self._dataset, self._corpus, []
        prompts = dataset.config.learn_from == "prompts"
        for name, store, (parts, records, share) in zip(
            corpus.names, corpus.stores, self._sizes(), strict=True
        ):
            line = one_line(parts[0] if len(parts) == 1 else f"{name} ({len(parts):,} files)")
            line += f": {records}, shape {one_line(' and '.join(store.shapes))}"
            if len(corpus.names) > 1:
                line += f"; {share:.0%} of each epoch"
            if store.unused_columns:
                heading = "further columns" if prompts else "columns not used"
                line += f"; {heading}: {listed(store.unused_columns)}"
            lines.append(line)
        total = f"training on {counted(len(dataset.records), 'record')}: {self._tokens:,} tokens"
        if isinstance(dataset, StreamedDataset):
            lines.append(f"a sample of a stream has at most data.max_seq_len={dataset.longest} tokens")
            total = total.replace("training on", "these figures are of", 1)
        learned = f", {self._supervised:,} of them learned ({self._supervised / self._tokens:.0%})"
        total += " of prompts, to which the model samples its own answers" if prompts else learned
        if dataset.config.learn_from == "labels":
            total += "; {:,} good answers and {:,} bad ones".format(*dataset.label_counts)
        if count := len(dataset.eval_records):
            total += f"; {counted(count, 'record')} for evaluation"
            total += "" if dataset.held_out else ", not held out from training"
            if others := len(dataset.eval_split) - count:
                total += f" ({counted(others, 'other', '[is|are]')} left out, as trained on or repeated)"
        for kind, entry in self._media().items():
            lines.append(
                f"{counted(entry['count'], kind)}: {entry['tokens'] / entry['count']:,.0f} tokens each on "
                "average, "
                f"{entry['most_tokens']:,} at most; {_LOWERED_BY[kind]} lowers that"
            )
        return [*lines, total]

    def sharing(
        self, records_a_step: int, min_shared: int = 1, most_tokens: int = _TOKENS_TO_LOOK_AT
    ) -> Sharing:
        """Measure prefix sharing in training order, for up to one epoch or `most_tokens`."""
        steps = tokens = computed = 0
        for samples in self._dataset.first_steps(records_a_step, most_tokens):
            pack = PrefixSharedPack.of(samples, min_shared, self._dataset.media_tokens)
            steps += 1
            tokens += sum(map(len, samples))
            computed += pack.computed_tokens
        return Sharing(steps, tokens, computed)

    def warnings(self) -> list[str]:
        """Return a line for each kind of record that was cut, dropped or is suspect, naming the first."""
        dataset, limit = self._dataset, self._dataset.config.max_seq_len
        lines = _outcome_lines(self._corpus, "record", limit)
        lines += _count_line(
            self._corpus, self._duplicates, "record", "repeat[s|] an earlier one, and [is|are] kept"
        )
        lines += _count_line(
            self._corpus,
            self._corpus.left_out_copies,
            "record",
            "repeat[s|] an earlier one, and [is|are] left out",
        )
        if dataset.eval_corpus is not self._corpus:
            lines += _outcome_lines(dataset.eval_corpus, "evaluation record", limit)
        lines += _count_line(
            dataset.eval_corpus, dataset.overlap, "evaluation record", "[is|are] also trained on"
        )
        return list(map(printable, lines + self._uneven_shares()))

    def histogram(self) -> list[str]:
        """Return the lines of a histogram of sample lengths, in powers of two."""
        lengths = np.concatenate([store.lengths for store in self._corpus.stores])
        counts = np.bincount(np.ceil(np.log2(lengths)).astype(np.int64))
        lines = [f"sample lengths: median {int(np.median(lengths)):,} tokens, longest {int(lengths.max()):,}"]
        for power in range(int(np.flatnonzero(counts)[0]), len(counts)):
            bar = "#" * int(np.ceil(_BAR_WIDTH * counts[power] / counts.max()))
            lines.append(f"  {2 ** (power - 1) + 1:>6} - {2**power:<6} {counts[power]:>9,} {bar}")
        return lines

    def samples(self, show: int, *, colour: bool = False) -> list[str]:
        """Return the first samples in file order as text, with targets in green or between [[ and ]]."""
        opening, closing = ("\x1b[32m", "\x1b[0m") if colour else ("[[", "]]")
        shown = []
        for sample in self._first(show):
            text = ""
            pairs = zip(sample.input_ids.tolist(), sample.weights.tolist(), strict=True)
            for weight, run in groupby(pairs, key=lambda pair: pair[1]):
                piece = printable(str(self._tokenizer.decode([token for token, _ in run])))
                piece = self._without_repeats(piece) if sample.media else piece
                text += f"{opening}{piece}{closing}" if weight else piece
                text += f"(weight {weight:g})" if weight not in (0, 1) else ""
            counts = f"{len(sample)} tokens, {np.count_nonzero(sample.weights)} learned"
            if sample.label is not None:
                counts = f"{_VERDICTS[self._dataset.config.learn_from][sample.label]}, {counts}"
            shown.append(f"--- {one_line(str(self._corpus.origin(sample.record)))}: {counts}\n{text}")
        return shown

    def _sizes(self) -> list[tuple[list[str], str, float]]:
        """Return each source's files, its records in words, and its share of an epoch."""
        dataset = self._dataset
        if isinstance(dataset, StreamedDataset):
            return [
                ([file.name for file in head.pin.files], f"streamed, about {head.expected:,} records", share)
                for head, share in zip(dataset.heads, dataset.shares, strict=True)
            ]
        return [
            (store.part_names, counted(len(store.records), "record"), draws / dataset.epoch_size)
            for store, draws in zip(self._corpus.stores, dataset.order.draws, strict=True)
        ]

    def _without_repeats(self, text: str) -> str:
        """Abbreviate each run of one media token."""
        media = self._dataset.config.media
        for token in media.control_tokens.values() if media else ():
            first, *others = re.split(f"((?:{re.escape(token)}){{2,}})", text)
            runs = (f"{token} x {len(run) // len(token)} " for run in others[::2])
            text = first + "".join(map(add, runs, others[1::2]))
        return text

    def _media(self) -> dict[str, dict[str, int]]:
        """Return, for images and for videos, how many there are and how many tokens they take."""
        found: dict[str, dict[str, int]] = {}
        for (kind, slots), n in (item for store in self._corpus.stores for item in store.media.items()):
            entry = found.setdefault(kind, {"count": 0, "tokens": 0, "most_tokens": 0})
            entry.update(count=entry["count"] + n, tokens=entry["tokens"] + n * slots)
            entry["most_tokens"] = max(entry["most_tokens"], slots)
        return found

    def _first(self, count: int) -> list[Sample]:
        """A pair counts as one."""
        samples = self._corpus.samples(self._dataset.records[:count])
        return samples[:count] if self._dataset.config.learn_from == "answers" else samples

    def _trained(self, column: str) -> NDArray[Any]:
        return np.asarray(self._corpus.records[column][self._dataset.records])

    @cached_property
    def _duplicates(self) -> NDArray[np.int64]:
        hashes = self._trained("hash")
        order = np.argsort(hashes, kind="stable")
        hashes.sort()
        return np.asarray(self._dataset.records[np.sort(order[1:][hashes[1:] == hashes[:-1]])])

    def _uneven_shares(self) -> list[str]:
        """Return a line for each source that holds out far more or less than was asked for."""
        fraction, lines = self._dataset.config.eval_fraction, []
        is_split = fraction and not isinstance(self._dataset, StreamedDataset)
        for source, name in enumerate(self._corpus.names if is_split else ()):
            kept = self._corpus.kept(source)
            held, asked = int(np.isin(kept, self._dataset.eval_split).sum()), share_of(len(kept), fraction)
            if not asked / 2 <= held <= asked * 2:
                lines.append(
                    f"{name}: {counted(held, 'record', '[is|are]')} held out where data.eval_fraction "
                    f"asks for {asked:,}, since a held-out prompt is never trained on"
                )
        return lines


def _outcome_lines(corpus: Corpus, noun: str, limit: int) -> list[str]:
    kept, too_long = corpus.records["samples"] > 0, corpus.flagged(Flag.TOO_LONG)
    outcomes = {
        f"[was|were] cut to data.max_seq_len={limit}": kept & too_long,
        f"[was|were] dropped: over data.max_seq_len={limit}": ~kept & too_long,
        "[was|were] dropped: nothing in [it|them] is a target": ~(
            kept | too_long | corpus.flagged(Flag.BROKEN | Flag.LABELLED_BAD | Flag.EQUAL_ANSWERS)
        ),
        "[was|were] left out: labelled bad": ~kept & corpus.flagged(Flag.LABELLED_BAD),
        "[was|were] left out: the two answers are equal": corpus.flagged(Flag.EQUAL_ANSWERS),
    }
    notes = {
        Flag.SPLIT: f"[was|were] split into samples of data.max_seq_len={limit}, and lose[s|] nothing",
        Flag.PER_TURN: "give[s|] several samples, since the template writes earlier turns differently",
        Flag.SPECIAL_TEXT: "hold[s|] a special token's text, which is that token unless it marks turns",
        Flag.REASONING_AS_TEXT: "[has|have] a column of reasoning, which is learned in <think> tags",
        Flag.EMPTY_ANSWER: "[has|have] an empty answer, which teaches the model to say nothing",
    }
    outcomes |= {note: corpus.flagged(flag) for flag, note in notes.items()}
    lines = [
        line
        for outcome, mask in outcomes.items()
        for line in _count_line(corpus, np.flatnonzero(mask), noun, outcome)
    ]
    off_prompt = np.flatnonzero(corpus.flagged(Flag.OFF_PROMPT))
    for line in _count_line(corpus, off_prompt, noun, f"[has|have] {OFF_PROMPT}"):
        lines.append(f"{line}\n{next(store.off_prompt for store in corpus.stores if store.off_prompt)}")
    if skipped := _skipped(corpus):
        more = ["and more; `data --json` lists them all"] if len(skipped) > _SKIPPED_SHOWN else []
        heading = counted(len(skipped), noun, "[was|were] skipped:")
        lines.append("\n  ".join([heading, *skipped[:_SKIPPED_SHOWN], *more]))
    for store in corpus.stores:
        for warning, (count, index) in store.warnings.items():
            first = "first: " if count > 1 else ""
            lines.append(f"{counted(count, noun, warning)} ({first}{store.origin(index)})")
        lines += [f"{store.origin(index).file}: {remark}" for remark, index in store.remarks.items()]
        for reason, names in store.left_out.items():
            heading = counted(len(names), "file", f"{reason} [was|were] left out")
            lines.append(f"{heading} of the {noun}s: {listed(names)}")
    return lines


def _count_line(corpus: Corpus, records: NDArray[np.int64], noun: str, what: str) -> list[str]:
    if not len(records):
        return []
    first = "first: " if len(records) > 1 else ""
    return [f"{counted(len(records), noun, what)} ({first}{corpus.origin(int(records[0]))})"]


def _skipped(corpus: Corpus) -> list[str]:
    problems = [
        problem.splitlines()[0].encode(errors="replace").decode()
        for store in corpus.stores
        for problem in store.problems
    ]
    broken = np.flatnonzero(corpus.flagged(Flag.BROKEN))
    return [
        f"{corpus.origin(int(record))}: {problem}" for record, problem in zip(broken, problems, strict=True)
    ]
