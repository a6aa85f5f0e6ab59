"""Finds a classifier's labels among a data set's answers."""

from collections import Counter

from hp_base import InputError
from hp_data import Dataset, Record
from hp_sampling import MOST_LABELS, Labels, commonest_spellings, normal_label
from hp_trainer.config.schema import Config

_MOST_SPELLINGS, _MOST_TOKENS = 4 * MOST_LABELS, 64


def find_labels(config: Config, dataset: Dataset) -> Labels | None:
    """Return the labels that `data.labels` stands for. A list must have every answer of the data."""
    asked = config.data.labels
    # A stream's head may lack a rare label.
    is_off = asked == "off" or (asked == "auto" and config.data.streaming)
    if is_off or (dataset.config.learn_from != "answers" or config.data.train_on == "all"):
        return listed_labels(config)
    counts = Counter[str]()
    for record, count in _distinct_answers(dataset, unasked=asked == "auto"):
        answer = record.answer
        if answer and not (answer.reasoning or answer.tool_calls or record.prefill):
            counts[answer.content.strip()] += count
        elif asked == "auto":
            return None
        if asked != "auto" and not (answer and Labels(tuple(asked)).named(answer.content)):
            said = f"its answer is {answer.content!r:.60}" if answer else "it has no answer"
            raise InputError(
                f"{record.origin}: {said}, and data.labels lacks that.\nAdd it there, or correct the record."
            )
    if asked == "auto":
        return Labels.among(counts)
    spellings = commonest_spellings(counts)  # The model learns to write those.
    return Labels(tuple(dict.fromkeys(spellings.get(normal_label(name), name) for name in asked)))


def _distinct_answers(dataset: Dataset, *, unasked: bool) -> list[tuple[Record, int]]:
    """Return a record for each sequence of targets, with its count. Unasked, many or long ones give none."""
    corpus, firsts, counts = dataset.corpus, dict[bytes, int](), Counter[int]()
    for number in map(int, corpus.kept()):
        sample = corpus.samples([number])[-1]
        targets = sample.input_ids[sample.weights > 0]
        counts[firsts.setdefault(targets.tobytes(), number)] += 1
        if unasked and (len(firsts) > _MOST_SPELLINGS or len(targets) > _MOST_TOKENS):
            return []
    if unasked and 2 * len(firsts) > counts.total():
        return []
    return list(zip(corpus.read(counts, dataset.config), counts.values(), strict=True))


def listed_labels(config: Config) -> Labels | None:
    names = config.data.labels
    return Labels(tuple(dict.fromkeys(names))) if isinstance(names, list) else None
