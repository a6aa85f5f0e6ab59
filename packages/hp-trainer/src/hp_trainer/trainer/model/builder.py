"""Building the config's model on `meta`, with its frozen parts, its adapter and its extra losses."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hp_base import InputError
from hp_mesh import Device, Layout
from hp_models import (
    ExecutionPath,
    Lora,
    ModelSource,
    ModelWithLoss,
    Objective,
    build_model,
    freeze,
    plan_stage,
    to_score,
)
from hp_parallel import Plan, fp32_parameters
from hp_trainer.config.reading import overridden
from hp_trainer.config.schema import Config

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class BuiltModel(NamedTuple):
    trainable: ModelWithLoss
    as_in_source: PreTrainedModel  # without an adapter, and never sharded


@dataclass(frozen=True)
class ModelBuilder:
    """It builds the same model each time, since laying one out over a mesh uses it up."""

    config: Config
    model_config: PreTrainedConfig
    path: ExecutionPath
    dtype: torch.dtype = torch.float32
    min_vocab_size: int = 0
    token_rows: Sequence[int] = ()  # the tokens that the source never learned, whose rows LoRA trains too
    media: bool = False
    source: ModelSource | None = None  # None leaves out quantization, and a continued adapter's weights
    frozen: bool = False  # nothing of it is trained, as in a teacher
    target_share: float = 1.0

    def build(self) -> BuiltModel:
        config = self.config
        model = build_model(
            to_score(self.model_config) if config.head == "score" else self.model_config,
            attention=self.path.attention,
            dtype=self.dtype,
            min_vocab_size=self.min_vocab_size,
            init_device=_usable(config.training.init_device),
            trust_remote_code=config.model.trust_remote_code,
        )
        as_in_source = copy.deepcopy(model)
        if self.media and config.model.freeze is None:
            model.get_encoder("image").requires_grad_(False)
        else:
            freeze(model, config.model.freeze)
        if self.min_vocab_size and not (
            config.lora.rank or model.get_input_embeddings().weight.requires_grad
        ):
            raise InputError(
                "model.freeze holds the embedding, so the new tokens could not be learned.\nLeave it out."
            )
        objective = Objective(mtp_depth=config.model.mtp_depth, **config.loss.terms)
        trainable = self._with_adapter(model, objective)
        trainable.target_share = self.target_share
        if self.frozen and not trainable.adapter:
            model.requires_grad_(False)
        if source := self.source:
            self._quantize(trainable, source)
        if self.frozen:  # An adapter is frozen last, so that it is not quantized.
            model.requires_grad_(False)
        return BuiltModel(trainable, as_in_source)

    def _with_adapter(self, model: PreTrainedModel, objective: Objective) -> ModelWithLoss:
        given, continued = self.config.lora, self.source.continued if self.source else None
        with_loss = partial(ModelWithLoss, model, self.path, objective, scores=self.config.head == "score")
        if not given.rank:
            return with_loss()
        alpha = given.alpha or 2 * given.rank
        lora = Lora(**given.model_dump(exclude={"alpha"}), alpha=alpha, tokens=self.token_rows)
        if not continued:
            return with_loss(lora)
        trainable = with_loss(continued.as_lora(lora, model))
        assert trainable.adapter
        try:
            trainable.adapter.start_from(continued.factors)
        except ValueError as error:
            if given.targets or given.also_train or self.config.model.freeze:
                raise InputError(
                    f"the adapter {continued.name} and this config differ in {error}.\n"
                    "Remove lora.targets, lora.also_train and model.freeze; the adapter says what it trains."
                ) from None
            raise continued.refusal(f"its weights and the model do not agree about {error}") from None
        return trainable

    def _quantize(self, model: ModelWithLoss, source: ModelSource) -> None:
        asked = self.config.model.quantization
        if asked == "none" or (
            asked == "auto" and (not source.quantization or self.config.model.from_scratch)
        ):
            return
        if not (model.adapter or self.frozen):
            cause = f"{source.name} is quantized" if asked == "auto" else f"model.quantization is {asked}"
            raise InputError(
                f"{cause}, and quantized weights cannot be updated.\nSet lora.rank=16 to train an adapter "
                "on them, or model.quantization=none to train the model in full."
            )
        model.frozen.quantize(source, nf4=asked == "nf4")


def precision_on(device: Device, config: Config) -> str:
    """Return `training.precision`, with `auto` resolved for a device."""
    precision: str = config.training.precision
    in_bf16 = config.training.master_weights == "bf16"
    if precision == "auto":
        fastest = next(name for name, dtype in DTYPES.items() if dtype == device.fast_dtype)
        precision = "bf16" if in_bf16 and fastest == "fp32" else fastest
    if in_bf16 and precision != "bf16":
        raise InputError(
            f"training.master_weights=bf16 updates the weights that compute, and on {device.name} these "
            f"are in {precision}.\nRemove it, or set training.precision=bf16."
        )
    return precision


def plan_of(config: Config, model: ModelWithLoss, layout: Layout) -> Plan:
    """Return the sharding plan that the `accelerator` keys ask for."""
    accelerator = config.accelerator
    return plan_stage(
        model,
        layout,
        sequence_parallel=accelerator.sequence_parallel,
        loss_parallel=accelerator.loss_parallel,
        schedule=accelerator.pp_schedule,
        overrides=accelerator.plan_overrides,
    )


def fp8_layers(model: ModelWithLoss) -> list[str]:
    """Name the layers that FP8 suits. Adapters are too thin to gain, and routers' near-ties would flip."""
    inside = {module for block in model.blocks for module in block.modules()}
    routers = tuple(f"{name}." for name in model.routers.names.values())
    in_fp32 = fp32_parameters(model)
    return [
        name
        for name, module in model.model.named_modules()
        if type(module) is nn.Linear
        and module in inside
        and module.weight not in in_fp32
        and not (module.in_features % 16 or module.out_features % 16)
        and ".lora_" not in name
        and not f"{name}.".startswith(routers)
    ]


def _usable(init_device: str) -> str:
    """Fall back on the CPU where the run's accelerator is missing, as it may be for `export`."""
    if init_device in ("meta", "cpu"):
        return init_device
    present = torch.accelerator.current_accelerator(check_available=True)
    return init_device if present and present.type == init_device else "cpu"


def with_adapter_settings(config: Config, source: ModelSource) -> Config:
    """Return the config with a continued adapter's `lora` keys and quantization, and LoRA's default rate."""
    if not (adapter := source.continued):
        return config
    if config.model.from_scratch:
        raise InputError(f"model.from_scratch is set, and {adapter.name} is an adapter.\nName its base.")
    given = config.lora.model_dump(exclude_defaults=True)
    for key, value in adapter.settings.items():
        if key != "dropout" and given.get(key, value) != value:
            raise InputError(
                f"lora.{key}={given[key]}, and the adapter {adapter.name} has {value}.\n"
                "Remove that key. To train another adapter, start from a model that has this one merged in."
            )
    dropout = {"dropout": config.lora.dropout} if "dropout" in config.lora.model_fields_set else {}
    keys = {f"lora.{key}": value for key, value in (adapter.settings | dropout).items()}
    if adapter.quantization and config.model.quantization == "auto":
        keys["model.quantization"] = adapter.quantization
    return overridden(config, keys)
