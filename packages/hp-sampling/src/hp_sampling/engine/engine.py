"""The engine that all generation drives: requests are submitted at any time, and each step advances them."""

from collections import deque
from collections.abc import Collection
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteriaList

from hp_base import ran_out_of_memory
from hp_sampling.engine.batch import Batch
from hp_sampling.engine.client import SamplingClient
from hp_sampling.engine.generation import Generation, choose_from
from hp_sampling.engine.media import AroundMedia
from hp_sampling.engine.model_runner import generate
from hp_sampling.engine.trial import Batching, try_batching


class Engine(SamplingClient):
    """Generates from a model, and leaves it as it was. By default, it stops on the model's end tokens.

    It keeps what it has computed, so tell it when the weights change.

    Attributes:
        cache_bytes: The bound on the keys, values and states. A sequence that needs more runs alone.
        repeatable: Whether no bit of a result depends on the requests before the last `release`. On a CPU,
            each size of batch is then captured when it first comes.
        around_media: It gives a context in which the model reads a prompt with `inputs`. Set both of these
            before the first request.
    """

    repeatable = False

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
        self.model: PreTrainedModel = unwrap()
        super().__init__(self.model.config, tokenizer, max_batch_size)
        self.cache_bytes = cache_bytes
        self.around_media: AroundMedia = nullcontext
        if stop_token_ids is None:
            own = vars(self.model.generation_config).get("eos_token_id")
            stops = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id]
            stop_token_ids = [token for token in stops if token is not None]
        self.stop_token_ids = set(stop_token_ids)
        self._batch: Batch | None = None
        self._alone = deque[Generation]()

    @property
    def unbatched(self) -> str | None:
        """Why this model takes `generate`, one completion at a time, or None if it runs in batches."""
        return self._batching if isinstance(self._batching, str) else None

    def _add(self, generation: Generation) -> None:
        request, batching = generation.request, self._batching
        longest = len(request.prompt.token_ids) + request.max_new_tokens
        is_batched = isinstance(batching, Batching) and longest <= batching.max_tokens
        self._batched().add(generation) if is_batched else self._alone.append(generation)

    def _advance(self) -> None:
        """Give each running generation a token, and read some of the prompts. One that runs alone ends."""
        with torch.inference_mode(False), torch.no_grad():
            if self._batch:
                self._batch.step()
                self._alone += self._batch.refused
                self._batch.refused.clear()
            if self._alone:
                self._generate_alone(self._alone.popleft())

    def abort(self, error: Exception | None = None) -> None:
        """End every generation, and free the caches."""
        super().abort(error)
        self._alone = deque()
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
        super().reset()
        self._batch = None

    def reserve(self) -> None:
        """Take all the memory that the caches may use, so that a server shows at once whether it fits."""
        if not self.unbatched:
            self._batched().reserve()

    @cached_property
    def _batching(self) -> Batching | str:
        with torch.inference_mode(False), torch.no_grad():
            return try_batching(self.model)

    def _batched(self) -> Batch:
        assert isinstance(self._batching, Batching)
        with torch.inference_mode(False):
            self._batch = self._batch or Batch(
                self._batching,
                self.max_batch_size,
                self.cache_bytes,
                self.around_media,
                repeatable=self.repeatable,
            )
        return self._batch

    def _generate_alone(self, generation: Generation) -> None:
        """Complete one by transformers' `generate`, choosing tokens as a batch does."""
        prompt, device = generation.request.prompt, self.model.device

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
            with self.around_media(prompt) if prompt.inputs else nullcontext():
                generate(
                    self.model,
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
