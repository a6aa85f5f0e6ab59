"""What takes requests for completions: the engine, or a server."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hp_sampling.engine.generation import Generation
from hp_sampling.errors import SamplingError
from hp_sampling.sequences import Prompt, Request


class SamplingClient(ABC):
    """Requests are submitted at any time, and each step advances them. One thread at a time may call it.

    Attributes:
        stop_token_ids: The tokens that end an answer.
        max_batch_size: The most sequences that run at once.
        max_positions: The length at which a sequence ends, for a model that has no rule for later positions.
        has_logits: Whether a request may have a constraint, forced tokens or `top_logprobs`.
    """

    has_logits = True

    def __init__(
        self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_batch_size: int
    ) -> None:
        self.tokenizer, self.max_batch_size, self.stop_token_ids = tokenizer, max_batch_size, set[int]()
        config = config.get_text_config(decoder=True)
        self.vocab_size = int(config.vocab_size)
        positions: int = getattr(config, "max_position_embeddings", None) or 0
        self.max_positions = positions if positions > 0 and not vars(config).get("rope_parameters") else None
        self._open: list[Generation] = []

    @property
    def unfinished(self) -> int:
        """The number of generations that no `step` has returned yet."""
        return len(self._open)

    def submit(
        self, request: Request, on_token: Callable[[Generation], object] | None = None
    ) -> list[Generation]:
        """Queue a request, and return its `n` generations. `on_token` is called with one after each token."""
        prompt = self.checked(request.prompt)
        if request.forced:
            self.checked(Prompt([min(map(min, request.forced)), max(map(max, request.forced))]), "an answer")
            self.checked(
                Prompt([*prompt.token_ids, *max(request.forced, key=len)[1:]]), "the answered prompt"
            )
        room = self.max_positions - len(prompt.token_ids) if self.max_positions else request.max_new_tokens
        request = replace(request, prompt=prompt, max_new_tokens=min(request.max_new_tokens, room))
        stops = frozenset(self.stop_token_ids if request.stop_token_ids is None else request.stop_token_ids)
        generations = [Generation(request, at, self.tokenizer, stops, on_token) for at in range(request.n)]
        for generation in generations:
            self._add(generation)
        self._open += generations
        return generations

    def cancel(self, generation: Generation) -> None:
        """End a generation, whose place the next step frees. Any thread may call this."""
        generation.ended = True

    def step(self) -> list[Generation]:
        """Advance the generations, and return those that have ended. If a step raises, all of them fail."""
        try:
            self._advance()
        except BaseException as error:
            self.abort(error if isinstance(error, Exception) else None)
            raise
        running, ended = list[Generation](), list[Generation]()
        for generation in self._open:
            (ended if generation.ended else running).append(generation)
        self._open = running
        return ended

    def abort(self, error: Exception | None = None) -> None:
        """End every generation."""
        for generation in (one for one in self._open if not one.ended):
            generation.fail(error) if error else self.cancel(generation)
        self._open = []

    def reset(self) -> None:
        """Start afresh, after a change to the limits or to what the model computes, such as its adapter."""
        self.abort()

    def checked(self, prompt: Prompt, place: str = "the prompt") -> Prompt:
        """Return a prompt whose tokens are a list, or raise if the model cannot go on from it."""
        try:
            ids = [operator.index(token) for token in prompt.token_ids]
        except TypeError:
            ids = []
        if not ids or min(ids) < 0 or max(ids) >= self.vocab_size:
            raise SamplingError(
                f"{place} is no list of the model's token ids.\n"
                f"Give at least one, each from 0 to {self.vocab_size - 1}."
            )
        if self.max_positions and len(ids) >= self.max_positions:
            raise SamplingError(
                f"{place} has {len(ids)} tokens, and the model has {self.max_positions} positions.\n"
                "Shorten it."
            )
        return replace(prompt, token_ids=ids)

    @abstractmethod
    def _add(self, generation: Generation) -> None: ...

    @abstractmethod
    def _advance(self) -> None: ...
