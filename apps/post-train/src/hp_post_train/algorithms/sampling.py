"""Where the methods get the model's own answers from."""

from collections.abc import Sequence
from typing import Protocol

from hp_data import Sample
from hp_sampling import Completion
from hp_trainer import Config


class Sampler(Protocol):
    """All that the methods need of a sampler. The Trainer is one, and a server could be another."""

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        n: int,
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        seed: int,
    ) -> list[list[Completion]]:
        """Return `n` completions of each prompt's token ids, from the current weights, on every rank."""


def temperature_of(config: Config) -> float:
    return 1.0 if config.generation.temperature is None else config.generation.temperature


def complete(sampler: Sampler, samples: Sequence[Sample], config: Config) -> list[Completion]:
    """Return the completions of each sample's prompt, one group after the other."""
    prompts, keys = (
        [sample.input_ids[: sample.last_answer_start].tolist() for sample in samples],
        config.generation,
    )
    options = (keys.max_new_tokens, temperature_of(config), keys.top_p, config.training.seed)
    return [one for group in sampler.sample(prompts, config.needs.completions, *options) for one in group]
