"""Sampling in any layout: each rank gathers the model, and completes its share of the prompts alone."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hp_kernels import decode_attention
from hp_models import Family
from hp_sampling import Completion, Prompt, Sampler, use_decode_kernel
from hp_trainer.config.sections.evaluation import Generation
from hp_trainer.memory.fit import cache_bytes
from hp_trainer.trainer.model.preprocessor import Preprocessor
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.sampling.prompts import Prompter
from hp_trainer.trainer.sampling.whole_model import WholeModel
from hp_trainer.trainer.storage import Storage

# hp-sampling depends on no other package, so it is given the kernel here.
use_decode_kernel(decode_attention)


class Sampling:
    """Every rank makes each call. With `on_host`, rank 0 alone generates, on its CPU."""

    def __init__(
        self, module: TrainModule, preprocessor: Preprocessor, storage: Storage, *, on_host: bool = False
    ) -> None:
        self._module, self._preprocessor, self._storage = module, preprocessor, storage
        self._device = torch.device("cpu") if on_host else module.mesh.device
        self._generating_ranks = 1 if on_host else module.mesh.size
        self.prompter = prompter_of(preprocessor)
        self._end_of_turn, self._whole = preprocessor.end_of_turn(), self._build()
        self._sampler: Sampler | None = None

    def sample(
        self,
        prompts: Sequence[Prompt],
        n: int,
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        seed: int,
    ) -> list[list[Completion]]:
        """Return every prompt's completions, on every rank."""
        module, ranks = self._module, self._generating_ranks
        # Neighbours in this order go to different ranks, which evens out their work.
        by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].token_ids))
        own = set(by_length[module.mesh.rank :: ranks] if module.mesh.rank < ranks else ())
        options = (n, max_new_tokens, temperature, top_p, (seed, module.counters.steps))
        with self._whole.holding(self._weight) as model:
            shares = self._storage.ranks.on_each_rank(
                lambda: self._sampler_of(model).sample(
                    prompts, *options, only=own, on_token=lambda *_: module.on_progress()
                )
            )
        return [next(filter(None, found)) for found in zip(*shares, strict=True)]

    def _weight(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        self._module.on_progress()
        whole = self._module.parameters.whole(name, dtype, self._device)
        return whole if self._module.mesh.rank < self._generating_ranks else whole.to("meta")

    def _sampler_of(self, model: PreTrainedModel) -> Sampler:
        spec = self._module.spec
        if self._sampler is None:
            spare = spec.sampling_room.spare - spec.sampling_room.copy
            self._sampler = make_sampler(model, self._preprocessor.tokenizer, spec.config.generation, spare)
            if self._module.mesh.rank == 0 and (why := self._sampler.unbatched):
                warnings.warn(f"answers are generated one at a time, since {why}", stacklevel=2)
        ends = {*self._storage.end_tokens, *self._end_of_turn}
        self._sampler.stop_token_ids = stop_tokens(self._preprocessor, ends)
        return self._sampler

    def _build(self) -> WholeModel:
        module, trained = self._module, self._module.model
        whole = WholeModel(module.spec.builder, self._device)
        whole.model.frozen.formats = trained.frozen.formats
        whole.ready(embedding_on_host=trained.frozen.host_embedding is not None)
        if trained.frozen.host_embedding is not None:
            whole.model.frozen.host_embedding.weight = trained.frozen.host_embedding.weight
        # A checkpoint may hold buffers, and a pipeline's stage has only its own.
        held = {name: buffer.cpu() for name, buffer in trained.model.named_buffers() if not buffer.is_meta}
        stages = module.mesh.gather_objects(held) if module.mesh.pp.size > 1 else [held]
        saved = whole.model.model.state_dict().keys()
        for name, buffer in whole.model.model.named_buffers():
            if name in saved:
                buffer.copy_(next(stage[name] for stage in stages if name in stage))
        return whole


def prompter_of(preprocessor: Preprocessor, system_prompt: str | None = None) -> Prompter:
    """Return a model's Prompter. `system_prompt` stands in for an unset `data.system`."""
    family, settings = Family.of(preprocessor.source.config), preprocessor.settings
    settings = replace(settings, system=settings.system or system_prompt)
    return Prompter(preprocessor.tokenizer, settings, None if family.extrapolates else family.max_positions)


def stop_tokens(preprocessor: Preprocessor, learned: Collection[int]) -> set[int]:
    """Return the tokens that end an answer: the model's own, and those that it has learned to end with."""
    own = {*preprocessor.source.stop_token_ids, *learned, preprocessor.tokenizer.eos_token_id}
    return {token for token in own if token is not None}


def make_sampler(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, generation: Generation, spare_bytes: float
) -> Sampler:
    """Return a sampler with the config's limits."""
    cache = cache_bytes(generation, spare_bytes, model.device)
    return Sampler(model, tokenizer, max_batch_size=generation.batch_size, cache_bytes=cache)
