"""Sampling on the server at `generation.endpoint`, for which no rank needs the whole model."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hp_data import Sample
from hp_mesh import HostGroup
from hp_sampling import Completer, Completion, Prompt, RemoteSampler, ServerError
from hp_trainer.errors import SamplerFailed
from hp_trainer.trainer.endpoint import SentAdapters, open_server
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.sampling import Sampling

T = TypeVar("T")

# A probe is a few answers of the server to the start of a prompt, which the trainer then scores.
_PROBE_ANSWERS, _PROBE_TOKENS, _PROBE_LENGTH, _PROBE_TEXT = 8, 16, 128, "Once upon a time"
# `auto` allows this multiple of the gap that the server showed at first, within these bounds.
_GROWTH, _LEAST_LIMIT, _MOST_LIMIT = 10, 0.02, 0.2
_TRIAL_VALUES = [4.0**power for power in range(-5, 2)]
_OTHER_TEMPERATURE = 2.0


class RemoteSampling(Sampling):
    """Rank 0 sends each new version of the adapter, and each rank then asks for its share of the answers.

    Attributes:
        adapters: What rank 0 has sent.
    """

    def __init__(self, module: TrainModule, tokenizer: PreTrainedTokenizerBase, ranks: HostGroup) -> None:
        super().__init__(module, ranks, module.mesh.size)
        self._keys, server = module.spec.config.generation, open_server(module.spec.config)
        self._server, self.adapters = server, SentAdapters(server, module.spec)
        self._sampler = RemoteSampler(
            server, module.model.model.config, tokenizer, self._keys.batch_size, module.beat
        )
        self._checked: dict[str, Tensor] = {}  # on rank 0, the version that the server is known to have
        self._limit: float | None = None  # on the gap, once the server has passed its trial
        self._obeys_temperature = False

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[Sequence[Sequence[int]]]
    ) -> list[list[float]]:
        pairs = [(one.token_ids, ids) for one, own in zip(prompts, answers, strict=True) for ids in own]
        size = self._keys.batch_size
        parts = (self._logprobs(pairs[at : at + size]) for at in range(0, len(pairs), size))
        sums = (float(one.sum()) for part in parts for one in part)
        return [[next(sums) for _ in own] for own in answers]

    def _on_each_rank(
        self, prompts: Sequence[Prompt], temperature: float, work: Callable[[Completer], T], *, keep: bool
    ) -> list[T]:
        def share() -> T:
            found = work(self._sampler)
            self._sampler.drain()
            self._wait_long()
            return found

        try:
            if prompts:
                self._update(min(prompts, key=lambda one: len(one.token_ids)), temperature)
            self.adapters.is_in_use = True
            shares = self._ranks.on_each_rank(share)
            self.adapters.is_in_use = False
            return shares
        except ServerError as error:
            self._checked = {}  # A server that comes back has lost it.
            raise SamplerFailed(f"generation.endpoint: {error}") from None

    def _update(self, prompt: Prompt, temperature: float) -> None:
        """See to it that the server has the current weights, and reports what it draws from."""
        if not prompt.token_ids:  # An episode's is made as it begins.
            prompt = Prompt(self._sampler.tokenizer.encode(_PROBE_TEXT))
        prompt, weights = self._sampler.checked(prompt), self._gathered()
        if self._limit is None:
            self._limit = self._try_server(prompt, weights)
        is_known = self.adapters.name and _are_equal(weights, self._checked)
        if not self._ranks.broadcast(bool(is_known)):
            self._checked = {}
            probe = self._probe(prompt, self._send(weights))
            if not (gap := _gap(_reported(probe), self._scored(probe))) <= self._limit:
                raise SamplerFailed(
                    f"{self._server.url} does not compute with the adapter that it was just sent: "
                    f"{_differ(gap, self._limit)}.\nRestart it, or raise generation.max_logprob_gap."
                )
            self._checked = weights
        if temperature not in (0, 1) and not self._obeys_temperature:
            probe = self._probe(prompt, self._sampler.model, _OTHER_TEMPERATURE)
            at_that, at_1 = (_gap(_reported(probe), self._scored(probe, t)) for t in (_OTHER_TEMPERATURE, 1))
            if at_that > at_1:
                raise SamplerFailed(
                    f"the log-probabilities of {self._server.url} ignore the temperature.\n"
                    "Start vLLM with --logprobs-mode processed_logprobs, or sample at a temperature of 1."
                )
            self._obeys_temperature = True

    def _try_server(self, prompt: Prompt, weights: dict[str, Tensor]) -> float:
        """Check the server's base, and that it applies all of an adapter. Return the limit on later gaps.

        A new adapter changes nothing, so the trial takes one whose B is large enough to show.
        """
        asked, url = self._keys.max_logprob_gap, self._server.url
        limit, base = (
            _MOST_LIMIT if asked == "auto" else asked,
            self._from_first_rank(self._server.names).base,
        )
        probe = self._probe(prompt, base)
        bare = self._scored(probe, b=0)
        if not (noise := _gap(_reported(probe), bare)) <= limit:
            raise SamplerFailed(
                f"{base} at {url} is not the model that is trained: {_differ(noise, limit)}.\n"
                f"Serve {self._module.spec.config.model.name_or_path}. If only its quantization differs, "
                "raise generation.max_logprob_gap."
            )
        showing = (b for b in _TRIAL_VALUES if _gap(self._scored(probe, b=b), bare) > 4 * noise + 0.1)
        b = next(showing, _TRIAL_VALUES[-1])
        probe = self._probe(prompt, self._send(_with_b(weights, b)))
        self._checked, adapted = {}, self._scored(probe, b=b)
        gap, effect = _gap(_reported(probe), adapted), _gap(self._scored(probe, b=0), adapted)
        if not gap <= (allowed := 2 * noise + effect / 5):
            raise SamplerFailed(
                f"{url} leaves out some or all of an adapter: with a trial one, {_differ(gap, allowed)}.\n"
                "Set lora.targets to layers that the server adapts; its log may name those that it skips."
            )
        return min(max(_GROWTH * max(noise, gap), _LEAST_LIMIT), limit) if asked == "auto" else limit

    def _gathered(self) -> dict[str, Tensor]:
        """Return the adapter's weights, which are on `meta` beyond rank 0."""
        parameters, is_first = self._module.parameters, self._ranks.rank == 0
        return {name: parameters.gather(name, keep=is_first) for name in parameters.shapes}

    def _send(self, weights: dict[str, Tensor]) -> str:
        return self._from_first_rank(lambda: self.adapters.replace(weights))

    def _probe(self, prompt: Prompt, model: str, temperature: float = 1.0) -> list[Completion]:
        length = max(min(_PROBE_LENGTH, self._module.spec.longest), 2)
        tokens = min(_PROBE_TOKENS, length // 2)
        start, seed = prompt.token_ids[: length - tokens], self._module.counters.steps
        self._sampler.model, self._sampler.stop_token_ids = model, set()
        return self._from_first_rank(
            lambda: self._sampler.sample([start], _PROBE_ANSWERS, tokens, temperature, seed=seed)[0]
        )

    def _scored(self, probe: list[Completion], temperature: float = 1.0, b: float | None = None) -> Tensor:
        """Return the trainer's log-probabilities of a probe. `b` replaces each element of every B."""
        parameters = self._module.parameters
        own = {name: parameters.as_computed(name) for name in parameters.trainable}
        with nullcontext() if b is None else parameters.computing_with(_with_b(own, b)):
            return torch.cat(self._logprobs([(one.prompt_ids, one.token_ids) for one in probe], temperature))

    def _logprobs(
        self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], temperature: float = 1.0
    ) -> list[Tensor]:
        samples = [
            Sample(
                np.array([*prompt, *answer], np.int32),
                np.array([0] * len(prompt) + [1] * len(answer), np.float32),
            )
            for prompt, answer in pairs
        ]
        with self._module.model.loss_mode(temperature=temperature):
            return self._module.logprobs_by_sample(self._module.pack(samples))

    def _from_first_rank(self, work: Callable[[], T]) -> T:
        self._wait_long()
        (found,) = self._ranks.on_each_rank(lambda: [] if self._ranks.rank else [work()])[0]
        return found


def _with_b(weights: dict[str, Tensor], value: float) -> dict[str, Tensor]:
    return {
        name: torch.full_like(one, value) if ".lora_B." in name else one.detach().clone()
        for name, one in weights.items()
    }


def _are_equal(weights: dict[str, Tensor], others: dict[str, Tensor]) -> bool:
    return bool(others) and all(not one.is_meta and one.equal(others[name]) for name, one in weights.items())


def _reported(probe: list[Completion]) -> Tensor:
    return torch.tensor([value for one in probe for value in one.sampled_logprobs])


def _gap(logprobs: Tensor, others: Tensor) -> float:
    return float((logprobs - others).abs().mean())


def _differ(gap: float, limit: float) -> str:
    return f"its log-probabilities are {gap:.2g} from the trainer's on average, and the limit is {limit:.2g}"
