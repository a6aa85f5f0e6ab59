"""What `auto` means: a rule on the model, the layout, the data and the device's total memory."""

import math
from collections.abc import Callable

import torch

from hp_mesh import Device
from hp_parallel import ParallelConfig
from hp_trainer.config.schema import Config
from hp_trainer.memory.estimate import FILLED_BY_AUTO, Footprint, Recomputation

# Larger micro-batches are no faster.
_MOST_TOKENS = {"cpu": 1024, "cuda": 16384, "npu": 16384}
FEWEST_TOKENS = 256
# Below this an accelerator waits for launches and gathers, which costs more than recomputing.
_BUSY_TOKENS = {"cpu": FEWEST_TOKENS, "cuda": 2048, "npu": 2048}
_SLICE_TOKENS = {"cpu": 512, "cuda": 2048, "npu": 2048}


def means(size: Footprint, device: Device, config: Config) -> list[tuple[Recomputation, int]]:
    """Return each recomputation and slice length that the config allows, from the fastest to the leanest."""
    modes: list[Recomputation] = ["none", "selective", "full"]
    # A CPU is its own host.
    modes += ["offload"] if size.can_offload and device.torch.type != "cpu" else []
    modes = [config.activation_checkpointing] if config.activation_checkpointing else modes
    if (chunk := config.model.mlp_chunk_tokens) != "auto":
        return [(mode, chunk) for mode in modes]
    # Offloading costs copies that overlap with computation, and slices cost another forward pass.
    sliced = [(modes[-1], _SLICE_TOKENS[device.torch.type])] if size.sliced_widths else []
    return [*((mode, 0) for mode in modes), *sliced]


def held(size: Footprint, device: Device, config: Config, recomputation: Recomputation) -> float:
    """Return the bytes on the device before any activations."""
    if size.keeps_embedding_on_host(ParallelConfig(activation_checkpointing=recomputation), device):
        size = size.without_embedding()
    return size.on_device(offload=config.fsdp_config.cpu_offload and device.torch.type != "cpu")


def choose(
    size: Footprint,
    device: Device,
    config: Config,
    dtype: torch.dtype,
    longest: int,
    grown: Callable[[int], int] = int,
) -> tuple[ParallelConfig, int | None]:
    """Return the layout's settings and the most tokens in a micro-batch.

    Memory goes first to avoiding recomputation, and then to less communication. `grown` takes the size
    that suits the device, and returns a larger one if shared prefixes pay for it.
    """
    fsdp, training = config.fsdp_config, config.training
    asked = None if training.micro_batch_tokens == "auto" else training.micro_batch_tokens
    least = (
        longest * training.micro_batch_size
        if training.micro_batch_size
        else max(longest, asked or FEWEST_TOKENS)
    )
    busy = 0 if asked or training.micro_batch_size else _BUSY_TOKENS[device.torch.type] * size.layout.cp
    for recomputation, chunk in means(size, device, config):
        room = FILLED_BY_AUTO * (device.memory or math.inf) - held(size, device, config, recomputation)
        # Larger micro-batches are worth recomputation, and are not worth slices or offloading.
        wanted = (
            max(least, busy)
            if recomputation in ("none", "selective") and not config.activation_checkpointing
            else least
        )
        if size.activations(recomputation, wanted, chunk) <= room:
            break
    # Where nothing fits by this arithmetic, slices still do nothing for a micro-batch that is no longer.
    chunk = 0 if config.model.mlp_chunk_tokens == "auto" and least <= chunk else chunk
    tokens = asked
    if asked is None and not training.micro_batch_size:
        usual = _MOST_TOKENS[device.torch.type] * size.layout.cp
        # A tower takes one image at a time, so most of such a step gains nothing from a larger one.
        usual //= 2 if size.has_tower and device.torch.type == "cpu" else 1
        wanted = math.ceil(grown(usual) / FEWEST_TOKENS) * FEWEST_TOKENS
        # The longest sample takes its room in any case.
        per_token = size.per_token(recomputation, sliced=chunk > 0)
        fitting = min(max((room - size.activations(recomputation, chunk, 0)) / per_token, longest), wanted)
        tokens = int(max(fitting // FEWEST_TOKENS, 1)) * FEWEST_TOKENS
    room -= size.activations(recomputation, max(least, tokens or 0), chunk)
    reduce_once = 4 * size.trainable <= room if fsdp.reduce_once == "auto" else fsdp.reduce_once
    room -= 4 * size.trainable if reduce_once else 0
    reshard = config.reshard_after_forward
    parallel = ParallelConfig(
        compute_dtype=dtype,
        activation_checkpointing=recomputation,
        reshard_after_forward=size.element * (size.trainable + size.frozen) > room
        if reshard is None
        else reshard,
        reduce_once=reduce_once,
        cpu_offload=fsdp.cpu_offload,
        master_dtype=dtype if training.master_weights == "bf16" else torch.float32,
        mlp_chunk_tokens=chunk,
        check_runtime=config.debug.check_fsdp_runtime,
    )
    return parallel, tokens
