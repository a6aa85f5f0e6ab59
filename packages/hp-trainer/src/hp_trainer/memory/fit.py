"""Refuses a model that cannot fit before its weights are downloaded, and says what would save memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from hp_base import InputError, counted
from hp_mesh import Device, World, traits_of
from hp_models import ModelError, ModelWithLoss
from hp_parallel import ParallelConfig
from hp_trainer.config.reading import Overrides, as_arguments, overridden
from hp_trainer.config.schema import Config
from hp_trainer.config.sections.evaluation import Generation
from hp_trainer.memory import auto
from hp_trainer.memory.estimate import FILLED_BY_AUTO, GB, USABLE, Footprint

_MOST_CACHE_ON_A_CPU, _LEAST_CACHE = 2 * GB, GB // 8


def check_reference_fits(model: ModelWithLoss, device: Device, config: Config) -> None:
    """Refuse a model whose plain fp32 copy, which `verify` compares with, does not fit the host."""
    needed = sum(p.numel() * (8 if p.requires_grad else 4) for p in model.parameters())
    memory = (device.host_memory or math.inf) * World.current().local_size
    if needed > memory:
        raise InputError(
            f"the plain copy of {config.model.name_or_path} needs {needed / GB:,.1f} GB for weights "
            "and gradients, "
            f"and the host has {memory / GB:,.1f} GB.\nKeep its first layers only, as with --layers 4."
        )


def less_other_models(device: Device, sizes: Mapping[str, float]) -> Device:
    """Return the device with the memory that is left beside frozen models, whose bytes are given by key."""
    if not (sizes and device.memory):
        return device
    keys, taken = " and ".join(sizes), sum(sizes.values())
    if taken > USABLE * device.memory:
        raise InputError(
            f"the model in {keys} takes {taken / GB:,.1f} GB on each rank, and {device.name} has "
            f"{device.memory / GB:,.1f} GB.\nQuantize it, shard it over more devices, or name a smaller one."
        )
    return replace(device, name=f"{device.name} beside {keys}", memory=int(device.memory - taken))


def reference_bytes(size: Footprint, device: Device, config: Config, longest: int) -> float:
    """Return the bytes of the initial weights that an accelerator keeps as a reference; 0 without room."""
    if device.traits.is_host or config.fsdp_config.cpu_offload:
        return 0
    replicated = size.is_eager and size.own_trainable == size.trainable
    copy = (size.element if replicated else 4) * size.own_trainable
    return (
        copy
        if copy + _leanest(size, device, config, longest) <= FILLED_BY_AUTO * (device.memory or math.inf)
        else 0
    )


def _leanest(size: Footprint, device: Device, config: Config, longest: int) -> float:
    recomputation, chunk = auto.recomputations(size, device, config)[-1]
    return auto.held(size, device, config, recomputation) + size.activations(recomputation, longest, chunk)


@dataclass(frozen=True)
class SamplingRoom:
    """A device's bytes for sampling, which needs the model whole on each rank."""

    spare: float = math.inf  # beside the weights, gradients and optimizer state
    copy: float = 0  # what the whole model adds where the layout shards it

    @classmethod
    def of(
        cls, model: ModelWithLoss, size: Footprint, device: Device, config: Config, parallel: ParallelConfig
    ) -> "SamplingRoom":
        if config.generation.endpoint:
            return cls()
        layout, formats = size.layout, model.frozen.formats.values()
        split = max(layout.tp, layout.pp, layout.ep, 1 if parallel.replicate else layout.dp_shard) > 1
        unquantized = size.whole - sum(math.prod(one.shape) for one in formats)
        whole = size.element * unquantized + sum(one.nbytes for one in formats)
        held = auto.held(size, device, config, parallel.activation_checkpointing)
        shared = size.is_eager and not (split or parallel.cpu_offload)
        return cls(USABLE * (device.memory or math.inf) - held, 0 if shared else whole)

    @property
    def fits(self) -> bool:
        return not self.copy or self.copy < self.spare

    def check(self, needed_by: str) -> None:
        if not self.fits:
            raise InputError(
                f"{needed_by} needs the whole model on each device, which takes {self.copy / GB:,.1f} GB, "
                f"and this layout leaves {max(self.spare, 0) / GB:,.1f} GB.\n"
                "Shard the training over more devices, or with LoRA sample on a server (generation.endpoint)."
            )


def cache_bytes(generation: Generation, spare_bytes: float, device: torch.device) -> int:
    """Return the bound on the sampler's cache. `auto` gives it half of `spare_bytes`."""
    if generation.cache_gb != "auto":
        return int(generation.cache_gb * GB)
    most = _MOST_CACHE_ON_A_CPU if traits_of(device).is_host or spare_bytes == math.inf else math.inf
    return int(min(max(spare_bytes / 2, _LEAST_CACHE), most))


def cheapest_savings(
    config: Config, dtype: torch.dtype, device: Device, longest: int, size_with: Callable[[Config], Footprint]
) -> list[str]:
    """Return the least change that makes the job fit, for training in full and for LoRA, as advice."""

    def fits(saving: Saving) -> bool:
        try:
            size = size_with(changed := overridden(config, saving.keys))
        except (InputError, ModelError):
            return False
        return _leanest(size, device, changed, longest) <= FILLED_BY_AUTO * (device.memory or math.inf)

    found = filter(None, (next(filter(fits, ladder), None) for ladder in savings(config, dtype)))
    return [f"use {saving.change} ({' '.join(as_arguments(saving.keys))})" for saving in found]


def check_fit(
    size: Footprint, device: Device, config: Config, advise: Callable[[], list[str]] = list
) -> None:
    """Refuse a layout in which the weights, gradients and optimizer state alone do not fit."""
    layout, on_cpu = size.layout, device.traits.is_host
    offload = config.fsdp_config.cpu_offload and not on_cpu
    needs = [
        (
            auto.held(size, device, config, auto.recomputations(size, device, config)[-1][0]),
            device.memory,
            device.name,
        )
    ]
    needs += [(size.state, device.host_memory, "the host")] if offload else []
    for needed, memory, place in needs:
        if memory is None or needed <= memory:
            continue
        per_device = 80 * GB if on_cpu else memory
        room = FILLED_BY_AUTO * per_device - 2 * size.element * size.gathered
        fixes = [*advise(), "train fewer weights with model.freeze", "use a smaller model"]
        fixes += ["verify the first layers only, with --layers"] if not size.moments else []
        if on_cpu:
            fixes.append(
                f"use a machine with over {needed * layout.world_size / FILLED_BY_AUTO / GB:,.0f} GB"
            )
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
                f"shard over {counted(count, 'GPU')} of {per_device / GB:.0f} GB "
                "(--nproc, fsdp_config.dp_shard_size)"
            )
        raise InputError(
            f"{config.model.name_or_path} does not fit in memory: weights, gradients and optimizer state for "
            f"{size.whole / 1e9:.2f} billion parameters need {needed / GB:,.1f} GB "
            "on each rank "
            f"({layout}), and a rank has {memory / GB:,.1f} GB on {place}.\n"
            f"To fit it, {'; or '.join(fixes)}."
        )


class Saving(NamedTuple):
    """A change to a job, in words and as keys."""

    change: str
    keys: Overrides


def savings(config: Config, dtype: torch.dtype) -> list[list[Saving]]:
    """Return the ways to go on training in full, and those with LoRA, each from the least change on."""
    moments: Overrides = {"optimizer.name": "adamw_8bit"} if config.optimizer.name == "adamw" else {}
    in_full = [Saving("8-bit moments", moments)]
    if dtype == torch.bfloat16 and config.training.master_weights == "fp32":
        change = "8-bit moments and bf16 master weights" if moments else "bf16 master weights"
        in_full.append(Saving(change, moments | {"training.master_weights": "bf16"}))
    lora: Overrides = {} if config.lora.rank else {"lora.rank": 16}
    nf4 = lora if config.model.quantization == "nf4" else lora | {"model.quantization": "nf4"}
    with_lora = [Saving("LoRA", lora), Saving("LoRA on 4-bit weights", nf4)]
    with_lora += [Saving("LoRA on 4-bit weights, with 8-bit moments", nf4 | moments)] if moments else []
    ladders = [with_lora] if config.lora.rank else [in_full, with_lora]
    return [[saving for saving in ladder if saving.keys] for ladder in ladders]
