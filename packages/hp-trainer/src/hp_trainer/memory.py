"""What fits, and what `auto` means: a rule on the model, the layout and the device's total memory."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from hp_mesh import Device, Layout
from hp_models import Stage
from hp_parallel import ParallelConfig
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError

_GB = 2**30
# The rest is left to the allocator, the runtime and what the estimates miss.
_USABLE = 0.8
# Larger micro-batches are no faster.
_MOST_TOKENS = {"cpu": 1024, "cuda": 16384}
_FEWEST_TOKENS = 256
# Saved activations, as a multiple of the widths that enter and leave a layer's matmuls.
_SAVED = {"none": 1.5, "selective": 0.7, "full": 0.06}

Recomputation = Literal["none", "selective", "full"]


@dataclass(frozen=True)
class Footprint:
    """A model's sizes in parameters, and the compute type's in bytes."""

    trainable: int
    frozen: int
    gathered: int  # what FSDP holds whole at one time: the root and two blocks
    widths: int  # inputs and outputs of the blocks' matmuls, for one token
    blocks: int
    element: int

    @classmethod
    def of(cls, stage: Stage, dtype: torch.dtype) -> "Footprint":
        total = sum(p.numel() for p in stage.parameters())
        trainable = sum(p.numel() for p in stage.parameters() if p.requires_grad)
        blocks = [sum(p.numel() for p in block.parameters()) for block in stage.blocks]
        matrices = [p for block in stage.blocks for p in block.parameters() if p.ndim > 1]
        widths = sum(
            sum(p.shape[-2:]) * (stage.family.active_experts if p.ndim == 3 else 1) for p in matrices
        )
        gathered = total - sum(blocks) + sum(sorted(blocks)[-2:])
        return cls(trainable, total - trainable, gathered, widths, len(blocks), dtype.itemsize)

    def state(self, shards: int) -> float:
        """Bytes on a rank for fp32 weights, gradients and AdamW's two moments, and for frozen weights."""
        return (16 * self.trainable + self.element * self.frozen) / shards

    def on_device(self, shards: int, *, offload: bool) -> float:
        if shards == 1 and not offload:
            return self.state(1) + (self.element * self.trainable if self.element < 4 else 0)
        return (0 if offload else self.state(shards)) + 2 * self.element * self.gathered

    def token(self, recomputation: Recomputation) -> float:
        """Bytes of activations for one token. A recomputed block holds all of its own for a while."""
        one_block = 0 if recomputation == "none" else _SAVED["none"] / max(self.blocks, 1)
        return max(self.widths, 1) * self.element * (_SAVED[recomputation] + one_block)


def check_fit(size: Footprint, layout: Layout, device: Device, config: Config) -> None:
    on_cpu = device.torch.type == "cpu"
    offload = config.fsdp_config.cpu_offload and not on_cpu
    needs = [(size.on_device(layout.dp_shard, offload=offload), device.memory, device.name)]
    needs += [(size.state(layout.dp_shard), device.host_memory, "the host")] if offload else []
    for needed, memory, place in needs:
        if memory is None or needed <= memory:
            continue
        per_device = 80 * _GB if on_cpu else memory
        room = _USABLE * per_device - 2 * size.element * size.gathered
        fixes = ["train fewer weights with model.freeze", "use a smaller model"]
        if on_cpu:
            fixes.append(f"use a machine with over {needed * layout.world_size / _USABLE / _GB:,.0f} GB")
        elif not offload and size.state(layout.dp_shard) < (device.host_memory or 0):
            fixes.append("set fsdp_config.cpu_offload=true")
        if room > 0:
            count = math.ceil(size.state(1) / room)
            fixes.append(
                f"shard over {count} GPU(s) of {per_device / _GB:.0f} GB (--nproc, fsdp_config.dp_shard_size)"
            )
        raise InputError(
            f"{config.model.name_or_path} does not fit in memory: weights, gradients and optimizer state for "
            f"{(size.trainable + size.frozen) / 1e9:.2f} billion parameters need {needed / _GB:,.1f} GB "
            "on each rank "
            f"({layout}), and a rank has {memory / _GB:,.1f} GB on {place}.\n"
            f"To fit it, {'; or '.join(fixes)}."
        )


def choose(
    size: Footprint, layout: Layout, device: Device, config: Config, dtype: torch.dtype, longest: int
) -> tuple[ParallelConfig, int | None]:
    """The layout's settings and a micro-batch's tokens. Not recomputing comes first, then less traffic."""
    fsdp, training = config.fsdp_config, config.training
    held = size.on_device(layout.dp_shard, offload=fsdp.cpu_offload and device.torch.type != "cpu")
    room = _USABLE * (device.memory or math.inf) - held
    asked = None if training.micro_batch_tokens == "auto" else training.micro_batch_tokens
    least = (
        longest * training.micro_batch_size
        if training.micro_batch_size
        else max(longest, asked or _FEWEST_TOKENS)
    )
    recomputation = config.model.activation_checkpointing
    if recomputation == "auto":
        lighter: list[Recomputation] = ["none", "selective"]
        recomputation = next((mode for mode in lighter if least * size.token(mode) <= room), "full")
    tokens = asked
    if asked is None and not training.micro_batch_size:
        fitting = min(room / size.token(recomputation), _MOST_TOKENS[device.torch.type])
        tokens = int(max(fitting // _FEWEST_TOKENS, 1)) * _FEWEST_TOKENS
    room -= max(least, tokens or 0) * size.token(recomputation)
    reduce_once = 4 * size.trainable <= room
    room -= 4 * size.trainable if reduce_once else 0
    reshard = fsdp.reshard_after_forward
    parallel = ParallelConfig(
        compute_dtype=dtype,
        activation_checkpointing=recomputation,
        reshard_after_forward=size.element * (size.trainable + size.frozen) > room
        if reshard == "auto"
        else reshard,
        reduce_once=reduce_once,
        cpu_offload=fsdp.cpu_offload,
    )
    return parallel, tokens
