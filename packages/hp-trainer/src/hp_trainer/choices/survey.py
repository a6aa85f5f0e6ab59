"""What kind of task a data set is, and how large."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Literal

import numpy as np

from hp_data import Record
from hp_eval import Question
from hp_sampling import Labels, count_words, normal_label, suitable_metrics
from hp_trainer.data.dataset import TrainingData
from hp_trainer.needs import Rules

# An `exact` answer is right or wrong, as a label or JSON is.
Kind = Literal["exact", "calls", "facts", "prose", "preferences", "rewards"]

_RECORDS_READ, _READ_AMONG = 200, 20_000
_CHARACTERS_READ = 4000
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_MOST_FACTS = 500
_WORDS_IN_A_QUESTION, _WORDS_IN_A_HEADING, _WORDS_IN_A_FACT = 30, 5, 80
_TOKENS_IN_A_NUMBER = 24  # A longer answer is a worked solution.


@dataclass(frozen=True)
class Survey:
    """The sizes are means for a record, in tokens."""

    kind: Kind
    words: str  # what the answers are
    records: int
    tokens: float
    answer_tokens: float  # 0 if the records have no answers to compare with
    labels: Labels | None
    pattern: float  # the share of the answers' word triples that their prompts or other answers have too

    @property
    def has_clear_score(self) -> bool:
        return self.kind in ("exact", "calls", "facts")

    @classmethod
    def of(cls, data: TrainingData, rules: Rules, labels: Labels | None) -> "Survey":
        corpus, prompt_format = data.dataset.corpus, data.prompt_format
        kept = corpus.kept()
        count = data.dataset.epoch_size if data.profile.is_streamed else len(kept)
        some = [spread(corpus.kept(at)[:_READ_AMONG], _RECORDS_READ) for at in range(len(corpus.names))]
        records = corpus.read(np.concatenate(some), prompt_format.settings)
        answered = [one for one in records if one.answer and one.prompt and one.label is not False]
        references = [Question.of(one, prompt_format, encode=False).reference or "" for one in answered]
        tokens, targets = (float(corpus.records[key][kept].mean()) for key in ("tokens", "supervised"))
        words = "labels" if labels else suitable_metrics(references)[0] if answered else "plain text"
        kind: Kind = "prose"
        pattern = _pattern(records) if words in ("prose", "plain text", "numbers") else 1
        if rules == "preferences" or rules == "rewards":
            kind, words = rules, rules
        elif words in ("prose", "short labels") and count <= _MOST_FACTS and _are_facts(records):
            kind, words = "facts", "facts"
        elif words == "tool calls":
            kind = "calls"
        elif words not in ("prose", "plain text") and (words != "numbers" or targets <= _TOKENS_IN_A_NUMBER):
            kind, words = "exact", "short answers" if words == "short labels" else words
        has_answers = 4 * len(answered) > len(records)
        return cls(kind, words, count, tokens, targets if has_answers else 0, labels, pattern)


def spread(numbers: Sequence[Any] | np.ndarray, most: int) -> np.ndarray:
    """Return at most so many, evenly spaced, since a file may be sorted."""
    count = min(most, len(numbers))
    return np.asarray(numbers)[np.arange(count) * len(numbers) // max(count, 1)]


def _pattern(records: Sequence[Record]) -> float:
    def triples(text: str) -> set[tuple[str, ...]]:
        words = _WORD.findall(text[:_CHARACTERS_READ].casefold())
        return set(zip(words, words[1:], words[2:], strict=False))

    answers = [triples(one.answer.content if one.answer else one.text or "") for one in records]
    prompts = (triples(one.prompt[-1].content if one.prompt else "") for one in records)
    counts = Counter(triple for answer in answers for triple in answer)
    known = (
        counts[one] > 1 or one in asked for own, asked in zip(answers, prompts, strict=True) for one in own
    )
    return sum(known) / max(counts.total(), 1)


def _are_facts(records: Sequence[Record]) -> bool:
    """Return whether short questions have short answers that are not taken from them, as in an FAQ."""
    turns = [[turn for turn in one.messages if turn.role != "system"] for one in records]
    if any(len(some) != 2 or some[0].media for some in turns):
        return False
    questions, answers = ([some[side].content.strip() for some in turns] for side in (0, 1))
    asks = (
        text.endswith(("?", "\uff1f", "\u061f"))
        or count_words(text) <= _WORDS_IN_A_HEADING
        or record.shape == "question/answer"
        for text, record in zip(questions, records, strict=True)
    )
    return (
        fmean(asks) >= 0.5
        and median(map(count_words, questions)) <= _WORDS_IN_A_QUESTION
        and median(map(count_words, answers)) <= _WORDS_IN_A_FACT
        and fmean(map(_share_copied, answers, questions)) < 0.6
    )


def _share_copied(answer: str, question: str) -> float:
    given = set(map(normal_label, question.split()))
    return fmean([normal_label(word) in given for word in answer.split()] or [0])
