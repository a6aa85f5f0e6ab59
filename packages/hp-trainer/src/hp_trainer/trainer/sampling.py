"""Sampling in any layout: each rank completes its share of the prompts alone."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hp_eval import Episode, MediaPrompt, Player, Question
from hp_mesh import HostGroup
from hp_models import MediumInput, ModelWithLoss
from hp_sampling import Completer, Completion, Prompt, Request, Sampler
from hp_trainer.config.sections.evaluation import Generation
from hp_trainer.errors import ScoringFailed
from hp_trainer.memory.fit import cache_bytes
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.whole_model import WholeModel

T = TypeVar("T")
_IMPOSSIBLE = -1e4  # a logit that fp16 holds


class Sampling(ABC):
    """It shares the prompts out among the first `generating_ranks`. Every rank makes each call."""

    def __init__(self, module: TrainModule, ranks: HostGroup, generating_ranks: int) -> None:
        self._module, self._ranks, self._generating_ranks = module, ranks, generating_ranks

    def sample(
        self,
        prompts: Sequence[Prompt],
        stop_token_ids: Collection[int],
        n: int,
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        seed: int,
        stop: str | Sequence[str] | None = None,
        *,
        keep: bool = False,
    ) -> list[list[Completion]]:
        """Return every prompt's completions, on every rank. With `keep`, the cache stays until `release`."""
        options = (n, max_new_tokens, temperature, top_p, (seed, self._module.counters.steps))

        def complete(sampler: Completer, own: set[int]) -> list[list[Completion]]:
            sampler.stop_token_ids = set(stop_token_ids)
            return sampler.sample(
                prompts, *options, stop=stop, only=own, on_token=lambda *_: self._module.beat()
            )

        return self._shared_out(prompts, temperature, complete, keep=keep)

    def play(
        self, player: Player, questions: Sequence[Question], stop_token_ids: Collection[int], like: Request
    ) -> list[list[Episode]]:
        """Return `like.n` episodes for each question, on every rank. Each rank plays its own."""
        n, module = like.n, self._module
        like = replace(like, n=1, seed=(*like.seeds, module.counters.steps))

        def play(sampler: Completer, own: set[int]) -> list[list[Episode]]:
            sampler.stop_token_ids, done = set(stop_token_ids), dict[int, Episode]()
            asked = {at * n + k: questions[at] for at in sorted(own) for k in range(n)}
            player.play(sampler, asked, like, module.beat, done.__setitem__)
            self._wait_long()  # Another rank's tools may take much longer.
            return [[done[at * n + k] for k in range(n) if at in own] for at in range(len(questions))]

        groups = self._shared_out([one.prompt for one in questions], like.temperature, play)
        require_a_turn([episode for group in groups for episode in group])
        return groups

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[Sequence[Sequence[int]]]
    ) -> list[list[float]]:
        """Return the log-probability of each of each prompt's answers, on every rank."""
        beat = self._module.beat
        return self._shared_out(
            prompts, 0, lambda sampler, own: sampler.score(prompts, answers, only=own, on_scored=beat)
        )

    def release(self) -> None:  # noqa: B027 (a server has none here)
        """Free the cache, before the weights change or activations need its memory."""

    def _shared_out(
        self,
        prompts: Sequence[Prompt],
        temperature: float,
        work: Callable[[Completer, set[int]], list[list[T]]],
        *,
        keep: bool = False,
    ) -> list[list[T]]:
        rank, ranks = self._module.mesh.rank, self._generating_ranks
        # Neighbours in this order go to different ranks, which evens out their work.
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].token_ids))
        own = set(by_length[rank::ranks] if rank < ranks else ())

        mine: list[list[T]] = []  # They stay the objects themselves, where the others' are copies.

        def share(sampler: Completer) -> list[list[T]]:
            mine.extend(work(sampler, own))
            return mine

        shares = self._on_each_rank(prompts, temperature, share, keep=keep)
        return [next(filter(None, found)) for found in zip(mine, *shares, strict=True)]

    def _wait_long(self) -> None:
        if self._module.supervisor:
            self._module.supervisor.watchdog.beat(writing=True)

    @abstractmethod
    def _on_each_rank(
        self, prompts: Sequence[Prompt], temperature: float, work: Callable[[Completer], T], *, keep: bool
    ) -> list[T]:
        """Return each rank's result of `work`, which gets a sampler of the current weights."""


class LocalSampling(Sampling):
    """Each rank gathers the model. With `on_host`, rank 0 alone generates, on its CPU.

    Answers that are `trained_on` are the same after a resume, and leave the tower's results to the update.
    """

    def __init__(
        self,
        module: TrainModule,
        tokenizer: PreTrainedTokenizerBase,
        ranks: HostGroup,
        *,
        on_host: bool = False,
        trained_on: bool = False,
    ) -> None:
        super().__init__(module, ranks, 1 if on_host else module.mesh.size)
        self._tokenizer, self._device = tokenizer, torch.device("cpu") if on_host else module.mesh.device
        self._whole, self._trained_on = self._build(), trained_on
        self._sampler: Sampler | None = None

    def _on_each_rank(
        self, prompts: Sequence[Prompt], temperature: float, work: Callable[[Completer], T], *, keep: bool
    ) -> list[T]:
        def share(model: PreTrainedModel) -> T:
            sampler = self._sampler_of(model)
            try:
                return work(sampler)
            finally:
                sampler.weights_moved() if keep else sampler.release()

        if self._trained_on and (vision := self._module.model.vision) and vision.sampled:
            vision.sampled.drop_passing()
        with self._whole.holding(self._weight) as model:
            return self._ranks.on_each_rank(lambda: share(model))

    def release(self) -> None:
        if self._sampler:
            self._sampler.release()

    def _weight(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        self._module.beat()
        whole = self._module.parameters.whole(name, dtype, self._device)
        return whole if self._module.mesh.rank < self._generating_ranks else whole.to("meta")

    def _sampler_of(self, model: PreTrainedModel) -> Sampler:
        spec = self._module.spec
        if self._sampler is None:
            spare = spec.sampling_room.spare - spec.sampling_room.copy
            self._sampler = make_sampler(model, self._tokenizer, spec.config.generation, spare)
            self._sampler.repeatable = self._trained_on
            if self._trained_on:  # A bound method would make a cycle, which keeps a dropped model's memory.
                self._sampler.around_media = partial(_sharing_the_tower, self._module.model, model)
            if self._module.mesh.rank == 0 and (why := self._sampler.unbatched):
                warnings.warn(f"answers are generated one at a time, since {why}", stacklevel=2)
        return self._sampler

    def _build(self) -> WholeModel:
        module, trained = self._module, self._module.model
        whole = WholeModel(module.spec.builder, self._device)
        whole.model.frozen.formats = trained.frozen.formats
        whole.ready(embedding_on_host=trained.frozen.host_embedding is not None)
        if trained.frozen.host_embedding is not None:
            whole.model.frozen.host_embedding.weight = trained.frozen.host_embedding.weight
        if (media := module.spec.media) and module.spec.app.algorithm:
            _never_draw(whole.model.model, media.feature_tokens, self._device)
        # A checkpoint may hold buffers, and a pipeline's stage has only its own.
        held = {name: buffer.cpu() for name, buffer in trained.model.named_buffers() if not buffer.is_meta}
        stages = module.mesh.gather_objects(held) if module.mesh.pp.size > 1 else [held]
        saved = whole.model.model.state_dict().keys()
        for name, buffer in whole.model.model.named_buffers():
            if name in saved:
                buffer.copy_(next(stage[name] for stage in stages if name in stage))
        return whole


def _sharing_the_tower(
    trained: ModelWithLoss, whole: PreTrainedModel, prompt: Prompt
) -> AbstractContextManager[None]:
    if not (trained.vision and trained.vision.sampled and isinstance(prompt, MediaPrompt)):
        return nullcontext()
    media = [MediumInput(0, one.slots, prompt.reader.load(one), one.content) for one in prompt.media]
    return trained.vision.sampling_on(whole, media)


def _never_draw(model: PreTrainedModel, tokens: Collection[int], device: torch.device) -> None:
    """Keep an image's tokens out of the answers, since no model can read one that has no pixels."""
    ids = torch.tensor(sorted(tokens), device=device)

    # The head's own output would not do, since a soft cap comes after it.
    def rule_out(_: Any, __: Any, output: Any) -> None:
        output.logits = output.logits.index_fill(-1, ids, _IMPOSSIBLE)

    model.register_forward_hook(rule_out)


def require_a_turn(episodes: Sequence[Episode]) -> None:
    """Raise if a fault has ended every episode before the model's first turn."""
    if all(one.failure and not one.token_ids for one in episodes):
        raise ScoringFailed(f"no episode came to the model's first turn: {episodes[0].failure}")


def make_sampler(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, generation: Generation, spare_bytes: float
) -> Sampler:
    """Return a sampler with the config's limits, which must be told when the weights change."""
    cache = cache_bytes(generation, spare_bytes, model.device)
    sampler = Sampler(model, tokenizer, max_batch_size=generation.batch_size, cache_bytes=cache)
    sampler.keeps_cache = True
    return sampler
