"""The engine that all generation drives: requests are submitted at any time, and each step advances them."""

import operator
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteriaList

from hp_base import ran_out_of_memory
from hp_sampling.engine.batch import Batch
from hp_sampling.engine.generation import Generation, choose_from
from hp_sampling.engine.model_runner import generate
from hp_sampling.engine.trial import Batching, try_batching
from hp_sampling.errors import SamplingError
from hp_sampling.sequences import Prompt, Request


class Engine:
    """Generates from a model, and leaves it as it was. One thread at a time may call it.

    It keeps what it has computed, so tell it when the weights change.

    Attributes:
        stop_token_ids: The tokens that end an answer. By default, the model's and the tokenizer's.
        max_batch_size: The most sequences that run at once.
        cache_bytes: The bound on their keys, values and states. A sequence that needs more runs alone.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        stop_token_ids: Collection[int] | None = None,
        max_batch_size: int = 128,
        cache_bytes: int = 2 << 30,
    ) -> None:
        # peft's layers are inside the model that it wraps.
        unwrap = getattr(model, "get_base_model", lambda: model)
        self._model: PreTrainedModel = unwrap()
        self.tokenizer, self.max_batch_size, self.cache_bytes = tokenizer, max_batch_size, cache_bytes
        if stop_token_ids is None:
            own = vars(self._model.generation_config).get("eos_token_id")
            stops = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id]
            stop_token_ids = [token for token in stops if token is not None]
        self.stop_token_ids = set(stop_token_ids)
        self._config = self._model.config.get_text_config(decoder=True)
        self._batch: Batch | None = None
        self._alone = deque[Generation]()
        self._open: list[Generation] = []

    @property
    def vocab_size(self) -> int:
        return int(self._config.vocab_size)

    @property
    def unbatched(self) -> str | None:
        """Why this model takes `generate`, one completion at a time, or None if it runs in batches."""
        return self._batching if isinstance(self._batching, str) else None

    @cached_property
    def max_positions(self) -> int | None:
        """The length at which a sequence ends, for a model that has no rule for later positions."""
        if vars(self._config).get("rope_parameters"):
            return None
        positions: int | None = getattr(self._config, "max_position_embeddings", None)
        return positions if positions and positions > 0 else None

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
        stops = frozenset(self.stop_token_ids)
        generations = [Generation(request, at, self.tokenizer, stops, on_token) for at in range(request.n)]
        batching, longest = self._batching, len(prompt.token_ids) + request.max_new_tokens
        is_batched = isinstance(batching, Batching) and longest <= batching.max_tokens
        for generation in generations:
            self._batched().add(generation) if is_batched else self._alone.append(generation)
        self._open += generations
        return generations

    def cancel(self, generation: Generation) -> None:
        """End a generation, whose place the next step frees. Any thread may call this."""
        generation.ended = True

    def step(self) -> list[Generation]:
        """Give each running generation a token, read some of the prompts, and return those that have ended.

        One that runs alone gets all of its tokens. If a step raises, all fail, and the engine starts afresh.
        """
        try:
            with torch.inference_mode(False), torch.no_grad():
                if self._batch:
                    self._batch.step()
                    self._alone += self._batch.refused
                    self._batch.refused.clear()
                if self._alone:
                    self._generate_alone(self._alone.popleft())
        except BaseException as error:
            self.abort(error if isinstance(error, Exception) else None)
            raise
        running, ended = list[Generation](), list[Generation]()
        for generation in self._open:
            (ended if generation.ended else running).append(generation)
        self._open = running
        return ended

    def abort(self, error: Exception | None = None) -> None:
        """End every generation, and free the caches."""
        for generation in (one for one in self._open if not one.ended):
            generation.fail(error) if error else self.cancel(generation)
        self._open, self._alone = [], deque()
        if self._batch:
            self._batch.release()
            self._batch.scheduler.waiting.clear()

    def weights_changed(self) -> None:
        """Drop all that the earlier weights computed. Running generations go on from their tokens so far."""
        if self._batch:
            self._batch.unbind()
            self._batch.scheduler.forget()

    def weights_moved(self) -> None:
        """Let go of the weights' tensors, whose values the model will hold in others by the next step."""
        if self._batch:
            self._batch.unbind()

    def release(self) -> None:
        """Do what `weights_changed` does, and free the caches' memory until the next step."""
        if self._batch:
            self._batch.release()

    def reset(self) -> None:
        """Start afresh, after a change to the limits or to what the model computes, such as its adapter."""
        self.abort()
        self._batch = None

    def reserve(self) -> None:
        """Take all the memory that the caches may use, so that a server shows at once whether it fits."""
        if not self.unbatched:
            self._batched().reserve()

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

    @cached_property
    def _batching(self) -> Batching | str:
        with torch.inference_mode(False), torch.no_grad():
            return try_batching(self._model)

    def _batched(self) -> Batch:
        assert isinstance(self._batching, Batching)
        with torch.inference_mode(False):
            self._batch = self._batch or Batch(self._batching, self.max_batch_size, self.cache_bytes)
        return self._batch

    def _generate_alone(self, generation: Generation) -> None:
        """Complete one by transformers' `generate`, choosing tokens as a batch does."""
        prompt, device = generation.request.prompt, self._model.device

        def force_choice(_: Tensor, logits: Tensor) -> Tensor:
            # On an accelerator, `generate` may take one more step before it hears of the end.
            if not generation.ended:
                choose_from(logits, [generation], [generation.take_settings(logits.shape[1])])
            forced = torch.full_like(logits, -torch.inf)
            forced[0, generation.token_ids[-1:] or 0] = 0
            return forced

        def has_ended(*_: Any, **__: Any) -> Tensor:
            return torch.tensor([generation.ended], device=device)

        if generation.ended:
            return
        try:
            generate(
                self._model,
                [*prompt.token_ids, *generation.token_ids],
                prompt.inputs() if prompt.inputs else {},
                max_new_tokens=generation.request.max_new_tokens,
                logits_processor=LogitsProcessorList([force_choice]),
                stopping_criteria=StoppingCriteriaList([has_ended]),
            )
        except Exception as error:
            if ran_out_of_memory(error) or not prompt.inputs:
                raise
            generation.fail(
                error
            )  # Images that do not fit their prompt must not cost the others their answers.
