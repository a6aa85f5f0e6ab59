"""Tokenizes the records of post-training: preference pairs, labelled answers and prompts."""

import os
from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from hp_data.config import DataConfig
from hp_data.encoding.encoder import Encoded, Encoder, Flag
from hp_data.encoding.expansion import MediaExpansion
from hp_data.errors import RecordError
from hp_data.schema import Record, Sample
from hp_data.templates.prompts import refuse_rendered


def encoder_for(tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> Encoder:
    """Return the encoder of the records that `config.learn_from` asks for."""
    if config.scored_before is not None:
        return ScoreEncoder(tokenizer, config)
    kind = {"answers": Encoder, "prompts": PromptEncoder}.get(config.learn_from, PreferenceEncoder)
    return kind(tokenizer, config)


class PromptEncoder(Encoder):
    """A record gives one sample without targets: the tokens that an answer would follow."""

    def __call__(self, record: Record) -> Encoded:
        if record.label is False:  # Its answer would be the reference.
            return Encoded([], Flag.LABELLED_BAD)
        ids, media = self.prompt(record)
        if not ids:
            raise RecordError("the prompt is empty.\nWrite one in.")
        if len(ids) < self._config.max_seq_len:
            sample = Sample(np.array(ids, np.int32), np.zeros(len(ids), np.float32), media=tuple(media))
            return Encoded([sample], Flag.CONVERSATION, len(ids))
        if self._config.too_long == "error":
            raise self._too_long(len(ids) + 1)
        # A prompt that is cut would ask something else.
        return Encoded([], Flag.CONVERSATION | Flag.TOO_LONG | Flag.LOST_TARGETS, len(ids) + 1)


class PreferenceEncoder(Encoder):
    """Each answer gives one sample, with weights of 0 or 1. A pair gives the chosen one first, or neither."""

    def __call__(self, record: Record) -> Encoded:
        answers = [record, record.rejected] if record.rejected else [record]
        sides = [self._answer(answer) for answer in answers]
        samples = [sample for side in sides for sample in side.samples]
        flags, ends = Flag.CONVERSATION, frozenset[int]()
        for side in sides:
            flags, ends = flags | side.flags, ends | side.end_tokens
        # Only these ask to judge an answer by a part of it.
        truncates = self._config.too_long in ("cut", "shorten")
        if len(samples) < len(sides) or (Flag.LOST_TARGETS in flags and not truncates):
            samples = []
        elif len(samples := self._shortened(samples)) == 2 and _are_equal(*samples):
            # Answers that differ only after the cut count as too long.
            samples, flags = [], flags if Flag.TOO_LONG in flags else Flag.EQUAL_ANSWERS | Flag.CONVERSATION
        elif record.text is not None:
            samples = _after_common_prefix(samples)
        for sample in samples:
            flags |= Flag.LABELLED_GOOD if sample.label else Flag.LABELLED_BAD
        length, shown = max(side.length for side in sides), "".join(side.off_prompt for side in sides)
        return Encoded(samples, flags, length, ends, shown)

    def _answer(self, record: Record) -> Encoded:
        encoded = self._encode(record)
        if Flag.SPLIT in encoded.flags:
            return Encoded([], Flag.TOO_LONG | Flag.LOST_TARGETS, encoded.length)
        if len(encoded.samples) > 1:
            raise RecordError(
                "the answer has several assistant turns, and the template rewrites the earlier ones.\n"
                "Set data.train_on=last_turn to compare only the last."
            )
        if any(((sample.weights != 0) & (sample.weights != 1)).any() for sample in encoded.samples):
            raise RecordError("the answer has a weight, which a preference has no place for.\nRemove it.")
        flags = encoded.flags if record.label else encoded.flags & ~Flag.EMPTY_ANSWER
        return replace(
            encoded, samples=[replace(s, label=record.label) for s in encoded.samples], flags=flags
        )


class ScoreEncoder(PreferenceEncoder):
    """Each answer gives the template's whole rendering, as any program will give it to the reward model."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> None:
        super().__init__(tokenizer, replace(config, max_seq_len=max(config.max_seq_len - 1, 2)))

    def __call__(self, record: Record) -> Encoded:
        encoded = super().__call__(record)
        samples = list(map(self._scored, encoded.samples))
        return replace(encoded, samples=samples, length=encoded.length + 1, end_tokens=frozenset())

    def _scored(self, sample: Sample) -> Sample:
        pad = self._config.scored_before
        end = int(np.flatnonzero(sample.input_ids != pad).max(initial=0)) + 1
        ids = np.append(sample.input_ids[:end], np.int32(pad or 0))
        return replace(sample, input_ids=ids, weights=(np.arange(end + 1) == end).astype(np.float32))

    def _encode(self, record: Record) -> Encoded:
        if record.text is not None or record.completion_ids:
            return super()._encode(record)
        refuse_rendered(record, self._markers)
        expansion = MediaExpansion(record, self._config.media) if self._config.media else None
        (whole,) = self._finder.renderings(expansion.record if expansion else record, [], to_the_end=False)
        ids, _, media = self._with_media(whole, expansion) if expansion else (*self._tokens.locate(whole), [])
        weights, limit = np.ones(len(ids), np.float32), self._config.max_seq_len
        sample = Sample(np.array(ids, np.int32), weights, media=tuple(one for one, _ in media))
        if len(ids) <= limit:
            return Encoded([sample], Flag(0), len(ids))
        if (policy := self._config.too_long) == "error":
            raise self._too_long(len(ids))
        weights[: min(len(self.prompt(record)[0]), len(ids) - 1)] = 0  # Shortening tells the answer by these.
        kept = [] if media else {"shorten": [sample], "cut": [sample.head(limit)]}.get(policy, [])
        return Encoded(kept, Flag.TOO_LONG | Flag.LOST_TARGETS, len(ids))


def _are_equal(first: Sample, second: Sample) -> bool:
    return np.array_equal(first.input_ids, second.input_ids)


def _after_common_prefix(samples: list[Sample]) -> list[Sample]:
    """Make a prompt of the tokens that two texts begin with."""
    common = len(os.path.commonprefix([sample.input_ids.tolist() for sample in samples]))
    samples = [replace(s, weights=s.weights * (np.arange(len(s)) >= common)) for s in samples]
    return samples if all(sample.weights.any() for sample in samples) else []
