"""All that is decided and checked about a model before its weights load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from transformers import PreTrainedModel

from hp_data import MediaReader, Sample
from hp_mesh import Device, Layout, MeshContext
from hp_models import ExecutionPath, ModelWithLoss, PretrainedLoader, TokenizerEdits, probe
from hp_parallel import ParallelConfig, Plan, compiles_by_default
from hp_trainer.config.needs import OtherModel
from hp_trainer.config.schema import Config
from hp_trainer.memory import auto
from hp_trainer.memory.estimate import Footprint
from hp_trainer.memory.fit import SamplingRoom, cheapest_savings, check_fit, less_other_models
from hp_trainer.optim.groups import ParamGroup, group_parameters
from hp_trainer.trainer.engine import EngineFactory, default_engine
from hp_trainer.trainer.model.builder import ModelBuilder, plan_of
from hp_trainer.trainer.model.extensions import Extensions
from hp_trainer.trainer.model.frozen import FrozenSpec, frozen_specs
from hp_trainer.trainer.model.preprocessor import Preprocessor
from hp_trainer.trainer.model.support import Case, check_support
from hp_trainer.trainer.sharing import min_shared, tokens_to_share


@dataclass(frozen=True)
class DataProfile:
    """What setting a model up needs to know about the data that it will see."""

    longest: int  # the longest sample's tokens
    edits: TokenizerEdits
    token_rows: list[int]  # the tokens whose rows LoRA trains
    first_steps: Callable[[], list[list[Sample]]] = list  # empty where the data is not known ahead
    longest_group: int = 0  # the most tokens of a pair, or of a prompt with its sampled completions

    def builder(
        self, config: Config, preprocessor: Preprocessor, path: ExecutionPath, dtype: torch.dtype
    ) -> ModelBuilder:
        """Return the builder of a model that can learn this data."""
        source, media = preprocessor.source, preprocessor.media is not None
        return ModelBuilder(
            config, source.config, path, dtype, self.edits.min_vocab_size, self.token_rows, media, source
        )

    def micro_batch_tokens(
        self, config: Config, preprocessor: Preprocessor, model: ModelWithLoss, ranks: int, usual: int
    ) -> int:
        """Return the `usual` size of a micro-batch, or a larger one if shared prefixes pay for it."""
        least, usual = min_shared(config, model), max(usual, self.longest_group)
        if not (least and config.data.packing and (steps := self.first_steps())):
            return usual
        media_tokens = preprocessor.media.feature_tokens if preprocessor.media else ()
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
    groups: list[ParamGroup]  # empty where only gradients are wanted
    fp8: bool
    extensions: Extensions
    longest: int  # the longest sample that the support table was asked about
    media: MediaReader | None = None
    embedding_on_host: bool = False
    sampling_room: SamplingRoom = SamplingRoom()  # noqa: RUF009 (it is frozen)
    others: Mapping[OtherModel, FrozenSpec] = field(default_factory=dict)  # a teacher, or a reference

    @property
    def config(self) -> Config:
        return self.builder.config

    @property
    def make_engine(self) -> EngineFactory:
        return self.extensions.engine or default_engine

    def check_length(self, longest: int, layout: Layout) -> None:
        """Refuse samples of so many tokens, if the support table rules them out in this layout."""
        model = self.builder.build().trainable  # The table reads a model that is not laid out yet.
        check_support(Case(self.config, layout, model, longest, self.builder.media), self.extensions.limits())

    def open_weights(self, preprocessor: Preprocessor) -> PretrainedLoader:
        """Download the pretrained weights if need be, and check that they fill the model."""
        seed = self.config.training.seed if self.config.model.from_scratch else None
        return self.model.frozen.open(preprocessor.source, self.as_in_source, seed)


def build_spec(
    config: Config,
    extensions: Extensions,
    preprocessor: Preprocessor,
    data: DataProfile,
    mesh: MeshContext,
    device: Device,
    dtype: torch.dtype,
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
    check_support(Case(config, layout, model, data.longest, builder.media), extensions.limits())
    others = frozen_specs(config, preprocessor, dtype, mesh.on_first_rank)
    for other in others.values():
        other.check(data.longest, model)
    device = less_other_models(device, {one.key: one.bytes_on_device(layout) for one in others.values()})
    plan, groups = plan_of(config, model, layout), group_parameters(model.model, config.optimizer)
    measure = partial(Footprint.of, layout=layout, dtype=dtype, eager=extensions.engine is None)
    size = measure(model, plan, groups=groups, config=config)

    def size_with(changed: Config) -> Footprint:
        other = replace(builder, config=changed).build().trainable
        check_support(Case(changed, layout, other, data.longest, builder.media), extensions.limits())
        own_groups = group_parameters(other.model, changed.optimizer)
        return measure(other, plan_of(changed, other, layout), groups=own_groups, config=changed)

    if gradients_only:
        check_fit(measure(model, plan, groups=[], config=config), device, config)
    else:
        check_fit(
            size, device, config, lambda: cheapest_savings(config, dtype, device, data.longest, size_with)
        )
    grown = partial(data.micro_batch_tokens, config, preprocessor, model, layout.dp)
    compiled = size.can_offload and model.capabilities.compilation and not plan.stages
    size = replace(size, compiled=compiled and compiles_by_default(model.blocks, mesh, dtype))
    replicas = None
    if auto.may_replicate(size, device, config):
        whole = Layout.fit(layout.world_size, cp=layout.cp, dp_shard=1)
        replicas = replace(
            measure(model, plan, layout=whole, groups=groups, config=config), compiled=size.compiled
        )
    # Rank 0 decides for all, since machines may differ and their collectives must not.
    parallel, tokens = mesh.on_first_rank(
        lambda: auto.choose(size, device, config, dtype, data.longest, grown, replicas)
    )
    held = replicas if replicas and parallel.replicate else size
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
        groups,
        fp8,
        extensions,
        data.longest,
        preprocessor.media,
        size.keeps_embedding_on_host(parallel, device),
        mesh.on_first_rank(lambda: SamplingRoom.of(model, held, device, config, parallel)),
        others,
    )
