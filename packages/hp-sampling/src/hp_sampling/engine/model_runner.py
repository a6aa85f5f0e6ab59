"""Runs a model's own forward for each kind of pass, on the engine's cache."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from hp_kernels import PageTable
from hp_sampling._compat import attention_implementation
from hp_sampling.engine.attention import NAME, ForwardMode, forward_mode
from hp_sampling.engine.kv_cache import KeyValueCache
from hp_sampling.engine.passes import CacheIsFilled, Chunk, Decode, MediaPrefill, Prefill, Survey, as_tensor
from hp_sampling.engine.states import RowStates, States, StatesOnly

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class MediaResult(NamedTuple):
    logits: Tensor  # after the prompt, [1, vocabulary]
    shift: int  # as in `Chunk`
    states: States


@contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[None]:
    """Turn dropout and gradients off for a while."""
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def generate(model: Any, token_ids: Sequence[int], inputs: Mapping[str, Tensor], **options: Any) -> None:
    """Call transformers' `generate` on one prompt. `inputs` go to the model too."""
    ids = as_tensor([token_ids], model.device)
    arguments = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    arguments |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    # The model's own defaults may hold penalties, which would change the logits.
    defaults, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with evaluating(model):
            model.generate(**arguments, do_sample=False, use_cache=True, **options)
    finally:
        model.generation_config = defaults


class ModelRunner:
    """Making it runs the model on two tokens, which shows what its layers keep. The caches begin empty.

    Attributes:
        state_bytes: What one sequence's states take. It is 0 for a model that has only attention.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.device = model, model.device
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = next(name for name in _CACHE_ARGUMENTS if name in arguments)
        # With any other value, Gemma 4 drops queries in its last layers.
        self._all_tokens = {"logits_to_keep": 0} if "logits_to_keep" in arguments else {}
        self._holder, survey = StatesOnly(config=model.config), Survey()
        ids = as_tensor([[model.config.get_text_config(decoder=True).vocab_size // 3] * 2], self.device)
        logits = self._forward(survey, self._holder, ids, as_tensor([[0, 1]], self.device))
        embedding: Any = model.get_input_embeddings()
        is_apart = isinstance(embedding, nn.Embedding) and embedding.weight.device != self.device
        self.host_embedding: nn.Embedding | None = embedding if is_apart else None
        self.vocabulary = logits.shape[-1]
        self.state_bytes = sum(one.nbytes for one in self._holder.states())
        self.cache = KeyValueCache(survey.shapes, self.device)
        self.rows = RowStates(self._holder.states())

    def release(self) -> None:
        self.cache.resize(0, 0)
        self.rows = RowStates(self._holder.states())

    def prefill(self, chunks: Sequence[Chunk], states: States | None = None) -> States:
        """Store the chunks' keys and values. A model with states takes one chunk, and returns its states."""
        mode = Prefill(self.cache.layers, chunks, self.device, stops_early=not self.state_bytes)
        positions = [one.start + one.shift + at for one in chunks for at in range(len(one.token_ids))]
        inputs = as_tensor([[token for one in chunks for token in one.token_ids], positions], self.device)
        fresh = StatesOnly(config=self.model.config)
        with self._holder.holding(states) if states else nullcontext(fresh) as cache, suppress(CacheIsFilled):
            self._forward(mode, cache, inputs[:1], inputs[1:])
        return states or fresh.states()

    def prefill_with_media(self, prompt: Chunk, inputs: Mapping[str, Tensor]) -> MediaResult:
        """Store a whole prompt's keys and values. `generate` knows each family's arguments and positions."""
        mode, cache = (
            MediaPrefill(self.cache.layers, [prompt], self.device),
            StatesOnly(config=self.model.config),
        )
        seen: dict[str, Any] = {}

        def keep_logits(_: Tensor, logits: Tensor) -> Tensor:
            seen.setdefault("logits", logits)
            return logits

        def keep_positions(_: Any, __: Any, arguments: dict[str, Any]) -> None:
            seen.setdefault("positions", arguments.get("position_ids"))

        options = {self._cache_argument: cache, "logits_processor": LogitsProcessorList([keep_logits])}
        with (
            self._running(mode, own_masks=True),
            self.model.register_forward_pre_hook(keep_positions, with_kwargs=True),
        ):
            generate(self.model, prompt.token_ids, inputs, max_new_tokens=1, **options, **self._all_tokens)
        if seen["positions"] is None or mode.calls != len(self.cache.layers):
            raise NotImplementedError("the model reads images in its own way")
        # With several kinds of position, text goes on from the last kind's.
        shift = int(seen["positions"].flatten()[-1]) + 1 - len(prompt.token_ids)
        return MediaResult(seen["logits"], shift, cache.states())

    def decode(
        self, token_ids: Tensor, positions: Tensor, table: PageTable, embedded: Tensor | None = None
    ) -> Tensor:
        """Append a token to each of the first rows, and return the next logits, [rows, vocabulary].

        `embedded` has the bytes of what `host_embedding` makes of the tokens, which no graph could look up.
        """
        with ExitStack() as stack:
            cache = stack.enter_context(self._holder.holding(self.rows.rows(0, len(token_ids))))
            if (embedding := self.host_embedding) and embedded is not None:
                rows = embedded.view(embedding.weight.dtype).view(len(token_ids), 1, -1)
                stack.callback(setattr, embedding, "forward", embedding.forward)
                embedding.forward = lambda _: rows  # type: ignore[method-assign, assignment]
            ids, at = token_ids.long()[:, None], positions.long()[:, None]
            return self._forward(Decode(self.cache.layers, table), cache, ids, at)[:, 0]

    def _forward(self, mode: ForwardMode, cache: StatesOnly, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Return the logits after each row's last token, [rows, 1, vocabulary]."""
        arguments = {"input_ids": token_ids, "position_ids": positions, self._cache_argument: cache}
        with self._running(mode):
            logits: Tensor = self.model(**arguments, use_cache=True).logits
        return logits

    @contextmanager
    def _running(self, mode: ForwardMode, *, own_masks: bool = False) -> Iterator[None]:
        head = self.model.get_output_embeddings()
        with (
            evaluating(self.model),
            attention_implementation(self.model, NAME),
            forward_mode(mode, own_masks=own_masks),
            head.register_forward_pre_hook(lambda _, given: (given[0][:, -1:], *given[1:])),
        ):
            yield
