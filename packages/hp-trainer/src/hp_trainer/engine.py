"""What runs a step's micro-batches through the model."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from hp_data import Batch, Packing
from hp_mesh import MeshContext
from hp_models import Inputs, Losses, MediumInput, Stage, Totals
from hp_parallel import ParallelConfig, Pipeline, Plan, Weights, distribute
from hp_profiler import section
from hp_trainer.app import App
from hp_trainer.config.schema import Config
from hp_trainer.sharing import min_shared


@dataclass(frozen=True)
class Reported:
    """This rank's share of a step's losses, on the device. The ranks' shares add up."""

    per_row: list[torch.Tensor] = field(default_factory=list)  # for each batch [targets], unweighted
    terms: dict[str, torch.Tensor] = field(default_factory=dict)  # what else is in the total
    ended: float = 0.0  # by perf_counter, before the gradients' last reduction


class Engine(Protocol):
    weights: Weights
    needs: Packing  # what it asks of the packer, less the limits on size

    def forward_backward(self, batches: Sequence[Batch], totals: Totals) -> Reported:
        """Leave in `weights` the gradient of the whole step's loss."""

    def evaluate(self, batches: Sequence[Batch]) -> Reported: ...


EngineFactory = Callable[[Stage, Plan, MeshContext, ParallelConfig, Config], Engine]


def engine_of(app: App | None) -> EngineFactory:
    return (app and app.engine) or default_engine


def default_engine(
    stage: Stage, plan: Plan, mesh: MeshContext, parallel: ParallelConfig, config: Config
) -> Engine:
    return (PipelineEngine if plan.stages else EagerEngine)(stage, plan, mesh, parallel, config)


class EagerEngine:
    """One micro-batch after the other."""

    def __init__(
        self,
        stage: Stage,
        plan: Plan,
        mesh: MeshContext,
        parallel: ParallelConfig,
        config: Config,
        shard: Callable[[], object] | None = None,
    ) -> None:
        self._stage, self._plan, self._mesh = stage, plan, mesh
        self._empty_cache = config.training.empty_cache_before_backward
        stage.check_kernels(mesh.device, parallel.compute_dtype)
        if not stage.method.packed:
            # Its layers may loop over tokens, which would compile anew for each length.
            parallel = replace(parallel, compile_blocks=False)
        if mesh.device.type == "cpu" and shard is None and not parallel.compile_blocks:
            stage.make_lean(
                # Selective recomputation keeps the products that the lean adapters add to in place.
                adapters=mesh.tp.size == 1 and parallel.activation_checkpointing != "selective",
                # Zero bubble has its own backward for them.
                linear=not (plan.stages and plan.schedule == "zero_bubble"),
            )
        self.weights = distribute(
            stage, stage.blocks, mesh, parallel, plan=plan, names_from=stage.model, shard=shard
        )
        self._token_parts = mesh.cp.size * (mesh.tp.size if plan.sequence_parallel else 1)
        self.needs = Packing(
            alone_above=stage.alone_above,
            equal_counts=self.weights.in_lockstep,
            length_multiple=self._token_parts,
            min_shared=min_shared(config, stage),
        )

    def forward_backward(self, batches: Sequence[Batch], totals: Totals) -> Reported:
        reported = replace(self._run(batches, totals), ended=time.perf_counter())
        self.weights.finish_gradients()
        return reported

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> Reported:
        self._stage.eval()
        reported = self._run(batches, None)
        self._stage.train()
        return reported

    def _run(self, batches: Sequence[Batch], totals: Totals | None) -> Reported:
        reported = self._nothing(batches)
        for index, batch in enumerate(batches):
            if totals:
                self.weights.before_micro_batch(last=index == len(batches) - 1)
            self._micro_batch(batch, totals, index, reported)
        return reported

    def _micro_batch(self, batch: Batch, totals: Totals | None, index: int, reported: Reported) -> None:
        with section("forward"):
            total = self._take(self._stage(self._inputs(batch, totals)), index, reported)
        if totals:
            with section("backward"):
                total.backward()

    def _nothing(self, batches: Sequence[Batch]) -> Reported:
        device = self._mesh.device
        terms = {name: torch.zeros((), device=device) for name in self._stage.objective.terms}
        return Reported([torch.zeros(len(batch.targets), device=device) for batch in batches], terms)

    def _inputs(self, batch: Batch, totals: Totals | None) -> Inputs:
        tensors = (
            batch.input_ids,
            batch.positions,
            batch.bounds,
            batch.loss_positions,
            batch.targets,
            batch.weights,
        )
        loaded = zip(batch.media, batch.pixels, strict=True)
        media = [MediumInput(document, one.slots, pixels) for (document, one), pixels in loaded]
        return self._stage.prepare(
            *tensors,
            shared=batch.shared,
            documents=batch.documents,
            media=media,
            totals=totals,
            mesh=self._mesh,
            plan=self._plan,
        )

    def _take(self, losses: Losses, index: int, reported: Reported) -> torch.Tensor:
        reported.per_row[index] = losses.per_row
        for name in reported.terms.keys() & losses.terms.keys():
            reported.terms[name] += losses.terms[name]
        if self._empty_cache:
            empty_cache(self._mesh.device)
        return losses.total


class PipelineEngine(EagerEngine):
    """All micro-batches at once, each stage working on another."""

    def __init__(
        self, stage: Stage, plan: Plan, mesh: MeshContext, parallel: ParallelConfig, config: Config
    ) -> None:
        super().__init__(stage, plan, mesh, parallel, config)
        self._pipeline = Pipeline(stage, stage.blocks, self.weights, plan, mesh, names_from=stage.model)
        self._width, self._dtype = (
            stage.model.config.get_text_config(decoder=True).hidden_size,
            parallel.compute_dtype,
        )
        self.needs = replace(
            self.needs,
            min_count=mesh.pp.size,
            count_multiple=self._pipeline.count_multiple,
            equal_lengths=True,
        )

    def _run(self, batches: Sequence[Batch], totals: Totals | None) -> Reported:
        reported, inputs = self._nothing(batches), [self._inputs(batch, totals) for batch in batches]

        def run(index: int) -> torch.Tensor:
            with section("forward"):
                output = self._stage(inputs[index])
            return output if isinstance(output, torch.Tensor) else self._take(output, index, reported)

        tokens = len(batches[0].input_ids) // self._token_parts
        hidden = torch.empty(1, tokens, self._width, dtype=self._dtype, device="meta")
        with section("forward and backward"):
            balance = self._pipeline.step(run, len(batches), hidden)
        if "moe_balance_loss" in reported.terms:
            reported.terms["moe_balance_loss"] += balance
        return reported


def empty_cache(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
