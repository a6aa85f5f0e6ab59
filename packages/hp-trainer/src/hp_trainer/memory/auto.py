"""What `auto` means: a rule on the model, the layout, the data and the device's total memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from hp_mesh import Device
from hp_parallel import ParallelConfig
from hp_trainer.config.schema import Config
from hp_trainer.memory.estimate import FILLED_BY_AUTO, GB, USABLE, Footprint, Recomputation

FEWEST_TOKENS = 256
# From here on, smaller micro-batches cost less than FSDP's gathers.
_ENOUGH_TOKENS, _MOSTLY_FROZEN = 4096, 0.1
_FOR_THE_HEAD = 2 * GB  # a chunk of logits on an accelerator, which the arithmetic leaves out
# By estimate, an H100 waits for the host up to so many tokens, and so many times a layer's weights.
_HOST_BOUND_TOKENS, _HOST_BOUND_PRODUCTS = 8192, 2e11
# Graphs share their memory, but one that is larger than the earlier ones adds all of its own.
_GRAPHS_AT_WORST = 6.5


def recomputations(size: Footprint, device: Device, config: Config) -> list[tuple[Recomputation, int]]:
    """Return each recomputation and slice length that the config allows, from the fastest to the leanest."""
    # An adapter's products are as wide as its layer's, and `selective` would keep both.
    modes: list[Recomputation] = ["none", "full"] if config.lora.rank else ["none", "selective", "full"]
    # A CPU is its own host.
    modes += ["offload"] if size.is_eager and not device.traits.is_host else []
    modes = [config.activation_checkpointing] if config.activation_checkpointing else modes
    if (chunk := config.model.mlp_chunk_tokens) != "auto":
        return [(mode, chunk) for mode in modes]
    # Offloading costs copies that overlap with computation, and slices cost another forward pass.
    sliced = [(modes[-1], device.traits.slice_tokens)] if size.sliced_widths else []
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
    samples_per_record: int = 1,
) -> tuple[ParallelConfig, int | None]:
    """Return the layout's settings and the most tokens in a micro-batch.

    Memory goes first to avoiding recomputation, and then to less communication. `grown` takes the size
    that suits the device, and returns a larger one if shared prefixes pay for it. `replicas` is the size
    without FSDP, which is taken if it fits as well as `size` does.
    """
    job = _Job(size, device, config, longest, samples_per_record)
    parallel, tokens = job.settings(dtype, grown)
    if replicas:
        own, own_tokens = replace(job, size=replicas).settings(dtype, grown)
        as_fast = own.activation_checkpointing == parallel.activation_checkpointing == "none"
        if as_fast and (own_tokens or 0) >= min(tokens or 0, _ENOUGH_TOKENS):
            return replace(own, replicate=True), own_tokens
    return parallel, tokens


def replayed_tokens(
    size: Footprint, device: Device, config: Config, parallel: ParallelConfig, tokens: int
) -> int:
    """Return the longest step that is worth a CUDA graph, which holds its activations between the steps.

    Micro-batches have up to `tokens`. The graphs get the memory that those leave.
    """
    layout, training = size.layout, config.training
    is_sharded = layout.splits_the_model or (layout.dp_shard > 1 and not parallel.replicate)
    is_plain = parallel.activation_checkpointing == "none" and not parallel.mlp_chunk_tokens
    has_flash = device.traits.captures_graphs and device.fast_bf16 and size.element == 2
    watched = training.enable_full_determinism or training.empty_cache_before_backward
    has_sums = (size.is_eager or layout.world_size == 1) and not (is_sharded or parallel.cpu_offload)
    if watched or not (is_plain and has_flash and has_sums):
        return 0
    room = FILLED_BY_AUTO * (device.memory or 0) - held(size, device, config, "none") - 2 * _FOR_THE_HEAD
    room -= size.activations("none", tokens, 0)
    fitting = max(room, 0) / _GRAPHS_AT_WORST / size.per_token("none", sliced=False)
    return int(min(tokens, fitting, _HOST_BOUND_TOKENS, _HOST_BOUND_PRODUCTS * size.blocks / size.whole))


def may_replicate(size: Footprint, device: Device, config: Config) -> bool:
    """Return whether FSDP was not asked for, and would gather far more than replicas would reduce."""
    layout, fsdp = size.layout, config.fsdp_config
    asked = config.dp_shard_size or fsdp != type(fsdp)() or config.debug.check_fsdp_runtime
    plain = layout.dp_shard > 1 and layout.tp == layout.pp == layout.ep == 1 and size.is_eager
    return not device.traits.is_host and plain and not asked and size.trainable < _MOSTLY_FROZEN * size.frozen


@dataclass(frozen=True)
class _Job:
    """It makes the decisions in order, each in the memory that the earlier ones have left."""

    size: Footprint
    device: Device
    config: Config
    longest: int
    samples_per_record: int

    def settings(self, dtype: torch.dtype, grown: Callable[[int], int]) -> tuple[ParallelConfig, int | None]:
        config, size = self.config, self.size
        recomputation, chunk, room = self._recomputation()
        # Where nothing fits by this arithmetic, slices still do nothing for a micro-batch that is no longer.
        chunk = 0 if config.model.mlp_chunk_tokens == "auto" and self._least <= chunk else chunk
        tokens = (
            self._asked if self._is_sized else self._micro_batch_tokens(recomputation, chunk, room, grown)
        )
        room -= size.activations(recomputation, max(self._least, tokens or 0), chunk)
        reduce_once = self._reduces_once(tokens, room)
        room -= 4 * size.trainable if reduce_once else 0
        parallel = ParallelConfig(
            compute_dtype=dtype,
            activation_checkpointing=recomputation,
            reshard_after_forward=self._reshards(room),
            reduce_once=reduce_once,
            cpu_offload=config.fsdp_config.cpu_offload,
            master_dtype=dtype if config.training.master_weights == "bf16" else torch.float32,
            mlp_chunk_tokens=chunk,
            check_runtime=config.debug.check_fsdp_runtime,
        )
        return parallel, tokens

    def _recomputation(self) -> tuple[Recomputation, int, float]:
        """Return the fastest recomputation and slice length that fit, and the bytes left for activations."""
        size, device, config, memory = self.size, self.device, self.config, self.device.memory or math.inf
        # Waiting for launches and gathers costs more than recomputing.
        busy = 0 if self._is_sized else int(min(device.traits.busy_tokens * size.layout.cp, self._most))
        for recomputation, chunk in recomputations(size, device, config):
            room = FILLED_BY_AUTO * memory - (state := held(size, device, config, recomputation))
            if recomputation == "full" and not chunk and not device.traits.is_host:
                # Tiny micro-batches or slices cost more than a smaller margin does.
                needed = size.activations("full", max(self._least, busy), 0)
                room = max(room, min(needed, USABLE * memory - state - _FOR_THE_HEAD))
            # Larger micro-batches are worth recomputation, and are not worth slices or offloading.
            may_grow = recomputation in ("none", "selective") and not config.activation_checkpointing
            if size.activations(recomputation, max(self._least, busy if may_grow else 0), chunk) <= room:
                break
        return recomputation, chunk, room

    def _micro_batch_tokens(
        self, recomputation: Recomputation, chunk: int, room: float, grown: Callable[[int], int]
    ) -> int:
        size, traits = self.size, self.device.traits
        usual = traits.most_tokens * size.layout.cp
        # A tower takes one image at a time, so most of such a step gains nothing from a larger one.
        usual //= 2 if size.has_tower and traits.is_host else 1
        wanted = math.ceil(min(grown(usual), self._most) / FEWEST_TOKENS) * FEWEST_TOKENS
        per_token = size.per_token(recomputation, sliced=chunk > 0)
        # The longest sample takes its room in any case.
        fitting = max((room - size.activations(recomputation, chunk, 0)) / per_token, self.longest)
        return int(max(min(fitting, wanted) // FEWEST_TOKENS, 1)) * FEWEST_TOKENS

    def _reduces_once(self, tokens: int | None, room: float) -> bool:
        asked, several = self.config.fsdp_config.reduce_once, self._most > (tokens or 0)
        return several and 4 * self.size.trainable <= room if asked == "auto" else asked

    def _reshards(self, room: float) -> bool:
        size, asked = self.size, self.config.reshard_after_forward
        return size.element * (size.trainable + size.frozen) > room if asked is None else asked

    @property
    def _asked(self) -> int | None:
        tokens = self.config.training.micro_batch_tokens
        return None if tokens == "auto" else tokens

    @property
    def _is_sized(self) -> bool:
        return bool(self._asked or self.config.training.micro_batch_size)

    @property
    def _least(self) -> int:
        """The tokens that a micro-batch must have room for."""
        samples = self.config.training.micro_batch_size
        return self.longest * samples if samples else max(self.longest, self._asked or FEWEST_TOKENS)

    @property
    def _most(self) -> float:
        """The most tokens of a rank in a step. Room for more is better spent on gathered weights."""
        records = math.ceil(self.config.training.global_batch_size / self.size.layout.dp)
        return math.inf if self.device.traits.is_host else self.longest * self.samples_per_record * records
