"""From a micro-batch's tensors to its loss sums."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_kernels import linear_forward
from hp_losses import TokenLoss, VocabShard, chunked_cross_entropy, multi_token_rows
from hp_mesh import Axis, MeshContext
from hp_models.adapters.lora import Adapter, Lora
from hp_models.architecture.build import decoder_blocks, name_of
from hp_models.architecture.families import VISION, Family
from hp_models.errors import ModelError
from hp_models.features.moe import RouterOutputs, Routers
from hp_models.features.mtp import MTPModules
from hp_models.features.vision import MediumInput, Vision
from hp_models.forward.attention import PACKED, Documents
from hp_models.forward.inputs import LossNormalizer, ModelInputs, Rows, document_paths, ids_ahead, to_device
from hp_models.fused.checks import check_model_kernels
from hp_models.fused.layers import fuse_layers
from hp_models.io.loader import PretrainedLoader
from hp_parallel import ContextCut, Plan, StageEnd, document_ranges, gradient_sum


@dataclass(frozen=True)
class ExecutionPath:
    """How a model is run. The defaults are the fast path; `probe` says which is exact for a model."""

    attention: str = PACKED  # else one of transformers' own, which needs one document in each call
    chunked_head: bool = True
    note: str | None = None  # why this is not the fast path
    unshared: str | None = None  # why documents cannot share rows

    @property
    def packed(self) -> bool:
        return self.attention == PACKED


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What is minimised beside the next token's cross-entropy."""

    mtp_depth: int = 0
    mtp_weight: float = 0.3
    moe_balance_weight: float = 0.0
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    @property
    def terms(self) -> list[str]:
        used = {
            "z_loss": self.z_loss,
            "mtp_loss": self.mtp_depth,
            "moe_balance_loss": self.moe_balance_weight,
        }
        return [name for name, setting in used.items() if setting]


class LossMode(NamedTuple):
    """The settings of `ModelWithLoss.loss_mode`."""

    temperature: float = 1.0
    plain: bool = False


class LossOutput(NamedTuple):
    """`per_row` and `terms` are detached, and add up over all ranks to the step's."""

    total: Tensor  # to call backward on
    per_row: Tensor  # [targets] cross-entropy before weighting; 0 where another rank reports it
    terms: dict[str, Tensor]  # what else is in `total`


class ModelWithLoss(nn.Module):
    """`model` must have been built with `method.attention`. It gains the adapter and prediction modules."""

    def __init__(
        self,
        model: PreTrainedModel,
        method: ExecutionPath,
        objective: Objective | None = None,
        lora: Lora | None = None,
    ) -> None:
        super().__init__()
        self.model, self.method, self.family = model, method, Family.of(model.config)
        self.objective = objective = objective or Objective()
        head = model.get_output_embeddings()
        if method.chunked_head and type(head) is not nn.Linear:
            raise NotImplementedError("the output head is not one linear layer")
        if objective.mtp_depth and not method.chunked_head:
            raise ModelError(
                f"multi-token prediction needs a plain output head: {method.note}.\nSet model.mtp_depth=0."
            )
        self.head_name, layers = name_of(model, head), decoder_blocks(model)
        self.layer_names = list(layers)
        embedding = model.get_input_embeddings().weight
        self._embedding_name = next(name for name, p in model.named_parameters() if p is embedding)
        self.mode = LossMode()
        self.routers = Routers(model, for_balance=objective.moe_balance_weight > 0)
        self.vision = Vision(model, self.layer_names) if model.config.model_type in VISION else None
        self.predictors = MTPModules(model, self.layer_names, objective.mtp_depth)
        self.adapter = Adapter(model, lora, self.layer_names, self.routers.names) if lora else None
        self.predictors.attach(model)
        # The units to shard and to recompute.
        self.blocks = [*layers.values(), *self.predictors.blocks]
        self.on_routing: Callable[[ModelInputs, RouterOutputs], None] | None = None
        self._lean = False

    @property
    def embedding_name(self) -> str:
        """The name of the input embedding's weight in `model.named_parameters()`."""
        return self._embedding_name

    @contextmanager
    def loss_mode(self, *, temperature: float = 1.0, plain: bool = False) -> Iterator[None]:
        """Change the loss that `prepare` and `forward` compute inside the block. `mode` holds the settings.

        `temperature` divides the final logits, after the family's own scale and soft cap. With `plain`, the
        loss is exactly sum(weights * cross-entropy) / totals.weight, for weights of any sign: label
        smoothing, z-loss, multi-token prediction and the balance loss are all off.
        """
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite; got {temperature}")
        previous, self.mode = self.mode, LossMode(float(temperature), plain)
        try:
            yield
        finally:
            self.mode = previous

    @property
    def alone_above(self) -> int | None:
        """A longer document must have a micro-batch to itself."""
        return self.family.rope_changes_above if self.method.packed else 0

    @property
    def unshared(self) -> str | None:
        """Why computing a common prefix once would change the result, if it would."""
        tower = vars(self.model.config.vision_config) if self.vision else {}
        reasons = {
            "the model runs one document at a time": not self.method.packed,
            str(self.method.unshared): self.method.unshared,
            "the model skips layers at random": self.family.drops_layers,
            "the vision tower has dropout": any("drop" in key and value for key, value in tower.items()),
            "lora.dropout draws a mask for each copy": self.adapter and self.adapter.lora.dropout,
            "model.mtp_depth feeds each row the tokens after it": self.objective.mtp_depth,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def check_kernels(
        self, device: torch.device, dtype: torch.dtype, *, mesh: MeshContext | None = None
    ) -> None:
        """Try each kernel that this model will use, and turn off, with a warning, those that fail.

        With `mesh`, every rank calls it before the model is laid out, and all take the same decisions.
        """
        check_model_kernels(
            self.model, device, dtype, mesh, packed=self.method.packed, chunked_head=self.method.chunked_head
        )

    def make_lean(self, *, adapters: bool = True, linear: bool = True) -> None:
        """Call before it is laid out, for eager work on a CPU. `adapters` and `linear` take in those layers.

        Gradients then go straight to `hp_parallel.gradient_sum` where there is one, the head's already in
        the forward. So during a step, call `backward` on each total, once and unscaled, and never `grad`.
        """
        tower = map(self.model.get_submodule, self.vision.parts if self.vision else ())
        fuse_layers(
            [*self.blocks, self.model.get_input_embeddings(), *tower], adapters=adapters, linear=linear
        )
        self._lean = True

    def load(
        self,
        start: PretrainedLoader,
        assign: Callable[[str, Tensor], None],
        *,
        seed: int,
        wanted: Callable[[str], bool],
    ) -> None:
        """Give each wanted parameter its first value, whole, and fill the buffers."""
        name_here = self.adapter.name_in_model if self.adapter else str
        skip = [name for name in start.names if not wanted(name_here(name))]
        start.load(lambda name, value: assign(name_here(name), value), skip=skip, buffers_of=self.model)
        for name, value in self.new_weights(seed):
            if wanted(name):
                assign(name, value)

    def new_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """First values of what the source lacks, from the seed and their names."""
        yield from self.predictors.first_weights(seed)
        yield from self.adapter.first_weights(seed) if self.adapter else ()

    def prepare(
        self,
        input_ids: Tensor,
        positions: Tensor,
        bounds: Tensor,
        loss_positions: Tensor,
        targets: Tensor,
        weights: Tensor,
        *,
        shared: Tensor | None = None,
        documents: int | None = None,
        media: Sequence[MediumInput] = (),
        totals: LossNormalizer | None = None,
        mesh: MeshContext | None = None,
        plan: Plan | None = None,
    ) -> ModelInputs:
        """Whole and on the host: `input_ids`, `positions` [tokens]; `bounds` [n + 1]; others [targets].

        A document takes its first `shared` [n] tokens from the one before it. Those after the first
        `documents` are filler. Without `totals`, the loss is the weighted sum of plain cross-entropy,
        as for evaluation.
        """
        cp, tp, device = (mesh.cp, mesh.tp, mesh.device) if mesh else (Axis(), Axis(), input_ids.device)
        plan, documents = plan or Plan(), len(bounds) - 1 if documents is None else documents
        # Filler at the end of a call cannot reach the document before it.
        if not self.method.packed and (documents > 1 or cp.size > 1):
            raise ValueError(f"{self.method.attention} attention takes one whole document at a time")
        shared = torch.zeros_like(bounds[1:]) if shared is None else shared
        if shared.any() and self.unshared:
            raise ValueError(f"documents cannot share rows, since {self.unshared}")
        paths = document_paths(bounds, shared)
        cut, shard = ContextCut(bounds, cp), None
        if plan.styles.get(self.head_name) == "vocab":
            assert tp.group is not None
            shard = VocabShard(tp.group, tp.share(self.family.vocab_size).start, self.family.vocab_size)

        sent = partial(to_device, device=device)
        scales, each = [1 / totals.weight if totals else 1.0], 0.0
        learning = totals is not None and not self.mode.plain
        if totals and learning:
            if len(totals.mtp_scales) != self.objective.mtp_depth:
                raise ValueError(
                    f"totals has {len(totals.mtp_scales)} scales for {self.objective.mtp_depth} depths"
                )
            scales += [self.objective.mtp_weight * scale for scale in totals.mtp_scales]
            copies = 1 if plan.sequence_parallel else tp.size
            each = self.objective.moe_balance_weight / (totals.documents * copies)
        rows, computed = [], []
        for depth, scale in enumerate(scales):
            kept, places = multi_token_rows(positions, loss_positions, depth)
            held, own_rows = cut.rows(places)
            # With the whole head on each TP rank, they share the rows instead.
            kept, own_rows = (
                t if shard else t.tensor_split(tp.size)[tp.rank] for t in (kept[held], own_rows)
            )
            rows.append(Rows(sent(own_rows), sent(targets[kept]), sent(weights[kept] * scale)))
            computed.append(kept)
        routed = cut.tokens.chunk(tp.size)[tp.rank] if plan.sequence_parallel else cut.tokens
        chunk, placed, two_way = self.family.attention_chunk, None, []
        if media and not (self.vision and self.method.packed):
            raise ValueError("this model takes no media")
        if self.vision:
            slots = self.vision.places(input_ids, bounds, media)
            placed = self.vision.place(media, slots, cut, tp, sent, alone=mesh is None or mesh.size == 1)
            positions = self.vision.positions(self.model, input_ids, positions, paths, media, slots)
            two_way = self.vision.two_way(slots)
        ranges = [
            cut.ranges(document_ranges(bounds, shared=shared, chunk=size, two_way=two_way))
            for size in dict.fromkeys((None, chunk))
        ]
        return ModelInputs(
            whole_ids=input_ids,
            paths=paths,
            input_ids=[sent(ids_ahead(input_ids, depth)[cut.tokens]) for depth in range(len(scales))],
            positions=sent(positions[..., cut.tokens]),
            media=placed,
            documents=Documents(ranges[0], ranges[-1], cut),
            rows=rows,
            computed=sent(computed[0]),
            target_count=len(targets),
            shard=shard,
            routed=self.routers.routed(
                paths, routed, documents, each, (cp, tp) if plan.sequence_parallel else (cp,), sent
            ),
            learning=learning,
        )

    def forward(self, inputs: ModelInputs) -> LossOutput:
        learning = inputs.learning and not self.mode.plain
        balanced = learning and self.objective.moe_balance_weight > 0
        with ExitStack() as hooks:
            seen = self.routers.watch(hooks) if balanced or self.on_routing else RouterOutputs()
            last_call = self.predictors.watch(self.model, hooks)
            if self.adapter:
                self.adapter.add_token_rows(self.model, hooks)
            if self.vision and inputs.media:
                self.vision.inject(self.model, inputs.media, inputs.input_ids[0].shape[0], hooks)
            try:
                hidden, logits = self._run(inputs)
            except StageEnd as end:
                end.loss = self.routers.balance(seen, inputs.routed) if balanced else None
                raise
            finally:
                if self.on_routing:
                    self.on_routing(inputs, seen)
            depths = self.predictors.run(
                self.model, hidden, inputs.input_ids[1:] if learning else [], last_call
            )
        smoothing, z_loss = (self.objective.label_smoothing, self.objective.z_loss) if learning else (0, 0)
        main = self._head(hidden, logits, inputs.rows[0], inputs.shard, smoothing, z_loss)
        total, terms = main.total, {"z_loss": main.z_term}
        if depths:
            sums = (
                self._head(h, None, rows, inputs.shard).total
                for h, rows in zip(depths, inputs.rows[1:], strict=True)
            )
            ahead = torch.stack(list(sums)).sum()
            total, terms["mtp_loss"] = total + ahead, ahead.detach()
        # Each rank of a cut head has the whole loss, and the first reports it.
        reports = inputs.shard is None or inputs.shard.start == 0
        terms = {name: value * reports for name, value in terms.items()}
        if balanced and (balance := self.routers.balance(seen, inputs.routed)) is not None:
            total, terms["moe_balance_loss"] = total + balance, balance.detach()
        per_row = main.per_row.new_zeros(inputs.target_count).index_copy(
            0, inputs.computed, main.per_row * reports
        )
        return LossOutput(total, per_row, terms)

    def _run(self, inputs: ModelInputs) -> tuple[Tensor, Tensor | None]:
        """What reaches the head [1, tokens, width], and the logits if the model has to make them itself."""
        arguments: dict[str, Any] = {"input_ids": inputs.input_ids[0][None], "use_cache": False}
        if self.method.packed:
            # Without a mask, transformers would read the positions back to look for documents.
            mask = torch.ones_like(inputs.input_ids[0], dtype=torch.bool)[None]
            arguments |= {
                "position_ids": inputs.positions.unsqueeze(-2),
                "attention_mask": mask,
                "hp_documents": inputs.documents,
            }
        if not self.method.chunked_head:
            logits = self.model(**arguments).logits
            return logits, logits
        reached: list[Tensor] = []

        def divert(_: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            # Whatever the family does before its head has been done; the head itself gets no rows.
            reached.append(given[0])
            return given[0][..., :0, :]

        with self.model.get_submodule(self.head_name).register_forward_pre_hook(divert):
            self.model(**arguments)
        (hidden,) = reached
        return hidden, None

    def _head(
        self,
        hidden: Tensor,
        logits: Tensor | None,
        rows: Rows,
        shard: VocabShard | None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
    ) -> TokenLoss:
        temperature, softcap = self.mode.temperature, self.family.logit_softcap
        if logits is not None:
            logits = logits[0, rows.rows].float()
            if temperature != 1:
                logits = logits / temperature
            losses = F.cross_entropy(logits, rows.targets, reduction="none", label_smoothing=label_smoothing)
            z_term = (
                z_loss * logits.logsumexp(-1).square().dot(rows.weights) if z_loss else losses.new_zeros(())
            )
            return TokenLoss(losses.dot(rows.weights) + z_term, losses.detach(), z_term.detach())
        head: Any = self.model.get_submodule(self.head_name)
        hidden = hidden.squeeze(0).index_select(0, rows.rows)
        total = gradient_sum(head.weight) if self._lean and torch.is_grad_enabled() else None
        return chunked_cross_entropy(
            hidden,
            head.weight,
            rows.targets,
            rows.weights,
            bias=head.bias,
            added=self.adapter.token_logits(self.model, hidden) if self.adapter else None,
            scale=self.family.logit_scale / temperature,
            softcap=softcap / temperature if softcap else None,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
            shard=shard,
            head_gradient=total() if total else None,
            linear=linear_forward if self._lean else None,
        )
