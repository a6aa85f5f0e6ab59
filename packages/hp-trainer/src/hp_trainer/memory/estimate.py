"""A rank's memory by arithmetic. `auto`, the refusal of a model that does not fit, and `plan` all use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from hp_kernels.quantized.moments import BYTES_PER_ELEMENT
from hp_mesh import Device, Layout
from hp_models import ModelWithLoss
from hp_parallel import ParallelConfig, Plan, is_expert_weight
from hp_trainer.config.schema import Config
from hp_trainer.optim.groups import MOMENTS, ParamGroup

GB = 2**30
# The share of a device's memory that a run may need at its peak. The rest is for the allocator's slack,
# the runtime and the collectives' buffers.
USABLE = 0.9
# `auto` fills less than that, which leaves room for what the arithmetic misses.
FILLED_BY_AUTO = 0.8
# The share of a rank's host memory that the copy for a background save may take.
MOST_STAGED = 0.3
# The most host memory for a frozen tower's results that a method's next pass may ask for again.
_TOWER_BYTES_OF_A_STEP = GB
# Saved activations, as a multiple of the widths that enter and leave a layer's matmuls.
_SAVED = {"none": 1.5, "selective": 0.7, "full": 0.06, "offload": 0.0}
_SAVED_IF_COMPILED = 0.9  # without recomputation

Recomputation = Literal["none", "selective", "full", "offload"]


def checkpoint_bytes(model: ModelWithLoss, groups: Sequence[ParamGroup]) -> int:
    """Return the size of the trained weights, counted in fp32, and of their optimizer's moments."""
    named = dict(model.model.named_parameters())
    each = {kind: 4 * len(names) or BYTES_PER_ELEMENT for kind, names in MOMENTS.items()}
    return int(sum(named[name].numel() * (4 + each[g.optimizer]) for g in groups for name in g.names))


def keys_and_values(model: ModelWithLoss) -> int:
    """Return the most numbers that the sampler keeps for a token, as if every layer attended to all."""
    config = model.model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", 1)
    width = (
        getattr(config, "qk_head_dim", None)
        or getattr(config, "head_dim", None)
        or config.hidden_size // heads
    )
    return int(2 * len(model.blocks) * (getattr(config, "num_key_value_heads", None) or heads) * width)


@dataclass(frozen=True)
class Footprint:
    """What the fullest rank holds. Sizes count parameters, before FSDP unless said.

    A quantized weight counts as so many parameters in the compute type as would take its bytes.
    """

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
    master: int  # those of a master weight
    moments: float  # those of a trained weight's optimizer state
    has_tower: bool
    sliced_widths: float  # the part of `widths` that slices shorten
    is_eager: bool  # whether hp's own engine runs its blocks, which can then be offloaded and compiled
    hidden: float  # a block's input, for one of a micro-batch's tokens
    embedding: int  # what could stay on the host
    decoded: int  # the largest quantized weight, which is decoded whole for each of its matmuls
    compiled: bool = False  # whether the blocks are known to be compiled, unless they run in slices

    @classmethod
    def of(
        cls,
        model: ModelWithLoss,
        plan: Plan,
        layout: Layout,
        dtype: torch.dtype,
        groups: Sequence[ParamGroup],
        config: Config | None = None,
        *,
        eager: bool = True,
    ) -> "Footprint":
        """Measure a model on `meta`. Without `groups` there is no optimizer.

        Only the `eager` engines offload activations and run MLPs in slices.
        """
        shares, named = plan.check(model.model, layout), dict(model.model.named_parameters())
        trained = sum(p.numel() for p in named.values() if p.requires_grad)
        moments = checkpoint_bytes(model, groups) / trained - 4 if groups else 0
        # FSDP reduces gradients into the masters' type, so it holds them in fp32.
        in_bf16 = config and config.training.master_weights == "bf16" and dtype == torch.bfloat16
        sharded = layout.dp_shard > 1 or layout.edp_shard > 1 or (config and config.fsdp_config.cpu_offload)
        formats = {model.frozen.name_in_model(name): one for name, one in model.frozen.formats.items()}
        embedding = model.frozen.movable_embedding if layout.tp == layout.pp == 1 and eager else None
        widths = {
            # A depthwise convolution's weight is [channels, 1, width].
            p: sum(p.shape[1:]) * model.family.active_experts
            if is_expert_weight(name, p)
            else sum(p.shape[:2])
            for block in model.blocks
            for name, p in block.named_parameters()
            # An adapter reads its layer's input, and adds to its output.
            if p.ndim > 1 and ".lora_" not in name
        }
        sliced = sum(widths.get(p, 0) for mlp in (model.mlps if eager else ()) for p in mlp.parameters())
        # Without sequence parallelism, about a third of the activations is whole on each TP rank.
        spread = layout.cp / (1 / layout.tp if plan.sequence_parallel else (1 + 2 / layout.tp) / 3)

        def on(rank: int) -> "Footprint":
            held, own = {}, {}
            for name, share in shares.items():
                if rank in share.stage_ranks:
                    parts = 1 if share.split is None else layout.ep if share.expert else layout.tp
                    count = formats[name].nbytes / dtype.itemsize if name in formats else named[name].numel()
                    held[named[name]] = count / parts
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
            return cls(
                layout,
                sum(p.numel() for p in named.values()),
                *(trainable, frozen, own_trainable, own_frozen, gathered),
                widths=sum(widths.values()) / spread,
                blocks=len(blocks),
                element=dtype.itemsize,
                master=2 if in_bf16 and eager and not sharded else 4,
                moments=moments,
                has_tower=model.vision is not None,
                sliced_widths=sliced / spread,
                is_eager=eager and bool(blocks),
                hidden=model.model.get_input_embeddings().get_parameter("weight").shape[1] / layout.cp,
                embedding=0 if embedding is None else embedding.numel(),
                decoded=max((named[name].numel() for name in formats), default=0),
            )

        return max(map(on, range(layout.pp)), key=lambda size: size.state)

    @property
    def bytes_trained(self) -> float:
        """The bytes for a master weight, its fp32 gradient and the optimizer's state."""
        return self.master + 4 + self.moments

    @property
    def state(self) -> float:
        """The bytes on a rank for weights, gradients and the optimizer's moments."""
        return self.bytes_trained * self.own_trainable + self.element * self.own_frozen

    def on_device(self, *, offload: bool) -> float:
        """Return the bytes on the device before any activations: the state and its working copies."""
        if (self.own_trainable, self.own_frozen) == (self.trainable, self.frozen) and not offload:
            copies = self.trainable if self.element < self.master else 0
            return self.state + self.element * (copies + self.decoded)
        working = self.element * (self.gathered + self.decoded) + (
            4 * self.trainable if self.layout.pp > 1 else self.element * self.gathered
        )
        return (0 if offload else self.state) + working

    def keeps_embedding_on_host(self, parallel: ParallelConfig, device: Device) -> bool:
        """Return whether the embedding is no parameter on the device. On a CPU it then stays in its file."""
        lean_cpu = device.traits.is_host and self.decoded > 0 and self.is_eager
        return self.embedding > 0 and (parallel.activation_checkpointing == "offload" or lean_cpu)

    def without_embedding(self) -> "Footprint":
        """Return what is left on the device once the embedding stays on the host."""
        own = self.own_frozen - self.embedding / self.layout.dp_shard
        frozen, gathered = self.frozen - self.embedding, self.gathered - self.embedding
        return replace(self, frozen=frozen, own_frozen=own, gathered=gathered, embedding=0)

    def per_token(self, recomputation: Recomputation, *, sliced: bool = False) -> float:
        """Return the bytes of activations for a token, without those of the one slice that is running.

        A recomputed block holds all of its own for a while.
        """
        widths = max(self.widths - self.sliced_widths * sliced, 1)
        if recomputation in ("none", "selective"):
            compiled = self.compiled and recomputation == "none" and not sliced
            saved = (
                widths * (_SAVED_IF_COMPILED if compiled else _SAVED[recomputation])
                + sliced * self.blocks * self.hidden
            )
        else:
            saved = self.widths * _SAVED[recomputation]
        one_block = 0 if recomputation == "none" else widths * _SAVED["none"] / max(self.blocks, 1)
        return self.element * (saved + one_block)

    def activations(self, recomputation: Recomputation, tokens: int, chunk: int) -> float:
        """Return the bytes of a micro-batch's activations, with MLPs in slices of `chunk` tokens, or 0."""
        if not 0 < chunk < tokens:
            return tokens * self.per_token(recomputation)
        one_slice = chunk * self.sliced_widths * self.element * _SAVED["none"] / self.blocks
        return tokens * self.per_token(recomputation, sliced=True) + one_slice

    def offloaded(self, tokens: int) -> float:
        """Return the bytes of the blocks' inputs that a micro-batch leaves on the host."""
        return tokens * self.hidden * self.blocks * self.element

    def parts(self, parallel: ParallelConfig, tokens: int, count: int, *, offload: bool) -> dict[str, float]:
        """Return the bytes at a step's peak by kind, for `count` micro-batches of at most `tokens`."""
        own = 0 if offload else self.own_trainable
        gradients, optimizer = 4 * own, self.moments * own
        weights = self.on_device(offload=offload) - gradients - optimizer
        if offload or (self.own_trainable, self.own_frozen) != (self.trainable, self.frozen):
            if self.layout.pp > 1:
                weights -= 4 * self.trainable
            elif not parallel.reshard_after_forward:
                weights += self.element * (self.trainable + self.frozen - self.gathered)
            if self.layout.pp > 1 or (parallel.reduce_once and count > 1):
                gradients += 4 * self.trainable
        return {
            "weights": weights,
            "gradients": gradients,
            "optimizer": optimizer,
            "activations": self.activations(
                parallel.activation_checkpointing, tokens, parallel.mlp_chunk_tokens
            ),
        }


def tower_bytes_of_a_step(model: ModelWithLoss, config: Config, *, has_algorithm: bool) -> int:
    """Return the bound on the tower's results that a rank keeps for a step. SFT asks for none twice."""
    if not (has_algorithm and model.vision and config.model.tower_cache_gb):
        return 0
    trains = any(one.requires_grad for one in model.model.get_encoder("image").parameters())
    return 0 if trains else _TOWER_BYTES_OF_A_STEP
