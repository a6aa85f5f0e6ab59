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
    held = size.on_device(offload=fsdp.cpu_offload and device.torch.type != "cpu")
    room = FILLED_BY_AUTO * (device.memory or math.inf) - held
    asked = None if training.micro_batch_tokens == "auto" else training.micro_batch_tokens
    least = (
        longest * training.micro_batch_size
        if training.micro_batch_size
        else max(longest, asked or FEWEST_TOKENS)
    )
    recomputation = config.activation_checkpointing
    if recomputation is None:
        lighter: list[Recomputation] = ["none", "selective"]
        busy = 0 if asked or training.micro_batch_size else _BUSY_TOKENS[device.torch.type] * size.layout.cp
        recomputation = next(
            (mode for mode in lighter if max(least, busy) * size.per_token(mode) <= room), "full"
        )
    tokens = asked
    if asked is None and not training.micro_batch_size:
        usual = _MOST_TOKENS[device.torch.type] * size.layout.cp
        # A tower takes one image at a time, so most of such a step gains nothing from a larger one.
        usual //= 2 if size.has_tower and device.torch.type == "cpu" else 1
        wanted = math.ceil(grown(usual) / FEWEST_TOKENS) * FEWEST_TOKENS
        # The longest sample takes its room in any case.
        fitting = min(max(room / size.per_token(recomputation), longest), wanted)
        tokens = int(max(fitting // FEWEST_TOKENS, 1)) * FEWEST_TOKENS
    room -= max(least, tokens or 0) * size.per_token(recomputation)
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
        check_runtime=config.debug.check_fsdp_runtime,
    )
    return parallel, tokens
