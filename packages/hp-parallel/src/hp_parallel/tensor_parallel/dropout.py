"""Dropout masks that are equal where TP ranks hold the same activation, and differ where they hold shards.

The TP ranks of a group are seeded alike. For the sharded parts of a block, torch's default generators are
switched to a stream of the rank's own, as Megatron's RNG tracker does. Its seed is drawn from the shared
stream, and a block begins and ends on that, so activation checkpointing reproduces both.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hp_mesh import MeshContext
from hp_parallel._compat import without_dispatch_modes
from hp_parallel.plan.plan import Plan
from hp_parallel.plan.styles import COLWISE_STYLES, ROWWISE_STYLES
from hp_parallel.tensor_parallel.sequence_parallel import ends_region, find_regions
from hp_parallel.wrapping import Forward, wrap_forward

Stream = Literal["shared", "local"]
_RATE_IN_MODULE = re.compile("drop|jitter")
_RATE_IN_CONFIG = re.compile("(attention_|attention_probs_|hidden_)?dropout(_prob)?")


def has_dropout(block: nn.Module) -> bool:
    """Return whether a block has a dropout module or a rate such as `attention_dropout` above zero."""
    for module in block.modules():
        rates = [value for key, value in vars(module).items() if _RATE_IN_MODULE.search(key)]
        if "Dropout" in type(module).__name__:
            rates.append(getattr(module, "p", None))
        config = getattr(getattr(module, "config", None), "__dict__", {})
        rates += [value for key, value in config.items() if _RATE_IN_CONFIG.fullmatch(key)]
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False


def separate_dropout_masks(model: nn.Module, blocks: Sequence[str], plan: Plan, mesh: MeshContext) -> None:
    """Make each part of these blocks draw from the stream that suits the activation that it holds."""
    modules, tracker = dict(model.named_modules()), _RNGTracker(mesh)
    regions = find_regions(modules, blocks, plan)
    for block in blocks:
        for name, module in modules[block].named_modules(prefix=block):
            if name == block:
                stream = "local" if plan.sequence_parallel else "shared"
                wrap_forward(module, tracker.run_block, module, stream)
            elif streams := _streams_of(name, modules, regions, plan):
                wrap_forward(module, tracker.run_part, *streams)


def _streams_of(
    name: str, modules: Mapping[str, nn.Module], regions: Sequence[str], plan: Plan
) -> tuple[Stream, Stream | None] | None:
    """Return the stream inside a module and the one after it, where None is the one from before it."""
    style, parent = plan.styles.get(name), name.rpartition(".")[0]
    if style in ROWWISE_STYLES:
        return "local", "local" if ends_region(name, regions, plan) else "shared"
    if style in COLWISE_STYLES or name in regions:
        return "shared", "local"
    if style == "experts":
        return "local", None
    # Beside colwise layers, an unsharded projection may run after one of them, on a replicated input.
    siblings = (plan.styles.get(f"{parent}.{key}") for key, _ in modules[parent].named_children())
    is_projection = any(parameter.ndim > 1 for parameter in modules[name].parameters())
    return ("shared", None) if is_projection and any(s in COLWISE_STYLES for s in siblings) else None


class _RNGTracker:
    """Switches the default generators of the host and the device between the two streams."""

    def __init__(self, mesh: MeshContext) -> None:
        self._rank = mesh.tp.rank
        self._device: Any = torch.get_device_module(mesh.device) if mesh.traits.own_generator else None
        self._in_block = False
        self._shared_states: tuple[Tensor, Tensor | None] | None = None  # They wait here while it is local.

    def run_block(self, forward: Forward, block: nn.Module, stream: Stream, *args: Any, **kwargs: Any) -> Any:
        if not block.training:
            return forward(*args, **kwargs)
        self._in_block = True
        try:
            return self.run_part(forward, stream, "shared", *args, **kwargs)
        finally:
            self._in_block = False

    def run_part(
        self, forward: Forward, during: Stream, after: Stream | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._in_block:
            return forward(*args, **kwargs)
        before: Stream = "local" if self._shared_states else "shared"
        self._select(during)
        try:
            return forward(*args, **kwargs)
        finally:
            self._select(after or before)

    def _select(self, stream: Stream) -> None:
        if stream == "local" and not self._shared_states:
            # A dry run on fake tensors needs a real seed too.
            with without_dispatch_modes():
                seed = int(torch.randint(2**62, (), device="cpu")) + self._rank
            self._shared_states = torch.get_rng_state(), self._device and self._device.get_rng_state()
            torch.default_generator.manual_seed(seed)
            if self._device:
                self._device.manual_seed(seed)
        elif stream == "shared" and self._shared_states:
            (host, device), self._shared_states = self._shared_states, None
            torch.set_rng_state(host)
            if self._device:
                self._device.set_rng_state(device)
