"""What the sampler takes and returns, and a completion while it grows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from torch import Tensor

MAX_NEW_TOKENS = 262_144


@dataclass(frozen=True)
class Prompt:
    """A prompt that needs more than its tokens.

    Attributes:
        inputs: It returns further arguments of the model, such as pixels, when the prompt's turn has come.
    """

    token_ids: Sequence[int]
    inputs: Callable[[], Mapping[str, Tensor]] | None = None


@dataclass(frozen=True)
class Completion:
    """One generated answer. `token_ids` and `logprobs` include the end token, and `text` does not.

    `logprobs` are the model's own, at temperature 1 and over all tokens. `sampled_logprobs` and
    `entropies` are those of the distributions at the call's temperature, before `top_p`, and 0 if greedy.
    Only a server refuses to answer.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length", "refused"]
    prompt_ids: list[int] = field(repr=False)
    sampled_logprobs: list[float] = field(default_factory=list, repr=False)
    entropies: list[float] = field(default_factory=list, repr=False)


@dataclass
class Request:
    """One completion that is asked for, with the tokens that it has so far."""

    prompt: int  # its prompt's index in the call
    number: int  # its own among that prompt's completions
    prompt_ids: list[int]
    max_new_tokens: int
    noise: np.random.Generator
    token_ids: list[int] = field(default_factory=list)
    # For each token: its log-probability, that at the call's temperature, and the entropy at that.
    statistics: list[list[float]] = field(default_factory=list)


# It gives each sequence its next token from the logits [sequences, vocabulary], and says which have ended.
Advance = Callable[[Sequence[Request], Tensor], list[bool]]
