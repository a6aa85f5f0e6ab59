"""The Sampler, which checks a call, sends each prompt to a batch or to `generate`, and chooses its tokens.

Each completion has a stream of noise of its own, so batches change nothing.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
)

from hp_base import seed_of
from hp_sampling.errors import SamplingError
from hp_sampling.scheduler import Scheduler, max_length
from hp_sampling.sequences import MAX_NEW_TOKENS, Advance, Completion, Prompt, Request
from hp_sampling.trial import Batching, try_batching

_BLOCK = 256  # the tokens in each block of the vocabulary that `_draw` chooses among


class Sampler:
    """Generates from a model's current weights, and leaves the model as it was.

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
        self._tokenizer, self.max_batch_size, self.cache_bytes = tokenizer, max_batch_size, cache_bytes
        if stop_token_ids is None:
            own = vars(self._model.generation_config).get("eos_token_id")
            stops = [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id]
            stop_token_ids = [token for token in stops if token is not None]
        self.stop_token_ids = set(stop_token_ids)
        self._config = self._model.config.get_text_config(decoder=True)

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

    def sample(
        self,
        prompts: Sequence[Sequence[int] | Prompt],
        n: int = 1,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int | Sequence[int] = 0,
        *,
        only: Collection[int] | None = None,
        on_token: Callable[[int, int], object] | None = None,
        on_completion: Callable[[int, Completion], object] | None = None,
    ) -> list[list[Completion]]:
        """Return `n` completions of each prompt's token ids. Temperature 0 is greedy.

        The random numbers depend on `seed`, the prompt's tokens, the completion's number and the position.
        A prompt that comes again goes on counting its completions, so they differ.

        With `only`, the prompts at other indices get none, so that processes can divide one call.
        `on_token` and `on_completion` get a prompt's index, with each token and completion as it comes.
        """
        seeds = list(seed) if isinstance(seed, Sequence) else [seed]
        _check_options(n, max_new_tokens, temperature, top_p, seeds)
        given = [self._checked(index, prompt) for index, prompt in enumerate(prompts)]
        count, earlier, work = n if temperature else 1, Counter[tuple[int, ...]](), list[list[Request]]()
        for index, prompt in enumerate(given):
            ids, first = list(prompt.token_ids), earlier[tuple(prompt.token_ids)]
            earlier[tuple(ids)] += n
            room = min(
                max_new_tokens, self.max_positions - len(ids) if self.max_positions else max_new_tokens
            )
            if only is None or index in only:
                streams = (_noise_of([*map(int, seeds)], ids, first + number) for number in range(count))
                work.append([Request(index, number, ids, room, s) for number, s in enumerate(streams)])
        done: list[dict[int, Completion]] = [{} for _ in given]

        def advance(sequences: Sequence[Request], logits: Tensor) -> list[bool]:
            chosen = _choose_tokens(logits, [one.noise for one in sequences], temperature, top_p)
            for one, token, statistics in zip(sequences, *chosen, strict=True):
                one.token_ids.append(token)
                one.statistics.append(statistics)
                if on_token:
                    on_token(one.prompt, token)
                if token in self.stop_token_ids or len(one.token_ids) == one.max_new_tokens:
                    for number in [one.number] if temperature else range(n):
                        done[one.prompt][number] = completion = self._completion(one)
                        if on_completion:
                            on_completion(one.prompt, completion)
            return [one.number in done[one.prompt] for one in sequences]

        self._run(work, given, advance)
        return [[some[number] for number in sorted(some)] for some in done]

    def _run(self, work: Sequence[list[Request]], prompts: Sequence[Prompt], advance: Advance) -> None:
        text = [siblings for siblings in work if not prompts[siblings[0].prompt].inputs]
        with self._generating():
            if text and isinstance(batching := self._batching, Batching):
                batched = [siblings for siblings in text if max_length(siblings) <= batching.max_tokens]
                Scheduler(self._model, batching, self.max_batch_size, self.cache_bytes).run(batched, advance)
            for siblings in (siblings for siblings in work if not siblings[0].token_ids):
                load = prompts[siblings[0].prompt].inputs
                inputs = load() if load else {}
                for sequence in siblings:
                    _generate_alone(self._model, sequence, inputs, advance)

    @cached_property
    def _batching(self) -> Batching | str:
        with self._generating():
            return try_batching(self._model)

    @contextmanager
    def _generating(self) -> Iterator[None]:
        training = [module for module in self._model.modules() if module.training]
        self._model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def _checked(self, index: int, prompt: Sequence[int] | Prompt) -> Prompt:
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
        try:
            ids = [operator.index(token) for token in prompt.token_ids]
        except TypeError:
            ids = []
        if not ids or min(ids) < 0 or max(ids) >= self._config.vocab_size:
            raise SamplingError(
                f"prompts[{index}] is no list of the model's token ids.\n"
                f"Give at least one, each from 0 to {self._config.vocab_size - 1}."
            )
        if self.max_positions and len(ids) >= self.max_positions:
            raise SamplingError(
                f"prompts[{index}] has {len(ids)} tokens, and the model has {self.max_positions} positions.\n"
                "Shorten it."
            )
        return replace(prompt, token_ids=ids)

    def _completion(self, sequence: Request) -> Completion:
        ids = sequence.token_ids
        reason: Literal["stop", "length"] = "stop" if ids[-1] in self.stop_token_ids else "length"
        # Other special tokens may be part of the answer, as around a tool call.
        text = str(self._tokenizer.decode(ids[:-1] if reason == "stop" else ids))
        logprobs, *at_temperature = map(list, zip(*sequence.statistics, strict=True))
        return Completion(text, list(ids), logprobs, reason, list(sequence.prompt_ids), *at_temperature)


def _noise_of(seed: Sequence[int], prompt_ids: Sequence[int], number: int) -> np.random.Generator:
    """Return the stream of a prompt's completion `number`. Each position draws equally much from it."""
    return np.random.Generator(np.random.PCG64(seed_of((list(seed), list(prompt_ids), number), size=16)))


def _choose_tokens(
    logits: Tensor, noise: Sequence[np.random.Generator], temperature: float, top_p: float
) -> tuple[list[int], list[list[float]]]:
    """Return a token for each row of `logits`, and its statistics as `Request` has them."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    found = logprobs.new_zeros(3, len(logits))
    if temperature == 0:
        tokens = logprobs.argmax(-1)
    else:
        scaled = logprobs
        if temperature != 1:
            scaled = ((logprobs - logprobs.amax(-1, keepdim=True)) / temperature).log_softmax(-1)
        weights = scaled.exp()
        kept = weights if top_p == 1 else _nucleus(weights, top_p)
        tokens = _draw(kept, noise).clamp(max=logits.shape[1] - 1)
        # A token that is ruled out adds 0 times minus infinity.
        found[1], found[2] = scaled.gather(1, tokens[:, None])[:, 0], -weights.mul_(scaled).nansum(-1)
    found[0] = logprobs.gather(1, tokens[:, None])[:, 0]
    chosen = found.T.tolist()
    if not all(math.isfinite(own[0]) for own in chosen):
        raise SamplingError(
            "the model's logits are not finite.\nCheck its weights, and if it runs in fp16, use bf16 or fp32."
        )
    return tokens.tolist(), chosen


def _nucleus(weights: Tensor, top_p: float) -> Tensor:
    """Keep the fewest likely tokens that hold `top_p` of the weight, and those that tie with the last."""
    descending = weights.sort(-1, descending=True).values
    total = descending.cumsum(-1)
    last = (total < top_p * total[:, -1:]).sum(-1, keepdim=True)
    return weights.where(weights >= descending.gather(1, last), 0)


def _draw(weights: Tensor, noise: Sequence[np.random.Generator]) -> Tensor:
    """Draw a block of the vocabulary and then a token in it, each as the winner of an exponential race.

    Rounding changes a race only at a near tie, while it would shift every bound of a cumulative sum.
    """
    blocks = F.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    drawn = np.stack([stream.standard_exponential(blocks.shape[1] + _BLOCK) for stream in noise])
    times = torch.from_numpy(drawn).float().clamp(min=1e-30).to(weights.device)
    block = (blocks.sum(-1) / times[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(len(block), device=block.device), block]
    return torch.add((inside / times[:, :_BLOCK]).argmax(-1), block, alpha=_BLOCK)


def _generate_alone(model: Any, sequence: Request, inputs: Mapping[str, Tensor], advance: Advance) -> None:
    """Complete a request by `generate`, choosing tokens as a batch does. `inputs` go to the model too."""
    ended, token_ids = [False], torch.tensor([sequence.prompt_ids], device=model.device)

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        # On an accelerator, `generate` may take one more step before it hears of the end.
        if not ended[0]:
            ended[:] = advance([sequence], logits)
        forced = torch.full_like(logits, -torch.inf)
        forced[0, sequence.token_ids[-1]] = 0
        return forced

    def has_ended(*_: Any, **__: Any) -> Tensor:
        return torch.tensor(ended, device=model.device)

    arguments = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    arguments |= {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    # The model's own defaults may hold penalties, which would change the logits.
    defaults, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.generate(
            **arguments,
            max_new_tokens=sequence.max_new_tokens,
            do_sample=False,
            use_cache=True,
            logits_processor=LogitsProcessorList([force_choice]),
            stopping_criteria=StoppingCriteriaList([has_ended]),
        )
    finally:
        model.generation_config = defaults


def _check_options(n: int, max_new_tokens: int, temperature: float, top_p: float, seeds: list[int]) -> None:
    def require(name: str, value: object, holds: bool, wanted: str) -> None:
        if not holds:
            raise SamplingError(f"{name}={value!r} is impossible.\nIt should be {wanted}.")

    require("n", n, isinstance(n, Integral) and n > 0, "a whole number above 0")
    fits = isinstance(max_new_tokens, Integral) and 0 < max_new_tokens <= MAX_NEW_TOKENS
    require("max_new_tokens", max_new_tokens, fits, f"a whole number from 1 to {MAX_NEW_TOKENS:,}")
    is_finite = isinstance(temperature, Real) and 0 <= temperature < math.inf
    require("temperature", temperature, is_finite, "0 or more")
    require("top_p", top_p, isinstance(top_p, Real) and 0 < top_p <= 1, "above 0, and at most 1")
    require("seed", seeds, all(isinstance(seed, Integral) for seed in seeds), "a whole number")
