"""One completion while it grows, and how it gets each token."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hp_base import seed_of
from hp_kernels import Strategy, choose_tokens, noise_size
from hp_mesh import to_device
from hp_sampling.errors import SamplingError
from hp_sampling.sequences import Completion, Request

_CONTEXT = 4  # A tokenizer may write a token otherwise at the start of a text, or inside a character.
_NOT_FINITE = (
    "the model's logits are not finite.\nCheck its weights, and if it runs in fp16, use bf16 or fp32."
)


class Generation:
    """A request's completion `number`, counted from 0, with the tokens that it has so far.

    Attributes:
        finish_reason: None until it has ended. A failed one has `error`, and a cancelled one has neither.
        top_logprobs: At each position, the likeliest tokens with their log-probabilities, if asked for.
    """

    def __init__(
        self,
        request: Request,
        number: int,
        tokenizer: PreTrainedTokenizerBase,
        stop_token_ids: Collection[int],
        on_token: Callable[["Generation"], object] | None,
    ) -> None:
        self.request, self.number = request, number
        self._tokenizer, self.stop_token_ids, self._on_token = tokenizer, stop_token_ids, on_token
        self.token_ids, self.logprobs = list[int](), list[float]()
        self.top_logprobs: list[list[tuple[int, float]]] = []
        self.sampled_logprobs, self._entropies = list[float](), list[float]()
        self.finish_reason: Literal["stop", "length"] | None = None
        self.error: Exception | None = None
        self.ended, self.cached_tokens = False, 0
        self._matcher = request.constraint() if request.constraint else None
        self._forced = request.forced[number] if request.forced else ()
        self._stop_reach = max((len(text.encode(errors="replace")) for text in request.stop), default=0)
        self._noise: np.random.Generator | None = None
        self._settings: np.ndarray | None = None

    @property
    def strategy(self) -> Strategy:
        if not self.request.temperature:
            return Strategy.GREEDY
        return Strategy.TEMPERATURE if self.request.top_p == 1 else Strategy.NUCLEUS

    @property
    def needs_logits(self) -> bool:
        """Whether the choice that a decoding step makes by itself is not enough."""
        return bool(self._matcher or self._forced or self.request.top_logprobs)

    @property
    def forced_token(self) -> int:
        """The token that it must take next, or -1."""
        return self._forced[len(self.token_ids)] if self._forced and not self.ended else -1

    def settings(self, vocabulary: int) -> np.ndarray:
        """Return what `choose_tokens` takes for the next token.

        Each completion has a stream of noise of its own, of which each position draws equally much.
        """
        request = self.request
        if self._settings is None:
            self._settings = np.zeros(2 + noise_size(vocabulary), np.float32)
            self._settings[:2] = request.temperature, request.top_p
            if request.temperature:
                key = [*map(int, request.seeds)], list(request.prompt.token_ids), request.first + self.number
                self._noise = self._noise or np.random.Generator(np.random.PCG64(seed_of(key, size=16)))
                self._settings[2:] = self._noise.standard_exponential(noise_size(vocabulary))
        return self._settings

    def take_settings(self, vocabulary: int) -> np.ndarray:
        """Return them for a choice that is made now."""
        settings = self.settings(vocabulary)
        self._settings = None if self._noise else settings
        return settings

    def append(self, token: int, logprob: float, sampled_logprob: float, entropy: float) -> None:
        if not math.isfinite(logprob):
            return self.fail(SamplingError(_NOT_FINITE))
        self.token_ids.append(token)
        self.sampled_logprobs.append(sampled_logprob)
        self.logprobs.append(logprob)  # A stream's thread takes its length for the others'.
        self._entropies.append(entropy)
        if self._forced:
            self.finish_reason = "stop" if len(self.token_ids) == len(self._forced) else None
        elif token in self.stop_token_ids or self._reached_stop_string():
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.request.max_new_tokens:
            self.finish_reason = "length"
        elif self._matcher:
            self._matcher.accept(token)
        self.ended = self.ended or bool(self.finish_reason)
        if self._on_token:
            self._on_token(self)

    def fail(self, error: Exception) -> None:
        self.error, self.ended = error, True

    def completion(self) -> Completion:
        """Return the result of one that has finished, or raise its error."""
        if self.error or not self.finish_reason:
            raise self.error or SamplingError("the answer has not finished.\nCall `step` until it has.")
        ids, prompt_ids = self.token_ids, list(self.request.prompt.token_ids)
        # Other special tokens may be part of the answer, as around a tool call.
        text = self._text(ids[:-1] if ids[-1] in self.stop_token_ids else ids)
        end = min((text.index(stop) for stop in self.request.stop if stop in text), default=None)
        lists = list(self.sampled_logprobs), list(self._entropies)
        return Completion(text[:end], list(ids), list(self.logprobs), self.finish_reason, prompt_ids, *lists)

    def allowed(self) -> Tensor | None:
        """Return the tokens that its constraint allows next. If that raises, this one alone fails."""
        try:
            return self._matcher.allowed() if self._matcher else None
        except SamplingError as error:
            self.fail(error)
            return None

    def _reached_stop_string(self) -> bool:
        def holds_one(ids: list[int]) -> bool:
            return any(map(self._text(ids).__contains__, self.request.stop))

        tail = self.token_ids[-self._stop_reach - _CONTEXT :]
        return bool(self._stop_reach) and holds_one(tail) and holds_one(self.token_ids)

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))


def choose_from(logits: Tensor, generations: Sequence[Generation], settings: Sequence[np.ndarray]) -> None:
    """Give each generation its next token from its row of `logits`, within its constraint."""
    device, masks = logits.device, [one.allowed() for one in generations]
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    if any(mask is not None for mask in masks):
        free = torch.ones(logits.shape[1], dtype=torch.bool, device="cpu")
        allowed = torch.stack([free if mask is None else mask[: len(free)] for mask in masks])
        logits = logits.where(to_device(allowed, device), -torch.inf)
    strategy = max(one.strategy for one in generations)
    choices = choose_tokens(logits, to_device(torch.from_numpy(np.stack(settings)), device), strategy)
    if max(forced := [one.forced_token for one in generations]) >= 0:
        given = to_device(torch.tensor(forced, dtype=choices.dtype, device="cpu"), device)
        choices[:, 0] = given.where(given >= 0, choices[:, 0])
    choices[:, 1] = logprobs.gather(1, choices[:, :1].long())[:, 0]
    likeliest = logprobs.topk(min(max(one.request.top_logprobs for one in generations), logits.shape[1]))
    rows = torch.cat([choices, likeliest.indices.float(), likeliest.values], 1).tolist()
    for one, (token, logprob, sampled, entropy, *top) in zip(generations, rows, strict=True):
        if one.ended:
            continue
        if count := one.request.top_logprobs:
            one.top_logprobs.append(
                [*zip(map(int, top[: len(top) // 2]), top[len(top) // 2 :], strict=True)][:count]
            )
        one.append(int(token), logprob, sampled, entropy)
