"""What `auto` means: a rule on the model, the layout, the data and the device's total memory."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from hp_mesh import Device
from hp_parallel import ParallelConfig
from hp_trainer.config.schema import Config
from hp_trainer.memory.estimate import FILLED_BY_AUTO, GB, USABLE, Footprint, Recomputation

# Larger micro-batches are no faster.
_MOST_TOKENS = {"cpu": 1024, "cuda": 16384, "npu": 16384}
FEWEST_TOKENS = 256
# Below this an accelerator waits for launches and gathers, which costs more than recomputing.
_BUSY_TOKENS = {"cpu": FEWEST_TOKENS, "cuda": 2048, "npu": 2048}
# From here on, smaller micro-batches cost less than FSDP's gathers.
_ENOUGH_TOKENS, _MOSTLY_FROZEN = 4096, 0.1
_FOR_THE_HEAD = 2 * GB  # a chunk of logits on an accelerator, which the arithmetic leaves out
_SLICE_TOKENS = {"cpu": 512, "cuda": 2048, "npu": 2048}


def means(size: Footprint, device: Device, config: Config) -> list[tuple[Recomputation, int]]:
    """Return each recomputation and slice length that the config allows, from the fastest to the leanest."""
    # An adapter's products are as wide as its layer's, and `selective` would keep both.
    modes: list[Recomputation] = ["none", "full"] if config.lora.rank else ["none", "selective", "full"]
    # A CPU is its own host.
    modes += ["offload"] if size.can_offload and not device.traits.is_host else []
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
    return size.on_device(offload=config.fsdp_config.cpu_offload and not device.traits.is_host)


def choose(
    size: Footprint,
    device: Device,
    config: Config,
    dtype: torch.dtype,
    longest: int,
    grown: Callable[[int], int] = int,
    replicas: Footprint | None = None,
) -> tuple[ParallelConfig, int | None]:
    """Return the layout's settings and the most tokens in a micro-batch.

    Memory goes first to avoiding recomputation, and then to less communication. `grown` takes the size
    that suits the device, and returns a larger one if shared prefixes pay for it. `replicas` is the size
    without FSDP, which is taken if it fits as well as `size` does.
    """
    parallel, tokens = _choose(size, device, config, dtype, longest, grown)
    if replicas:
        own, own_tokens = _choose(replicas, device, config, dtype, longest, grown)
        as_fast = own.activation_checkpointing == parallel.activation_checkpointing == "none"
        if as_fast and (own_tokens or 0) >= min(tokens or 0, _ENOUGH_TOKENS):
            return replace(own, replicate=True), own_tokens
    return parallel, tokens


def may_replicate(size: Footprint, device: Device, config: Config) -> bool:
    """Return whether FSDP was not asked for, and would gather far more than replicas would reduce."""
    layout, fsdp = size.layout, config.fsdp_config
    asked = config.dp_shard_size or fsdp != type(fsdp)() or config.debug.check_fsdp_runtime
    plain = layout.dp_shard > 1 and layout.tp == layout.pp == layout.ep == 1 and size.can_offload
    return not device.traits.is_host and plain and not asked and size.trainable < _MOSTLY_FROZEN * size.frozen


def _choose(
    size: Footprint,
    device: Device,
    config: Config,
    dtype: torch.dtype,
    longest: int,
    grown: Callable[[int], int],
) -> tuple[ParallelConfig, int | None]:
    fsdp, training = config.fsdp_config, config.training
    asked = None if training.micro_batch_tokens == "auto" else training.micro_batch_tokens
    least = (
        longest * training.micro_batch_size
        if training.micro_batch_size
        else max(longest, asked or FEWEST_TOKENS)
    )
    # Room for tokens that a rank never gets is better spent on gathered weights.
    most = (
        longest
        * config.needs.group_size
        * config.needs.completions
        * math.ceil(training.global_batch_size / size.layout.dp)
        if not device.traits.is_host
        else math.inf
    )
    busy = (
        0
        if asked or training.micro_batch_size
        else int(min(_BUSY_TOKENS[device.torch.type] * size.layout.cp, most))
    )
    memory, chosen = device.memory or math.inf, config.activation_checkpointing
    for recomputation, chunk in means(size, device, config):
        room = FILLED_BY_AUTO * memory - (state := held(size, device, config, recomputation))
        if recomputation == "full" and not chunk and not device.traits.is_host:
            # Tiny micro-batches or slices cost more than a smaller margin does.
            needed = size.activations("full", max(least, busy), 0)
            room = max(room, min(needed, USABLE * memory - state - _FOR_THE_HEAD))
        # Larger micro-batches are worth recomputation, and are not worth slices or offloading.
        wanted = max(least, busy) if recomputation in ("none", "selective") and not chosen else least
        if size.activations(recomputation, wanted, chunk) <= room:
            break
    # Where nothing fits by this arithmetic, slices still do nothing for a micro-batch that is no longer.
    chunk = 0 if config.model.mlp_chunk_tokens == "auto" and least <= chunk else chunk
    tokens = asked
    if asked is None and not training.micro_batch_size:
        usual = _MOST_TOKENS[device.torch.type] * size.layout.cp
        # A tower takes one image at a time, so most of such a step gains nothing from a larger one.
        usual //= 2 if size.has_tower and device.traits.is_host else 1
        wanted = math.ceil(min(grown(usual), most) / FEWEST_TOKENS) * FEWEST_TOKENS
        # The longest sample takes its room in any case.
        per_token = size.per_token(recomputation, sliced=chunk > 0)
        fitting = min(max((room - size.activations(recomputation, chunk, 0)) / per_token, longest), wanted)
        tokens = int(max(fitting // FEWEST_TOKENS, 1)) * FEWEST_TOKENS
    room -= size.activations(recomputation, max(least, tokens or 0), chunk)
    several = most > (tokens or 0)  # micro-batches in a step
    reduce_once = several and 4 * size.trainable <= room if fsdp.reduce_once == "auto" else fsdp.reduce_once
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
