"""Engines lay a model out over the mesh, and run a rank's micro-batches through it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from hp_data import Batch, Packing
from hp_mesh import MeshContext, traits_of
from hp_models import LossNormalizer, LossOutput, MediumInput, ModelInputs, ModelWithLoss
from hp_parallel import ParallelConfig, Pipeline, Plan, Weights, distribute
from hp_profiler import section
from hp_trainer.config.schema import Config
from hp_trainer.trainer.batch import BatchWithTask
from hp_trainer.trainer.sharing import min_shared


@dataclass(frozen=True)
class EngineOutput:
    """This rank's share of the losses, on the device. The shares of all ranks add up to the whole."""

    per_row: list[torch.Tensor] = field(default_factory=list)  # each micro-batch's cross-entropies [targets]
    terms: dict[str, torch.Tensor] = field(default_factory=dict)  # the further terms of the loss
    ended: float = 0.0  # by perf_counter, before the gradients' last reduction


class Engine(Protocol):
    """What the Trainer needs of an engine. An app may bring its own."""

    weights: Weights
    needs: Packing  # what it asks of the packer, less the limits on size

    def forward_backward(self, batches: Sequence[Batch], totals: LossNormalizer) -> EngineOutput:
        """Add the gradient of all ranks' loss to the gradients in `weights`."""

    def evaluate(self, batches: Sequence[Batch]) -> EngineOutput:
        """Compute each target's cross-entropy, without gradients or dropout."""


EngineFactory = Callable[[ModelWithLoss, Plan, MeshContext, ParallelConfig, Config], Engine]


def default_engine(
    model: ModelWithLoss, plan: Plan, mesh: MeshContext, parallel: ParallelConfig, config: Config
) -> Engine:
    return (PipelineEngine if plan.stages else EagerEngine)(model, plan, mesh, parallel, config)


class EagerEngine:
    """It runs one micro-batch after the other. With `shard`, data parallelism is the subclass's job."""

    def __init__(
        self,
        model: ModelWithLoss,
        plan: Plan,
        mesh: MeshContext,
        parallel: ParallelConfig,
        config: Config,
        shard: Callable[[], object] | None = None,
    ) -> None:
        self._model, self._plan, self._mesh = model, plan, mesh
        self._empty_cache = config.training.empty_cache_before_backward
        model.check_kernels(mesh.device, parallel.compute_dtype, mesh=mesh)
        if not model.capabilities.compilation:
            parallel = replace(parallel, compile_blocks=False)
        # Selective recomputation keeps the products that adapters would add to in place.
        in_place = parallel.activation_checkpointing != "selective"
        if shard is None and (not mesh.traits.is_host or parallel.compile_blocks):
            model.fuse_for_accelerator(adapters=mesh.tp.size == 1, in_place=in_place)
        elif mesh.traits.is_host and parallel.fuse_on_cpu:
            model.fuse(
                adapters=mesh.tp.size == 1 and in_place,
                # The zero-bubble schedule has its own backward for linear layers.
                linear=not (plan.stages and plan.schedule == "zero_bubble"),
            )
            if mesh.tp.size == 1:
                model.narrow_last_layer()
        self.weights = distribute(
            model,
            model.blocks,
            mesh,
            parallel,
            plan=plan,
            names_from=model.model,
            shard=shard,
            tokenwise=model.sliceable,
        )
        self._token_parts = mesh.cp.size * (mesh.tp.size if plan.sequence_parallel else 1)
        self.needs = Packing(
            alone_above=model.alone_above,
            equal_counts=self.weights.in_lockstep,
            length_multiple=self._token_parts,
            min_shared=min_shared(config, model),
        )

    @property
    def can_be_replayed(self) -> bool:
        """Whether `learn_from` does all of a micro-batch's work, which a subclass has to say itself."""
        return type(self) is EagerEngine and self.weights.sums is not None

    def forward_backward(self, batches: Sequence[Batch], totals: LossNormalizer) -> EngineOutput:
        output = replace(self._run(batches, totals), ended=time.perf_counter())
        self.weights.finish_gradients()
        return output

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> EngineOutput:
        with without_dropout(self._model):
            return self._run(batches, None)

    def _run(self, batches: Sequence[Batch], totals: LossNormalizer | None) -> EngineOutput:
        output = self._zeros([len(batch.targets) for batch in batches])
        for index, batch in enumerate(batches):
            if totals:
                self.weights.before_micro_batch(last=index == len(batches) - 1)
            self._micro_batch(batch, totals, index, output)
        return output

    def learn_from(self, inputs: ModelInputs) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Run one micro-batch's forward and backward, and return its cross-entropies and further terms."""
        output = self._zeros([inputs.target_count])
        self._pass(inputs, 0, output, learns=True)
        return output.per_row[0], output.terms

    def _micro_batch(
        self, batch: Batch, totals: LossNormalizer | None, index: int, output: EngineOutput
    ) -> None:
        with section("forward"):
            inputs = self.inputs(batch, totals)
        self._pass(inputs, index, output, learns=totals is not None)

    def _pass(self, inputs: ModelInputs, index: int, output: EngineOutput, *, learns: bool) -> None:
        with section("forward"):
            total = self._take(self._model(inputs), index, output)
        if learns:
            with section("backward"):
                total.backward()

    def _zeros(self, targets: Sequence[int]) -> EngineOutput:
        device = self._mesh.device
        terms = {name: torch.zeros((), device=device) for name in self._model.objective.terms}
        return EngineOutput([torch.zeros(count, device=device) for count in targets], terms)

    def inputs(self, batch: Batch, totals: LossNormalizer | None) -> ModelInputs:
        """Return this rank's shard of a micro-batch, on the device."""
        tensors = (
            batch.input_ids,
            batch.positions,
            batch.bounds,
            batch.loss_positions,
            batch.targets,
            batch.weights,
        )
        loaded = zip(batch.media, batch.pixels, strict=True)
        media = [MediumInput(document, one.slots, pixels, one.content) for (document, one), pixels in loaded]
        inputs = self._model.prepare(
            *tensors,
            shared=batch.shared,
            documents=batch.documents,
            media=media,
            totals=totals,
            mesh=self._mesh,
            plan=self._plan,
        )
        return replace(inputs, task=batch.task) if isinstance(batch, BatchWithTask) else inputs

    def _take(self, losses: LossOutput, index: int, output: EngineOutput) -> torch.Tensor:
        """Record a micro-batch's losses in `output`, and return the tensor to call backward on."""
        output.per_row[index] = losses.per_row
        for name in {*output.terms, "divergence"} & losses.terms.keys():
            output.terms[name] = output.terms.get(name, 0) + losses.terms[name]
        if self._empty_cache:
            empty_cache(self._mesh.device)
        return losses.total


class PipelineEngine(EagerEngine):
    """It hands all micro-batches to a pipeline schedule, in which each stage works on another."""

    def __init__(
        self, model: ModelWithLoss, plan: Plan, mesh: MeshContext, parallel: ParallelConfig, config: Config
    ) -> None:
        super().__init__(model, plan, mesh, parallel, config)
        self._pipeline = Pipeline(model, model.blocks, self.weights, plan, mesh, names_from=model.model)
        self._width = model.model.config.get_text_config(decoder=True).hidden_size
        self._dtype = parallel.compute_dtype
        self.needs = replace(
            self.needs,
            min_count=mesh.pp.size,
            count_multiple=self._pipeline.count_multiple,
            equal_lengths=True,
            idle_batches=(mesh.pp.size - 1) * mesh.pp.size / len(plan.stages),
            batch_cost=mesh.traits.busy_tokens // 4 * self._token_parts,
        )

    def _run(self, batches: Sequence[Batch], totals: LossNormalizer | None) -> EngineOutput:
        output = self._zeros([len(batch.targets) for batch in batches])
        inputs = [self.inputs(batch, totals) for batch in batches]

        def run(index: int) -> torch.Tensor:
            with section("forward"):
                result = self._model(inputs[index])
            return result if isinstance(result, torch.Tensor) else self._take(result, index, output)

        tokens = len(batches[0].input_ids) // self._token_parts
        hidden = torch.empty(1, tokens, self._width, dtype=self._dtype, device="meta")
        with section("forward and backward"):
            balance = self._pipeline.step(run, len(batches), hidden)
        if "moe_balance_loss" in output.terms:
            output.terms["moe_balance_loss"] += balance
        return output


@contextmanager
def without_dropout(model: torch.nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for a while."""
    training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(training)


@contextmanager
def in_mode(model: ModelWithLoss, temperature: float, plain: bool, training: bool) -> Iterator[None]:
    """Put a model in a loss mode, and in training or evaluation mode, for a while."""
    with without_dropout(model), model.loss_mode(temperature=temperature, plain=plain):
        model.train(training)
        yield


def empty_cache(device: torch.device) -> None:
    if not traits_of(device).is_host:
        torch.get_device_module(device).empty_cache()
