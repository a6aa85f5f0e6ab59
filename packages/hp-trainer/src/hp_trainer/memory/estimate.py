"""A rank's memory by arithmetic. `auto`, the refusal of a model that does not fit, and `plan` all use it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from hp_mesh import Layout
from hp_models import ModelWithLoss
from hp_parallel import ParallelConfig, Plan, is_expert_weight
from hp_trainer.optim.groups import MOMENTS, ParamGroup

GB = 2**30
# The share of a device's memory that a run may need at its peak. The rest is for the allocator's slack,
# the runtime and the collectives' buffers.
USABLE = 0.9
# `auto` fills less than that, which leaves room for what the arithmetic misses.
FILLED_BY_AUTO = 0.8
# The share of a rank's host memory that the copy for a background save may take.
MOST_STAGED = 0.3
# Saved activations, as a multiple of the widths that enter and leave a layer's matmuls.
_SAVED = {"none": 1.5, "selective": 0.7, "full": 0.06}

Recomputation = Literal["none", "selective", "full"]


def checkpoint_bytes(model: ModelWithLoss, groups: Sequence[ParamGroup]) -> int:
    """Return the size of the trained weights and their optimizer's moments, all in fp32."""
    named = dict(model.model.named_parameters())
    return sum(4 * named[name].numel() * (1 + len(MOMENTS[g.optimizer])) for g in groups for name in g.names)


@dataclass(frozen=True)
class Footprint:
    """What the fullest rank holds. Sizes count parameters, before FSDP unless said."""

    layout: Layout
    whole: int  # of the whole model
    trainable: float
    frozen: float
    own_trainable: float  # after FSDP
    own_frozen: float
    gathered: float  # what FSDP holds whole at one time: the root and two blocks, or a pipeline stage
    widths: float  # inputs and outputs of the blocks' matmuls, for one of a micro-batch's tokens
    blocks: int
    element: int  # the bytes of one number in the compute type
    bytes_trained: float  # for an fp32 weight, its gradient and the optimizer's state
    has_tower: bool

    @classmethod
    def of(
        cls,
        model: ModelWithLoss,
        plan: Plan,
        layout: Layout,
        dtype: torch.dtype,
        groups: Sequence[ParamGroup],
    ) -> "Footprint":
        """Measure a model on `meta`. Without `groups` there is no optimizer."""
        shares, named = plan.check(model.model, layout), dict(model.model.named_parameters())
        trained = sum(p.numel() for p in named.values() if p.requires_grad)
        bytes_trained = 4 + (checkpoint_bytes(model, groups) / trained if groups else 4)
        widths = sum(
            # A depthwise convolution's weight is [channels, 1, width].
            sum(p.shape[1:]) * model.family.active_experts if is_expert_weight(name, p) else sum(p.shape[:2])
            for block in model.blocks
            for name, p in block.named_parameters()
            if p.ndim > 1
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
            blocks = [sum(held.get(p, 0) for p in block.parameters()) for block in model.blocks]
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
            return cls(layout, *counts, dtype.itemsize, bytes_trained, model.vision is not None)

        return max(map(on, range(layout.pp)), key=lambda size: size.state)

    @property
    def state(self) -> float:
        """The bytes on a rank for weights, gradients and the optimizer's moments."""
        return self.bytes_trained * self.own_trainable + self.element * self.own_frozen

    def on_device(self, *, offload: bool) -> float:
        """Return the bytes on the device before any activations: the state and its working copies."""
        if (self.own_trainable, self.own_frozen) == (self.trainable, self.frozen) and not offload:
            return self.state + (self.element * self.trainable if self.element < 4 else 0)
        working = self.element * self.gathered + (
            4 * self.trainable if self.layout.pp > 1 else self.element * self.gathered
        )
        return (0 if offload else self.state) + working

    def per_token(self, recomputation: Recomputation) -> float:
        """Return the bytes of activations for a token.

        A recomputed block holds all of its own for a while.
        """
        one_block = 0 if recomputation == "none" else _SAVED["none"] / max(self.blocks, 1)
        return max(self.widths, 1) * self.element * (_SAVED[recomputation] + one_block)

    def parts(self, parallel: ParallelConfig, tokens: int, count: int, *, offload: bool) -> dict[str, float]:
        """Return the bytes at a step's peak by kind, for `count` micro-batches of at most `tokens`."""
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
        activations = tokens * self.per_token(parallel.activation_checkpointing)
        return {
            "weights": weights,
            "gradients": gradients,
            "optimizer": optimizer,
            "activations": activations,
        }
