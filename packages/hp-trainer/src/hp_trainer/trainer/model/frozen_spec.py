"""A teacher or a reference model, checked and measured before any weights load."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from hp_base import InputError, digest
from hp_mesh import Layout
from hp_models import ExecutionPath, ModelWithLoss, probe
from hp_parallel import Plan
from hp_trainer.checkpoint.identity import config_digest
from hp_trainer.config.reading import NO_SOURCE, validate
from hp_trainer.config.schema import Config
from hp_trainer.memory.estimate import Footprint
from hp_trainer.needs import OtherModel
from hp_trainer.trainer.model.builder import ModelBuilder, with_adapter_settings
from hp_trainer.trainer.model.preprocessor import MediaFactory, Preprocessor


@dataclass(frozen=True)
class FrozenSpec:
    """A frozen model on `meta`. It is laid out with FSDP alone, which serves every family."""

    key: str
    preprocessor: Preprocessor
    builder: ModelBuilder
    model: ModelWithLoss  # to be measured, and never laid out
    keeps_head: bool  # whether each rank also holds its head whole, as a teacher's

    @classmethod
    def of(
        cls,
        wanted: OtherModel,
        config: Config,
        trained: Preprocessor,
        make_media: MediaFactory | None,
        dtype: torch.dtype,
        once: Callable[[Callable[[], ExecutionPath]], ExecutionPath],
        *,
        keeps_head: bool,
    ) -> "FrozenSpec":
        """Refuse a model that cannot read the tokens of the one that is `trained`. `once` runs the probe."""
        try:
            settings = frozen_config(config, wanted.name_or_path, wanted.quantization)
            own = Preprocessor.open(settings, trained.settings.today, make_media)
            path = once(lambda: probe(own.source.config, trust_remote_code=own.source.trust_remote_code))
            builder = frozen_builder(settings, own, path, dtype)
            model = builder.build().trainable
        except InputError as error:
            raise InputError(f"{wanted.key}: {error}") from None
        if difference := _difference(trained.tokenizer, own.tokenizer):
            raise InputError(
                f"{wanted.key}: the tokenizer of {wanted.name_or_path} differs from that of "
                f"{trained.source.name}, so their probabilities are about other tokens: {difference}.\n"
                "Name a model with the same tokenizer, or fine-tune on answers that this one has written."
            )
        if own.media and trained.media and own.media.settings != trained.media.settings:
            raise InputError(
                f"{wanted.key}: the processor of {wanted.name_or_path} has other settings than that of "
                f"{trained.source.name}, so an image may take other tokens.\n"
                "Name a model with the same processor, or settle the difference in data.processor."
            )
        return cls(wanted.key, own, builder, model, keeps_head)

    def check(self, longest: int, trained: ModelWithLoss) -> None:
        """Refuse samples that are too long for this model, and heads that cannot distil."""
        name, family = self.preprocessor.source.name, self.model.family
        if family.max_positions and longest > family.max_positions and not family.extrapolates:
            raise InputError(
                f"{self.key}: a sample may have {longest} tokens, and {name} has {family.max_positions} "
                "positions.\nLower data.max_seq_len, and generation.max_new_tokens if the model samples."
            )
        for who, model in ((name, self.model), ("the student", trained)) if self.keeps_head else ():
            if not model.capabilities.chunked_head:
                raise InputError(
                    f"{self.key}: distillation makes logits in chunks, and {who} has no plain output head "
                    f"({model.path.note}).\nUse another model, or fine-tune on the teacher's answers."
                )

    def layout(self, beside: Layout) -> Layout:
        """Return its layout, in which as many ranks share a copy as share one of the trained model."""
        return Layout.fit(beside.world_size, dp_shard=beside.world_size // beside.dp_replicate)

    def bytes_on_device(self, beside: Layout) -> float:
        """Return what a rank holds of it. Its activations are gone before the trained model's arise."""
        dtype, head = self.builder.dtype, self.model.model.get_output_embeddings()
        size = Footprint.of(self.model, Plan(), layout := self.layout(beside), dtype, [])
        copy = head.get_parameter("weight").numel() if self.keeps_head and layout.dp_shard > 1 else 0
        return size.on_device(offload=False) + copy * dtype.itemsize

    def identity(self) -> dict[str, str]:
        """Return a digest of its content, which downloads the weights."""
        source = self.preprocessor.source
        return {f"model:{self.key}": digest([source.weights_digest(), config_digest(source)])}


@dataclass(frozen=True)
class FrozenModels:
    """The models that a run only reads. Without a `reference` of its own, the initial weights are that."""

    reference: FrozenSpec | None = None
    teacher: FrozenSpec | None = None
    asks_reference: bool = False  # whether each step does

    def __iter__(self) -> Iterator[FrozenSpec]:
        return filter(None, (self.reference, self.teacher))

    def reads_initial_weights(self, trained: ModelWithLoss, is_known_ahead: bool) -> bool:
        """Return whether each step does. An adapter's are small, and known samples are computed ahead."""
        return self.asks_reference and not self.reference and bool(trained.adapter or not is_known_ahead)


def frozen_config(config: Config, name_or_path: str, quantization: str = "auto") -> Config:
    """Return the config of a model that is only read, with the few keys that it takes from a run's."""
    model = {"name_or_path": name_or_path, "quantization": quantization}
    return validate(
        {
            "model": model | config.model.model_dump(include={"trust_remote_code"}),
            "data": {"source": NO_SOURCE, "packing": config.data.packing, **config.data.about_media},
            "training": config.training.model_dump(include={"micro_batch_size", "init_device"}),
            "lora": {"dropout": 0},
        }
    )


def frozen_builder(
    config: Config, own: Preprocessor, path: ExecutionPath, dtype: torch.dtype
) -> ModelBuilder:
    """Return the builder of a model or an adapter as its files have it."""
    source, edits = own.source, own.edits(())
    profile = (edits.min_vocab_size, own.untrained_tokens(edits), own.media is not None)
    config = with_adapter_settings(config, source)
    return ModelBuilder(config, source.config, path, dtype, *profile, source, frozen=True)


def _difference(ours: PreTrainedTokenizerBase, theirs: PreTrainedTokenizerBase) -> str | None:
    """Describe the first id that stands for another token, if there is one."""
    own, other = ({id_: token for token, id_ in one.get_vocab().items()} for one in (ours, theirs))
    first = min((id_ for id_ in own.keys() | other.keys() if own.get(id_) != other.get(id_)), default=None)
    if first is None:
        return None
    there, here = (repr(tokens[first]) if first in tokens else "no token" for tokens in (other, own))
    return f"id {first} is {there} in the first and {here} in the second"
