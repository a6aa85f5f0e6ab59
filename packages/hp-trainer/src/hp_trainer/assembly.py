"""From the config to a mesh, a Stage on `meta` and its plan, alike for every command."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hp_mesh import Device, Layout, MeshContext, World, choose_device, process_group
from hp_models import Lora, Method, Objective, Stage, build_model, freeze, plan_stage
from hp_parallel import Plan
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

_GRACE_SECONDS = 60


@dataclass(frozen=True)
class Assembly:
    stage: Stage
    as_in_source: PreTrainedModel  # on meta, with no adapter and never cut


def assemble(
    config: Config,
    model_config: PreTrainedConfig,
    method: Method,
    *,
    dtype: torch.dtype = torch.float32,
    min_vocab_size: int = 0,
    tokens: Sequence[int] = (),
    media: bool = False,
) -> Assembly:
    """`tokens` are those that the source never learned, whose rows LoRA trains too."""
    model = build_model(
        model_config,
        attention=method.attention,
        dtype=dtype,
        min_vocab_size=min_vocab_size,
        init_device=_usable(config.training.init_device),
        trust_remote_code=config.model.trust_remote_code,
    )
    as_in_source, settings, lora = copy.deepcopy(model), config.lora, None
    if media and config.model.freeze is None:
        model.get_encoder("image").requires_grad_(False)
    else:
        freeze(model, config.model.freeze)
    if min_vocab_size and not (settings.rank or model.get_input_embeddings().weight.requires_grad):
        raise InputError(
            "model.freeze holds the embedding, so the new tokens could not be learned.\nLeave it out."
        )
    if settings.rank:
        lora = Lora(
            **settings.model_dump(exclude={"alpha"}), alpha=settings.alpha or 2 * settings.rank, tokens=tokens
        )
    objective = Objective(mtp_depth=config.model.mtp_depth, **config.loss.model_dump())
    return Assembly(Stage(model, method, objective, lora), as_in_source)


def _usable(init_device: str) -> str:
    """`export` may run where the run's accelerator is missing."""
    present = (
        torch.accelerator.current_accelerator(check_available=True)
        if init_device not in ("meta", "cpu")
        else None
    )
    return init_device if init_device in ("meta", present and present.type) else "cpu"


def plan_of(config: Config, stage: Stage, layout: Layout) -> Plan:
    accelerator = config.accelerator
    return plan_stage(
        stage,
        layout,
        sequence_parallel=accelerator.sequence_parallel,
        loss_parallel=accelerator.loss_parallel,
        schedule=accelerator.pp_schedule,
        overrides=accelerator.plan_overrides,
    )


def layout_of(config: Config, ranks: int) -> Layout:
    sizes = config.accelerator
    return Layout.fit(
        ranks,
        tp=sizes.tp_size,
        cp=sizes.cp_size,
        pp=sizes.pp_size,
        ep=sizes.ep_size,
        dp_shard=config.dp_shard_size,
        edp_shard=config.fsdp_config.edp_shard_size,
    )


@contextmanager
def open_mesh(config: Config) -> Iterator[tuple[MeshContext, Device]]:
    world, training, fsdp = World.current(), config.training, config.fsdp_config
    layout = layout_of(config, world.size)
    device, timeout = choose_device(training.device, world), training.timeout_seconds
    # The watchdog comes first, since it can name the rank.
    timeout += _GRACE_SECONDS
    if training.init_device not in ("meta", "cpu", device.torch.type):
        raise InputError(f"training.init_device={training.init_device} is not this run's device.\nUse meta.")
    with process_group(
        device.torch, backend=training.backend, timeout_seconds=timeout, even_alone=fsdp.cpu_offload
    ):
        yield MeshContext(layout, device.torch, timeout_seconds=timeout), device
