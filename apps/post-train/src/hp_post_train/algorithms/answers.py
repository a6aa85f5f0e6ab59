"""Answers as the methods use them: their log-probabilities, where they begin, and how they are sampled."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from hp_data import Sample
from hp_eval import Episode, Segment
from hp_mesh import to_device
from hp_sampling import Completion
from hp_trainer import Config, Trainer

T = TypeVar("T")
Records = Sequence[Sequence[Sample]]


@dataclass(frozen=True)
class Answers:
    """Some answers, each as one element of every tensor."""

    logprob: Tensor  # summed over its tokens
    tokens: Tensor
    reference: Tensor  # its log-probability under the reference, or 0 where there is none

    @classmethod
    def of(cls, logprobs: Sequence[Tensor], reference: Tensor) -> "Answers":
        tokens = torch.tensor([len(own) for own in logprobs])
        return cls(summed(logprobs), beside(logprobs, tokens), beside(logprobs, reference))

    @classmethod
    def joined(cls, parts: Iterable["Answers"]) -> "Answers":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, index: slice | Tensor) -> "Answers":
        return Answers(self.logprob[index], self.tokens[index], self.reference[index])

    @property
    def log_ratio(self) -> Tensor:
        return self.logprob - self.reference

    @property
    def mean_logprob(self) -> Tensor:
        return self.logprob / self.tokens

    @property
    def cross_entropy(self) -> float:
        """The mean over all their tokens, as fine-tuning has it."""
        return -float(self.logprob.sum() / self.tokens.sum())


def summed(logprobs: Sequence[Tensor]) -> Tensor:
    """Return each answer's log-probability in fp64, since a log-ratio is a small difference of them."""
    return torch.stack([own.double().sum() for own in logprobs])


def beside(logprobs: Sequence[Tensor], values: Tensor) -> Tensor:
    """Send values from the host to where a loss's log-probabilities are."""
    return to_device(values, logprobs[0].device)


def flat(groups: Iterable[Iterable[T]]) -> list[T]:
    return [one for group in groups for one in group]


def first_target(sample: Sample) -> int:
    return int(np.flatnonzero(sample.weights)[0])


def with_answer(prompt: Sample, start: int, ids: np.ndarray, weights: np.ndarray) -> Sample:
    """Return the sample's first `start` tokens as context, with its media, followed by another answer."""
    return Sample(
        np.concatenate([prompt.input_ids[:start], ids]).astype(np.int32),
        np.concatenate([np.zeros(start), weights]).astype(np.float32),
        prompt.record,
        prompt.source,
        prompt.media,
    )


def temperature_of(config: Config) -> float:
    return 1.0 if config.generation.temperature is None else config.generation.temperature


def complete(trainer: Trainer, samples: Sequence[Sample], config: Config, n: int = 1) -> list[Completion]:
    """Return the model's own `n` answers to each sample's prompt, one group after the other."""
    return _complete(trainer, [one.head(one.last_answer_start) for one in samples], config, n)


def _complete(trainer: Trainer, prompts: Sequence[Sample], config: Config, n: int) -> list[Completion]:
    keys = config.generation
    options = (keys.max_new_tokens, temperature_of(config), keys.top_p, config.training.seed)
    return flat(trainer.sample(prompts, n, *options))


def segments_of(prompt: Sample, completion: Completion) -> list[Segment]:
    if isinstance(completion, Episode):
        return completion.segments
    given, drawn = completion.prompt_ids, completion.token_ids
    return [Segment(given + drawn, [0] * len(given) + [1] * len(drawn), prompt.media)]


def as_sample(prompt: Sample, segment: Segment) -> Sample:
    sample = with_answer(prompt, 0, np.array(segment.token_ids), np.array(segment.sampled))
    return replace(sample, media=segment.media)


def made_up_episodes(
    trainer: Trainer, prompts: Sequence[Sample], firsts: Sequence[Completion], config: Config
) -> list[Completion]:
    """Give each answer a second turn without any tool. Every other one starts a new segment."""
    room = trainer.max_seq_len - config.generation.max_new_tokens
    kept = (one.token_ids[: -1 if at % 2 else None] for at, one in enumerate(firsts))
    longer = []
    for prompt, one, ids in zip(prompts, firsts, kept, strict=True):
        added = ids + ([] if prompt.media else one.prompt_ids[-8:])  # Those may be an image's.
        added = added[: max(room - len(prompt), 0)]  # A cut in the prompt could split an image.
        longer.append(with_answer(prompt, len(prompt), np.array(added), np.zeros(len(added))))
    return [
        Episode.of(turns, prompt=[], turns=[], counts={}, media=[prompt.media] * 2)
        for prompt, *turns in zip(prompts, firsts, _complete(trainer, longer, config, 1), strict=True)
    ]
