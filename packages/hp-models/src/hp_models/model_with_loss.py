"""`ModelWithLoss`, which joins this package's parts into one module from a micro-batch to its loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hp_mesh import Axis, MeshContext, to_device
from hp_models.adapters.lora import Adapter
from hp_models.adapters.settings import Lora
from hp_models.architecture.families import VISION, Family
from hp_models.architecture.modules import SCORE_WEIGHT, decoder_blocks, name_of
from hp_models.architecture.random_init import preserved_rng
from hp_models.errors import ModelError
from hp_models.features.moe import RouterOutputs, Routers
from hp_models.features.mtp import MTPModules
from hp_models.features.score import ScoreHead, is_classifier, record_last_hidden
from hp_models.features.stateful import StatefulLayers, known_to_be_ones, packed_documents
from hp_models.features.vision import MediumInput, Vision
from hp_models.forward.attention import take_over_query_scaling
from hp_models.forward.execution_path import Capabilities, ExecutionPath
from hp_models.forward.head import OutputHead
from hp_models.forward.inputs import ModelInputs
from hp_models.forward.objective import LossMode, LossNormalizer, LossOutput, Objective
from hp_models.forward.prepare import InputSharder, MicroBatch
from hp_models.fused.checks import check_model_kernels
from hp_models.fused.last_mlp import narrow_last_mlp
from hp_models.fused.layers import fuse_layers, shorten_adapters
from hp_models.io.loader import PretrainedLoader
from hp_models.memory.frozen import FrozenWeights
from hp_models.memory.slices import tokenwise_mlps, tokenwise_norms
from hp_parallel import Plan, StageEnd

_PLAIN = Objective()


class ModelWithLoss(nn.Module):
    """A transformers model with its loss: `prepare` shards a micro-batch, and `forward` returns its loss.

    `model` must have been built with `path.attention`. It gains the adapter and the MTP modules. To train
    it on a mesh, call `check_kernels` and `fuse`, then `hp_parallel.distribute`, and then `load`.

    Attributes:
        blocks: The modules that are sharded and recomputed as units.
        embedding_name: The name of the input embedding's weight in `model.named_parameters()`.
        frozen: How the frozen weights are held: which are quantized, and whether one stays on the host.
        mlps: The MLPs and stacked experts that are known to treat each token alone.
        mode: The current settings of `loss_mode`, as a hashable pair of `temperature` and `plain`.
        on_routing: If set, each forward calls it with its inputs and what the routers chose.
        score: With `scores`, a reward model's head. Minus the score of the token before a target then takes
            the place of the target's cross-entropy.
        target_share: The share of the tokens that is expected to have a target, and so to reach the head.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        path: ExecutionPath,
        objective: Objective | None = None,
        lora: Lora | None = None,
        *,
        scores: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.path, self.family = model, path, Family.of(model.config)
        self.objective = objective = objective or Objective()
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings().weight
        if path.chunked_head and type(head) is not nn.Linear:
            raise NotImplementedError("the output head is not one linear layer")
        if objective.mtp_depth and not path.chunked_head:
            raise ModelError(
                f"multi-token prediction needs a plain output head: {path.note}.\nSet model.mtp_depth=0."
            )
        self.head_name, layers = name_of(model, head), decoder_blocks(model)
        self.layer_names = list(layers)
        self.embedding_name = next(name for name, p in model.named_parameters() if p is embedding)
        self.vision = Vision(model, self.layer_names) if model.config.model_type in VISION else None
        with preserved_rng(model.device):
            self.routers = Routers(model, for_balance=objective.moe_balance_weight > 0)
            self.predictors = MTPModules(model, self.layer_names, objective.mtp_depth)
            self.score = ScoreHead(model) if scores else None
            routed = self.routers.names
            self.adapter = Adapter(model, lora, self.layer_names, routed, scores=scores) if lora else None
        # peft would have frozen the MTP modules, had they been attached before it came.
        self.predictors.attach(model)
        if self.score:
            self.score.attach(model)
        self._head = OutputHead(model, self.head_name, self.family, self.adapter, path.chunked_head)
        self.blocks = [*layers.values(), *self.predictors.blocks]
        self.stateful = StatefulLayers(model.get_decoder(), self.blocks, packed=path.packed)
        self._scales_queries = path.packed and take_over_query_scaling(model)
        routers, plain_lookup = self.routers.names.values(), not (self.vision or self.family.per_layer_inputs)
        self.frozen = FrozenWeights(model, self.adapter, self.layer_names, routers, plain_lookup=plain_lookup)
        self.mlps = tokenwise_mlps(self.blocks)
        self._narrows = False
        self.mode, self.target_share = LossMode(), 1.0
        self.on_routing: Callable[[ModelInputs, RouterOutputs], None] | None = None

    @property
    def head_parameters(self) -> dict[str, str]:
        """The names of the head's `weight` and any `bias` or `token_rows`, before the model is laid out."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        head = self.model.get_submodule(self.head_name).named_parameters(recurse=False)
        rows = self.adapter.head_rows if self.adapter else None
        return {kind: names[p] for kind, p in head} | ({"token_rows": rows} if rows else {})

    @property
    def capabilities(self) -> Capabilities:
        """What this model can do exactly."""
        packed = self.path.packed
        # Other layers may loop over tokens, or hand tensors on by a side effect.
        compilation = packed and not (self.stateful or self.family.shares_kv)
        more_inputs = (
            self.vision or self.routers.names or self.objective.mtp_depth or self.family.attention_chunk
        )
        return Capabilities(
            context_parallel=packed and not self.stateful,
            compilation=compilation,
            chunked_head=self.path.chunked_head,
            replay=compilation and not (more_inputs or self.alone_above or self.score),
        )

    @property
    def alone_above(self) -> int | None:
        """The length above which a document needs a micro-batch to itself, or None if there is none."""
        return self.family.rope_changes_above if self.path.packed else 0

    @property
    def takes_media(self) -> bool:
        return self.vision is not None and (self.path.packed or not self.vision.needs_packing)

    @property
    def unshared(self) -> str | None:
        """Why computing a common prefix only once would change the result, or None if it would not."""
        if not self.path.packed:
            return "the model runs one document at a time"
        if self.path.unshared:
            return self.path.unshared
        if self.family.drops_layers:
            return "the model skips layers at random"
        if self.vision and self.vision.has_dropout:
            return "the vision tower has dropout"
        if self.adapter and self.adapter.lora.dropout:
            return "lora.dropout draws a mask for each copy"
        if self.objective.mtp_depth:
            return "model.mtp_depth feeds each position the tokens after it"
        return None

    @property
    def sliceable(self) -> list[nn.Module]:
        """The modules that may run on slices of the sequence: the `mlps`, and the blocks' norms."""
        return [*self.mlps, *tokenwise_norms(self.blocks)]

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

    def check_kernels(
        self, device: torch.device, dtype: torch.dtype, *, mesh: MeshContext | None = None
    ) -> None:
        """Try each kernel that this model will use, and turn off, with a warning, those that fail.

        With `mesh`, every rank calls it before the model is laid out, and all take the same decisions.
        """
        check_model_kernels(
            self.model, device, dtype, mesh, packed=self.path.packed, chunked_head=self.path.chunked_head
        )

    def fuse(self, *, adapters: bool = True, linear: bool = True, head: bool = False) -> None:
        """Put the CPU's fused layers into the model. Call this before the model is laid out.

        `adapters` and `linear` say whether LoRA's layers and the linear layers are fused too, and `head`
        whether the head's own forward is, which only generation runs.

        Gradients then go straight to `hp_kernels.gradient_sum` where there is one, the head's already in
        the forward. So during a step, call `backward` on each total, once and unscaled, and never `grad`.
        """
        tower = map(self.model.get_submodule, self.vision.parts if self.vision else ())
        roots = [*self.blocks, self.model.get_input_embeddings(), *tower]
        roots += [self.model.get_submodule(self.head_name)] if head else []
        fuse_layers(roots, adapters=adapters, linear=linear)
        self._head.fused = True

    def narrow_last_layer(self) -> None:
        """Compute the last MLP only where there is a target. Call it before `distribute`, without TP."""
        is_plain = self.path.ends_on_last_layer and self.path.chunked_head
        self._narrows = is_plain and not (self.stateful or self.unshared)
        if self._narrows:
            narrow_last_mlp(self.blocks[-1], self.mlps)

    def fuse_for_accelerator(self, *, adapters: bool, in_place: bool) -> None:
        """Do what `fuse` does for the head, and shorten LoRA's formula. A compiler fuses the rest."""
        shorten_adapters(self.blocks if adapters else (), in_place=in_place)
        self._head.fused = True

    def load(
        self,
        start: PretrainedLoader,
        assign: Callable[[str, Tensor], None],
        *,
        seed: int,
        wanted: Callable[[str], bool],
        lazily: bool = False,
    ) -> None:
        """Call `assign(name, full tensor)` with each wanted parameter's initial value, and fill buffers.

        `lazily` is as in `PretrainedLoader.load`.
        """
        if is_classifier(start.source.config):
            if not self.score:  # With tied embeddings no weight would be missing.
                raise ModelError(
                    f"{start.source.name} is a sequence classifier, which writes no text.\n"
                    "Name a language model, or go on training a reward model with method=reward."
                )
            self.score.start = start.unused_value(SCORE_WEIGHT).float()
        self.frozen.load(start, assign, wanted, lazily=lazily)
        for name, value in self.new_weights(seed):
            if wanted(name):
                assign(name, value)

    def new_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Yield the initial weights that the source lacks. Random ones follow from the seed and names."""
        yield from self.predictors.initial_weights(seed)
        yield from self.score.initial_weights() if self.score else ()
        if self.adapter:
            yield from self.adapter.initial_weights(seed)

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
        """Return this rank's shard of a micro-batch. Every tensor is given whole, and on the host.

        Args:
            input_ids: The packed documents' token ids, [tokens].
            positions: Each token's position in its document, [tokens].
            bounds: The documents' cumulative lengths (`cu_seqlens`), [n + 1].
            loss_positions: The index of the token that predicts each target, [targets].
            targets: The token ids to predict, [targets].
            weights: Each target's weight in the loss, [targets].
            shared: The length of the prefix that each document takes from the one before it, [n].
            documents: The number of real documents. Any after them are padding.
            media: The images and videos, in the order of their tokens.
            totals: The step's normalizer. Without it, the loss is the weighted sum of plain cross-entropy.
            mesh: The mesh that the model was distributed over.
            plan: The plan that it was distributed by.
        """
        documents = len(bounds) - 1 if documents is None else documents
        shared = torch.zeros_like(bounds[1:]) if shared is None else shared
        parts = self.model, self.family, self.objective, self.routers, self.vision
        sharder = InputSharder(
            *parts,
            cp=mesh.cp if mesh else Axis(),
            tp=mesh.tp if mesh else Axis(),
            to_device=partial(to_device, device=mesh.device if mesh else input_ids.device),
            sequence_parallel=plan is not None and plan.sequence_parallel,
            vocab_parallel=plan is not None and plan.styles.get(self.head_name) == "vocab",
            single_rank=mesh is None or mesh.size == 1,
        )
        # Padding is allowed, since at the end of a call it cannot reach the document before it.
        if not self.path.packed and (documents > 1 or sharder.cp.size > 1):
            raise ValueError(f"{self.path.attention} attention takes one whole document at a time")
        if self.stateful and (sharder.cp.size > 1 or sharder.sequence_parallel):
            raise ValueError("stateful layers take all of a document's tokens on one rank")
        if shared.any() and self.unshared:
            raise ValueError(f"documents cannot share a prefix, since {self.unshared}")
        if media and not self.takes_media:
            raise ValueError("this model takes no media")
        batch = MicroBatch(
            input_ids, positions, bounds, loss_positions, targets, weights, shared, documents, media
        )
        inputs = sharder.shard(batch, totals, plain=self.mode.plain)
        if not self._narrows:
            return inputs
        _, rows = inputs.documents.cut.rows(loss_positions)
        return replace(inputs, documents=replace(inputs.documents, predicting=rows.unique()))

    def forward(self, inputs: ModelInputs) -> LossOutput:
        """Return the micro-batch's loss. A pipeline stage that does not hold the head raises `StageEnd`."""
        objective = self.objective if inputs.learning and not self.mode.plain else _PLAIN
        balanced = objective.moe_balance_weight > 0
        if self._scales_queries:
            inputs = replace(inputs, documents=replace(inputs.documents, positions=inputs.positions))
        with ExitStack() as hooks:
            hooks.enter_context(packed_documents(inputs.documents.whole))
            self.frozen.expect_ids(inputs.input_ids, inputs.host_ids, hooks)
            routing = self.routers.record(hooks) if balanced or self.on_routing else RouterOutputs()
            last_layer_calls = self.predictors.record_last_layer_call(self.model, hooks)
            last_hidden = record_last_hidden(self.model, hooks) if self.score else []
            if self.adapter:
                self.adapter.add_token_rows(self.model, hooks)
            if self.vision and inputs.media:
                self.vision.inject(self.model, inputs.media, inputs.input_ids[0].shape[0], hooks)
            try:
                output = self._run_decoder(inputs)
            except StageEnd as end:
                end.loss = self.routers.balance_loss(routing, inputs.routed) if balanced else None
                raise
            finally:
                if self.on_routing:
                    self.on_routing(inputs, routing)
            future_ids = inputs.input_ids[1 : 1 + objective.mtp_depth]
            mtp_outputs = self.predictors.run(self.model, output, future_ids, last_layer_calls)
        if self.score:
            return self._head.scores(last_hidden[-1], inputs)
        loss = self._head.loss(output, mtp_outputs, inputs, objective, self.mode.temperature)
        if balanced and (balance := self.routers.balance_loss(routing, inputs.routed)) is not None:
            terms = loss.terms | {"moe_balance_loss": balance.detach()}
            return LossOutput(loss.total + balance, loss.per_row, terms)
        return loss

    def _run_decoder(self, inputs: ModelInputs) -> Tensor:
        """Return the head's input, [1, local tokens, width], or without a chunked head the logits."""
        arguments: dict[str, Any] = {"input_ids": inputs.input_ids[0][None], "use_cache": False}
        if self.path.packed:
            # Without a mask, transformers would read the positions back from the device to find documents.
            mask = torch.ones_like(inputs.input_ids[0], dtype=torch.bool)[None]
            arguments["attention_mask"] = known_to_be_ones(mask) if self.stateful else mask
            arguments["hp_documents"] = inputs.documents
        if self.path.packed or inputs.positions.ndim > 1:
            arguments["position_ids"] = inputs.positions.unsqueeze(-2)
        if not self.path.chunked_head:
            logits: Tensor = self.model(**arguments).logits
            return logits
        captured: list[Tensor] = []

        def capture(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            # Whatever the family does before its head has been done. The head itself gets no tokens.
            captured.append(args[0])
            return args[0][..., :0, :]

        with self.model.get_submodule(self.head_name).register_forward_pre_hook(capture):
            self.model(**arguments)
        (hidden,) = captured
        return hidden
