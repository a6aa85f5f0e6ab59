"""What the engine takes and returns."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Literal, Protocol

from torch import Tensor

from hp_sampling.errors import SamplingError

MAX_NEW_TOKENS, MAX_TOP_LOGPROBS = 262_144, 20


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


class Matcher(Protocol):
    """Follows one answer through a constraint."""

    def allowed(self) -> Tensor:
        """Return which tokens may come next, as booleans [vocabulary] on the host."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    """A prompt, and how to complete it.

    Attributes:
        first: The number of its first completion. The noise depends on that, the seed and the prompt.
        stop: An answer ends where its text first holds one of these, which its `text` then leaves out.
        constraint: It starts a matcher for each completion, which must allow a stop token at the end.
        top_logprobs: How many of the likeliest tokens are reported at each position.
        forced: For each of the `n` completions, the tokens that it is given, to learn their `logprobs`.
        stop_token_ids: The tokens that end an answer, in place of the engine's.
    """

    prompt: Prompt
    n: int = 1
    max_new_tokens: int = 512
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | Sequence[int] = 0
    first: int = 0
    stop: Sequence[str] = ()
    constraint: Callable[[], Matcher] | None = None
    top_logprobs: int = 0
    forced: Sequence[Sequence[int]] = ()
    stop_token_ids: Collection[int] | None = None

    @classmethod
    def scoring(cls, prompt: Prompt, answers: Sequence[Sequence[int]], top_logprobs: int = 0) -> "Request":
        """Return the request whose completions are these answers. They share the prompt's computation."""
        longest = max(map(len, answers), default=0)
        return cls(prompt, len(answers), longest, 0, top_logprobs=top_logprobs, forced=answers)

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, wanted: str) -> None:
            if not holds:
                raise SamplingError(
                    f"{name}={getattr(self, name)!r:.200} is impossible.\nIt should be {wanted}."
                )

        def is_whole(number: object, least: int, most: float = math.inf) -> bool:
            return isinstance(number, Integral) and least <= int(number) <= most

        require("n", is_whole(self.n, 1), "a whole number above 0")
        fits = is_whole(self.max_new_tokens, 1, MAX_NEW_TOKENS)
        require("max_new_tokens", fits, f"a whole number from 1 to {MAX_NEW_TOKENS:,}")
        require(
            "temperature", isinstance(self.temperature, Real) and 0 <= self.temperature < 1e30, "0 or more"
        )
        require("top_p", isinstance(self.top_p, Real) and 0 < self.top_p <= 1, "above 0, and at most 1")
        require("seed", all(isinstance(seed, Integral) for seed in self.seeds), "a whole number")
        is_list = isinstance(self.stop, list | tuple)
        are_texts = is_list and all(isinstance(text, str) and text for text in self.stop)
        require("stop", are_texts, "a list of strings, of which none is empty")
        fits = is_whole(self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        require("top_logprobs", fits, f"a whole number from 0 to {MAX_TOP_LOGPROBS}")
        fits = len(self.forced) in (0, self.n) and all(
            0 < len(one) <= self.max_new_tokens for one in self.forced
        )
        require("forced", fits, "n lists of tokens, each of 1 to max_new_tokens")

    @property
    def seeds(self) -> list[int]:
        return list(self.seed) if isinstance(self.seed, Sequence) else [self.seed]
