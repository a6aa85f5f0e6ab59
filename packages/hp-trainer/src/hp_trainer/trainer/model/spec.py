"""All that is decided and checked about a model before its weights load."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from hp_data import MediaReader, Sample
from hp_mesh import Device, Layout, MeshContext
from hp_models import ExecutionPath, ModelWithLoss, PretrainedLoader, TokenizerEdits, probe
from hp_parallel import ParallelConfig, Plan, compiles_by_default
from hp_trainer.app import TEXT_SFT, App
from hp_trainer.config.schema import Config
from hp_trainer.memory import auto
from hp_trainer.memory.estimate import Footprint
from hp_trainer.memory.fit import (
    SamplingRoom,
    cheapest_savings,
    check_fit,
    less_other_models,
    reference_bytes,
)
from hp_trainer.optim.groups import ParamGroup, group_parameters
from hp_trainer.trainer.engine import EngineFactory, default_engine
from hp_trainer.trainer.model.builder import ModelBuilder, plan_of
from hp_trainer.trainer.model.frozen_spec import FrozenModels
from hp_trainer.trainer.model.preprocessor import Preprocessor
from hp_trainer.trainer.model.support import Case, check_support
from hp_trainer.trainer.sharing import RECORDS_TRIED, min_shared, tokens_to_share


@dataclass(frozen=True)
class DataProfile:
    """What setting a model up needs to know about the data that it will see."""

    longest: int  # the longest sample's tokens
    edits: TokenizerEdits
    token_rows: list[int]  # the tokens whose rows LoRA trains
    first_steps: Callable[[], list[list[Sample]]] = list  # empty where the data is not known ahead
    longest_group: int = 0  # the most tokens of a pair, or of a prompt with its sampled completions
    group_size: int = 1  # how many consecutive samples are packed together
    completions: int = 0  # how many answers a step samples for each record
    turns: int | None = None  # the most of an answer that is an episode
    is_streamed: bool = False

    @property
    def is_known_ahead(self) -> bool:
        """Whether all samples can be told before the first step."""
        return not (self.completions or self.is_streamed)

    @property
    def samples_per_record(self) -> int:
        return self.group_size * max(self.completions, 1)

    def builder(
        self, config: Config, preprocessor: Preprocessor, path: ExecutionPath, dtype: torch.dtype
    ) -> ModelBuilder:
        """Return the builder of a model that can learn this data."""
        source, media = preprocessor.source, preprocessor.media is not None
        rest = self.edits.min_vocab_size, self.token_rows, media, source
        return ModelBuilder(config, source.config, path, dtype, *rest, target_share=self.target_share)

    @property
    def target_share(self) -> float:
        """Sampled answers are not known ahead, and are mostly longer than their shared prompt."""
        samples = [sample for step in self.first_steps() for sample in step]
        targets = sum(int(np.count_nonzero(sample.weights)) for sample in samples)
        return targets / sum(map(len, samples)) if targets and not self.completions else 1.0

    def micro_batch_tokens(
        self, config: Config, preprocessor: Preprocessor, model: ModelWithLoss, ranks: int, usual: int
    ) -> int:
        """Return the `usual` size of a micro-batch, or a larger one if shared prefixes pay for it."""
        least, usual = min_shared(config, model), max(usual, self.longest_group)
        if not (least and config.data.packing and (steps := self.first_steps())):
            return usual
        media_tokens = preprocessor.media.feature_tokens if preprocessor.media else ()
        ranks = math.ceil(ranks * min(RECORDS_TRIED / config.training.global_batch_size, 1))
        return tokens_to_share(steps, least, media_tokens, ranks, usual)


@dataclass(frozen=True)
class ParallelModelSpec:
    """A model on `meta`, and how it is to be laid out and updated."""

    builder: ModelBuilder
    model: ModelWithLoss
    as_in_source: PreTrainedModel  # the same without an adapter, which is never sharded
    plan: Plan
    parallel: ParallelConfig
    micro_batch_tokens: int | None
    longest: int  # the longest sample that the support table was asked about
    app: App = TEXT_SFT
    groups: Sequence[ParamGroup] = ()  # empty where only gradients are wanted
    fp8: bool = False
    media: MediaReader | None = None
    embedding_on_host: bool = False
    keeps_reference: bool = False  # whether a reference's initial weights stay beside the trained ones
    replayed_tokens: int = 0  # the longest step that may run as a CUDA graph
    sizes_each_step: bool = False  # whether `micro_batch_tokens` is only a bound, as for episodes
    sampling_room: SamplingRoom = SamplingRoom()  # noqa: RUF009 (it is frozen)
    frozen: FrozenModels = FrozenModels()  # noqa: RUF009

    @classmethod
    def of(
        cls,
        builder: ModelBuilder,
        layout: Layout,
        parallel: ParallelConfig,
        tokens: int | None,
        longest: int,
        app: App = TEXT_SFT,
    ) -> "ParallelModelSpec":
        """Build a model whose settings are given, without an optimizer."""
        model, as_in_source = builder.build()
        return cls(
            builder,
            model,
            as_in_source,
            plan_of(builder.config, model, layout),
            parallel,
            tokens,
            longest,
            app,
        )

    @property
    def config(self) -> Config:
        return self.builder.config

    @property
    def make_engine(self) -> EngineFactory:
        return self.app.engine or default_engine

    def with_rates_of(self, config: Config) -> "ParallelModelSpec":
        """Return the spec under a config that differs in nothing that decides the model or its layout."""
        groups = group_parameters(self.model.model, config.optimizer)
        return replace(self, builder=replace(self.builder, config=config), groups=groups)

    def check_length(self, longest: int, layout: Layout) -> None:
        """Refuse samples of so many tokens, if the support table rules them out in this layout."""
        model = self.builder.build().trainable  # The table reads a model that is not laid out yet.
        check_support(Case(self.config, layout, model, longest, self.builder.media), self.app.limits())

    def open_weights(self, preprocessor: Preprocessor, device: torch.device) -> PretrainedLoader:
        """Download the pretrained weights if need be, and check that they fill the model."""
        seed = self.config.training.seed if self.config.model.from_scratch else None
        return self.model.frozen.open(preprocessor.source, self.as_in_source, seed, device)


def build_spec(
    config: Config,
    app: App,
    preprocessor: Preprocessor,
    data: DataProfile,
    mesh: MeshContext,
    device: Device,
    dtype: torch.dtype,
    frozen: FrozenModels,
    *,
    gradients_only: bool = False,
) -> ParallelModelSpec:
    """Probe the model, build it on `meta`, refuse what is unsupported or too large, and resolve `auto`.

    With `gradients_only` there is no optimizer and no FP8, though `auto` chooses as it would for training.
    """
    source, layout = preprocessor.source, mesh.layout
    path = mesh.on_first_rank(lambda: probe(source.config, trust_remote_code=source.trust_remote_code))
    builder = data.builder(config, preprocessor, path, dtype)
    model, as_in_source = builder.build()
    check_support(Case(config, layout, model, data.longest, builder.media), app.limits())
    for other in frozen:
        other.check(data.longest, model)
    device = less_other_models(device, {one.key: one.bytes_on_device(layout) for one in frozen})
    plan, groups = plan_of(config, model, layout), group_parameters(model.model, config.optimizer)
    measure = partial(Footprint.of, layout=layout, dtype=dtype, eager=app.engine is None)
    size = measure(model, plan, groups=groups, config=config)

    def size_with(changed: Config) -> Footprint:
        other = replace(builder, config=changed).build().trainable
        check_support(Case(changed, layout, other, data.longest, builder.media), app.limits())
        own_groups = group_parameters(other.model, changed.optimizer)
        return measure(other, plan_of(changed, other, layout), groups=own_groups, config=changed)

    if gradients_only:
        check_fit(measure(model, plan, groups=[], config=config), device, config)
    else:
        check_fit(
            size, device, config, lambda: cheapest_savings(config, dtype, device, data.longest, size_with)
        )
    reads = frozen.reads_initial_weights(model, data.is_known_ahead)
    kept = reference_bytes(size, device, config, data.longest) if reads else 0
    device = less_other_models(device, {"the reference": kept} if kept else {})
    grown = partial(data.micro_batch_tokens, config, preprocessor, model, layout.dp)
    compiled = size.is_eager and model.capabilities.compilation and not plan.stages
    size = replace(size, compiled=compiled and compiles_by_default(model.blocks, mesh, dtype))
    replicas = None
    if auto.may_replicate(size, device, config):
        whole = Layout.fit(layout.world_size, cp=layout.cp, dp_shard=1)
        replicas = replace(
            measure(model, plan, layout=whole, groups=groups, config=config), compiled=size.compiled
        )
    # Rank 0 decides for all, since machines may differ and their collectives must not.
    parallel, tokens = mesh.on_first_rank(
        lambda: auto.choose(
            size, device, config, dtype, data.longest, grown, replicas, data.samples_per_record
        )
    )
    held = replicas if replicas and parallel.replicate else size
    replayed = auto.replayed_tokens(held, device, config, parallel, max(tokens or 0, data.longest))
    fp8 = config.training.low_precision == "fp8" and not gradients_only
    if gradients_only:
        groups, parallel = [], replace(parallel, master_dtype=torch.float32)
    return ParallelModelSpec(
        builder,
        model,
        as_in_source,
        plan,
        parallel,
        tokens,
        data.longest,
        app,
        groups=groups,
        fp8=fp8,
        media=preprocessor.media,
        embedding_on_host=size.keeps_embedding_on_host(parallel, device),
        keeps_reference=bool(kept or (model.adapter and not reads)),
        replayed_tokens=mesh.on_first_rank(lambda: replayed if model.capabilities.replay else 0),
        sampling_room=mesh.on_first_rank(lambda: SamplingRoom.of(model, held, device, config, parallel)),
        frozen=frozen,
        sizes_each_step=bool(data.turns) and config.training.micro_batch_tokens == "auto",
    )
