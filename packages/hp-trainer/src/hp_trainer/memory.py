"""What fits, and what `auto` means: a rule on the model, the layout and the device's total memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from hp_mesh import Device, Layout, World
from hp_models import Stage
from hp_parallel import ParallelConfig, Plan
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError
from hp_trainer.optimizer import Group

_GB = 2**30
# The rest is left to the allocator, the runtime and what the estimates miss.
_USABLE = 0.8
# Larger micro-batches are no faster.
_MOST_TOKENS = {"cpu": 1024, "cuda": 16384, "npu": 16384}
FEWEST_TOKENS = 256
# Below this an accelerator waits for launches and gathers, which costs more than recomputing.
_BUSY_TOKENS = {"cpu": FEWEST_TOKENS, "cuda": 2048, "npu": 2048}
# Saved activations, as a multiple of the widths that enter and leave a layer's matmuls.
_SAVED = {"none": 1.5, "selective": 0.7, "full": 0.06}

Recomputation = Literal["none", "selective", "full"]


@dataclass(frozen=True)
class Footprint:
    """The fullest rank's sizes in parameters, before FSDP unless said, and the compute type's in bytes."""

    layout: Layout
    whole: int  # the model
    trainable: float
    frozen: float
    own_trainable: float  # after FSDP
    own_frozen: float
    gathered: float  # what FSDP holds whole at one time: the root and two blocks, or a pipeline stage
    widths: float  # inputs and outputs of the blocks' matmuls, for one of a micro-batch's tokens
    blocks: int
    element: int
    bytes_trained: float  # for an fp32 weight, its gradient and the optimizer's state
    has_tower: bool

    @classmethod
    def of(
        cls, stage: Stage, plan: Plan, layout: Layout, dtype: torch.dtype, groups: Sequence[Group]
    ) -> "Footprint":
        """Without `groups` there is no optimizer."""
        shares, named = plan.check(stage.model, layout), dict(stage.model.named_parameters())
        moments = sum(
            named[name].numel() * (1 if group.name == "muon" else 2)
            for group in groups
            for name in group.names
        )
        bytes_trained = 8 + 4 * moments / sum(p.numel() for p in named.values() if p.requires_grad)
        matrices = [p for block in stage.blocks for p in block.parameters() if p.ndim > 1]
        widths = sum(
            sum(p.shape[-2:]) * (stage.family.active_experts if p.ndim == 3 else 1) for p in matrices
        )
        # Without sequence parallelism, about a third of the activations is whole on each TP rank.
        spread = layout.cp / (1 / layout.tp if plan.sequence_parallel else (1 + 2 / layout.tp) / 3)

        def on(rank: int) -> "Footprint":
            held, own = {}, {}
            for name, share in shares.items():
                if rank in share.stage_ranks:
                    parts = 1 if share.split is None else layout.ep if share.expert else layout.tp
                    held[named[name]] = named[name].numel() / parts
                    own[named[name]] = held[named[name]] / (
                        layout.edp_shard if share.expert else layout.dp_shard
                    )
            blocks = [sum(held.get(p, 0) for p in block.parameters()) for block in stage.blocks]
            gathered = sum(held.values()) - (0 if plan.stages else sum(sorted(blocks)[:-2]))
            trainable, frozen, own_trainable, own_frozen = (
                sum(size for p, size in sizes.items() if p.requires_grad == trains)
                for sizes in (held, own)
                for trains in (True, False)
            )
            whole = sum(p.numel() for p in named.values())
            counts = (
                whole,
                trainable,
                frozen,
                own_trainable,
                own_frozen,
                gathered,
                widths / spread,
                len(blocks),
            )
            return cls(layout, *counts, dtype.itemsize, bytes_trained, stage.vision is not None)

        return max(map(on, range(layout.pp)), key=lambda size: size.state)

    @property
    def state(self) -> float:
        """Bytes on a rank for weights, gradients and the optimizer's moments."""
        return self.bytes_trained * self.own_trainable + self.element * self.own_frozen

    def on_device(self, *, offload: bool) -> float:
        if (self.own_trainable, self.own_frozen) == (self.trainable, self.frozen) and not offload:
            return self.state + (self.element * self.trainable if self.element < 4 else 0)
        working = self.element * self.gathered + (
            4 * self.trainable if self.layout.pp > 1 else self.element * self.gathered
        )
        return (0 if offload else self.state) + working

    def token(self, recomputation: Recomputation) -> float:
        """Bytes of activations for one token. A recomputed block holds all of its own for a while."""
        one_block = 0 if recomputation == "none" else _SAVED["none"] / max(self.blocks, 1)
        return max(self.widths, 1) * self.element * (_SAVED[recomputation] + one_block)

    def parts(self, parallel: ParallelConfig, tokens: int, count: int, *, offload: bool) -> dict[str, float]:
        """Bytes at the peak of a step of `count` micro-batches, the largest of so many `tokens`."""
        own = 0 if offload else 4 * self.own_trainable
        gradients, optimizer = own, own * (self.bytes_trained - 8) / 4
        weights = self.on_device(offload=offload) - gradients - optimizer
        if offload or (self.own_trainable, self.own_frozen) != (self.trainable, self.frozen):
            if self.layout.pp > 1:
                weights -= 4 * self.trainable
            elif not parallel.reshard_after_forward:
                weights += self.element * (self.trainable + self.frozen - self.gathered)
            if self.layout.pp > 1 or (parallel.reduce_once and count > 1):
                gradients += 4 * self.trainable
        activations = tokens * self.token(parallel.activation_checkpointing)
        return {
            "weights": weights,
            "gradients": gradients,
            "optimizer": optimizer,
            "activations": activations,
        }


def check_reference_fits(stage: Stage, device: Device, config: Config) -> None:
    """`verify`'s plain side has the host to itself."""
    needed = sum(p.numel() * (8 if p.requires_grad else 4) for p in stage.parameters())
    memory = (device.host_memory or math.inf) * World.current().local_size
    if needed > memory:
        raise InputError(
            f"the plain copy of {config.model.name_or_path} needs {needed / _GB:,.1f} GB for weights "
            "and gradients, "
            f"and the host has {memory / _GB:,.1f} GB.\nKeep its first layers only, as with --layers 4."
        )


def check_fit(size: Footprint, device: Device, config: Config) -> None:
    layout, on_cpu = size.layout, device.torch.type == "cpu"
    offload = config.fsdp_config.cpu_offload and not on_cpu
    needs = [(size.on_device(offload=offload), device.memory, device.name)]
    needs += [(size.state, device.host_memory, "the host")] if offload else []
    for needed, memory, place in needs:
        if memory is None or needed <= memory:
            continue
        per_device = 80 * _GB if on_cpu else memory
        room = _USABLE * per_device - 2 * size.element * size.gathered
        fixes = ["train fewer weights with lora.rank=16 or model.freeze", "use a smaller model"]
        fixes += ["verify the first layers only, with --layers"] if size.bytes_trained == 8 else []
        if on_cpu:
            fixes.append(f"use a machine with over {needed * layout.world_size / _USABLE / _GB:,.0f} GB")
        elif not offload and size.state < (device.host_memory or 0):
            fixes.append("set fsdp_config.cpu_offload=true")
        if room > 0:
            count = math.ceil(
                (size.bytes_trained * size.trainable + size.element * size.frozen)
                * layout.tp
                * layout.pp
                / room
            )
            fixes.append(
                f"shard over {count} GPU(s) of {per_device / _GB:.0f} GB (--nproc, fsdp_config.dp_shard_size)"
            )
        raise InputError(
            f"{config.model.name_or_path} does not fit in memory: weights, gradients and optimizer state for "
            f"{size.whole / 1e9:.2f} billion parameters need {needed / _GB:,.1f} GB "
            "on each rank "
            f"({layout}), and a rank has {memory / _GB:,.1f} GB on {place}.\n"
            f"To fit it, {'; or '.join(fixes)}."
        )


def choose(
    size: Footprint,
    device: Device,
    config: Config,
    dtype: torch.dtype,
    longest: int,
    grown: Callable[[int], int] = int,
) -> tuple[ParallelConfig, int | None]:
    """The layout's settings and a micro-batch's tokens. Not recomputing comes first, then less traffic.

    `grown` gives the tokens that the data wants in a micro-batch, from those that the device does.
    """
    fsdp, training = config.fsdp_config, config.training
    held = size.on_device(offload=fsdp.cpu_offload and device.torch.type != "cpu")
    room = _USABLE * (device.memory or math.inf) - held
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
            (mode for mode in lighter if max(least, busy) * size.token(mode) <= room), "full"
        )
    tokens = asked
    if asked is None and not training.micro_batch_size:
        usual = _MOST_TOKENS[device.torch.type] * size.layout.cp
        # A tower takes one image at a time, so most of such a step gains nothing from a larger one.
        usual //= 2 if size.has_tower and device.torch.type == "cpu" else 1
        wanted = math.ceil(grown(usual) / FEWEST_TOKENS) * FEWEST_TOKENS
        # The longest sample takes its room in any case.
        fitting = min(max(room / size.token(recomputation), longest), wanted)
        tokens = int(max(fitting // FEWEST_TOKENS, 1)) * FEWEST_TOKENS
    room -= max(least, tokens or 0) * size.token(recomputation)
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
