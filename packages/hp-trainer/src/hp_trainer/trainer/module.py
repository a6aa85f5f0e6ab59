"""A model laid out over the mesh, with its optimizer.

The Trainer checks each call and hands it on to this.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hp_base import seed_of
from hp_data import Sample
from hp_kernels import convert_to_fp8
from hp_mesh import Axis, MeshContext, release_freed_memory, traits_of
from hp_parallel import ParallelConfig
from hp_trainer.checkpoint import tensors
from hp_trainer.checkpoint.state import Checkpoint, Counters
from hp_trainer.events import UpdateOutput
from hp_trainer.memory.estimate import tower_bytes_of_a_step
from hp_trainer.optim.optimizer import Optimizer, clip_divisor
from hp_trainer.runtime.supervisor import Supervisor
from hp_trainer.trainer import loss_scale
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import EagerEngine, EngineOutput, in_mode
from hp_trainer.trainer.flops import FlopCounter
from hp_trainer.trainer.masters import InitialWeights, Masters, pretrained
from hp_trainer.trainer.model.builder import DTYPES, fp8_layers
from hp_trainer.trainer.model.frozen_spec import FrozenSpec
from hp_trainer.trainer.model.spec import ParallelModelSpec
from hp_trainer.trainer.replay import ReplayingEngine
from hp_trainer.trainer.share import BatchShare
from hp_trainer.trainer.sharing import sharing_pays, tokens_to_share
from hp_trainer.trainer.tally import Tally

# Beside matmuls with such weights, giving the heap's holes back after each block costs next to nothing.
_LARGE_WEIGHT_BYTES = 1 << 23


@dataclass(frozen=True)
class BackwardPass:
    """One call's forward and backward passes. All but `output` is summed over the ranks, and on the host."""

    batch: GlobalBatch
    output: EngineOutput
    source_sums: Tensor  # [sources] the weighted cross-entropies
    terms: dict[str, float]  # the further terms of the loss
    grad_norm: float  # of all gradients since the last update
    extra_sums: dict[str, Tensor]  # of the Tally, and any `losses` that are kept
    mode: tuple[float, bool, bool]  # as `in_mode` takes it, so that the pass can be repeated


class TrainModule:
    """It is the one place where a model is laid out, loaded and stepped. Every rank makes each call."""

    def __init__(
        self,
        spec: ParallelModelSpec,
        mesh: MeshContext,
        initial: InitialWeights,
        start: Checkpoint | None = None,
        supervisor: Supervisor | None = None,
    ) -> None:
        self.spec, self.mesh, self.model = spec, mesh, spec.model
        config, self._dtype = spec.config, spec.parallel.compute_dtype
        self.masters, self.supervisor = Masters(spec, initial), supervisor
        flops = supervisor and FlopCounter(spec.model)
        _choose_storage(spec, mesh)
        self.engine = spec.make_engine(self.model, spec.plan, mesh, spec.parallel, config)
        if spec.replayed_tokens and isinstance(self.engine, EagerEngine) and self.engine.can_be_replayed:
            self.engine = ReplayingEngine(self.engine, self.model, spec.replayed_tokens)
        self.parameters = parameters = self.engine.weights
        self.optimizer = Optimizer(
            parameters,
            spec.groups,
            config.optimizer,
            mesh,
            self._dtype,
            self.masters.rounded,
            config.training.seed,
        )
        most = config.training.micro_batch_size if config.data.packing else 1
        self.packing = replace(
            self.engine.needs,
            max_tokens=spec.micro_batch_tokens,
            max_samples=most,
            media_tokens=spec.media.feature_tokens if spec.media else (),
        )
        self.tally = (
            Tally(spec, mesh, parameters, flops, supervisor.stopper) if supervisor and flops else None
        )
        if supervisor:
            self.model.register_forward_pre_hook(lambda *_: self.beat())
        self._longest = spec.longest
        self.passes: list[BackwardPass] = []  # since the last update
        self.counters = self._first_counters = Counters(loss_scale=loss_scale.first_scale(self._dtype))
        self.is_initial = True  # whether the weights are those that training began with
        self.masters.initial(
            parameters, lambda n: parameters.holds(n) and not (start and n in parameters.shapes)
        )
        if start:
            self.restore(start)
        else:
            parameters.after_update()
        release_freed_memory()

    def keep_tower_results(self, auto: int) -> None:
        """Give a frozen tower's cache the bytes of `model.tower_cache_gb`, or else `auto`.

        Whatever a method's next pass may ask for again is also kept, for a step.
        """
        if vision := self.model.vision:
            asked = self.spec.config.model.tower_cache_gb
            for_a_step = tower_bytes_of_a_step(
                self.model, self.spec.config, has_algorithm=bool(self.spec.app.algorithm)
            )
            vision.keep_results(self.model.model, auto if asked == "auto" else int(asked * 2**30), for_a_step)

    def beat(self) -> None:
        """Tell a run's watchdog that work goes on."""
        if self.supervisor:
            self.supervisor.watchdog.beat()

    def pack(self, samples: Sequence[Sample], group_size: int = 1) -> GlobalBatch:
        """Pack the samples for this rank. Groups of `group_size` stay together where they fit."""
        return replace(self._pack(samples, group_size, self.mesh.dp), packed_for=self.packing)

    def pack_share(self, samples: Sequence[Sample], sources: int) -> BatchShare:
        """Pack the samples that this data-parallel rank alone has, of a run with so many sources."""
        return replace(BatchShare.of(self._pack(samples, 1, Axis()), sources), packed_for=self.packing)

    def _pack(self, samples: Sequence[Sample], group_size: int, dp: Axis) -> GlobalBatch:
        spec = self.spec
        if (longest := max(map(len, samples), default=0)) > self._longest:
            spec.check_length(longest, self.mesh.layout)
            self._longest = longest
        packing = replace(self.packing, group_size=group_size)
        if spec.sizes_each_step and samples and packing.max_tokens and (least := packing.min_shared):
            usual = self.mesh.traits.most_tokens * self.mesh.cp.size
            paying = tokens_to_share([samples], least, (), dp.size, usual)
            packing = replace(packing, max_tokens=min(paying, packing.max_tokens))
        replayed = spec.replayed_tokens * dp.size
        if not sharing_pays(samples, packing, spec.config, self.mesh.device, replayed):
            packing = replace(packing, min_shared=None)
        return GlobalBatch.pack(samples, packing, dp, self.model.objective.mtp_depth, spec.media)

    def forward_backward(self, batch: GlobalBatch) -> BackwardPass:
        """Add the batch's gradient to the earlier ones, and sum its losses and the norm over the ranks.

        If the gradients overflow fp16, all passes since the last update are repeated at half the loss scale.
        """
        done, before = self._backward(batch), self.counters
        while self.counters.loss_scale > loss_scale.LEAST and loss_scale.overflowed_in_backward(
            done.grad_norm, torch.cat([one.source_sums for one in self.passes])
        ):
            passes = self.passes
            self.counters = replace(self.counters, loss_scale=self.counters.loss_scale / 2)
            self.clear_gradients()
            for earlier in passes:
                with in_mode(self.model, *earlier.mode):
                    done = self._backward(earlier.batch)
        if not math.isfinite(done.grad_norm):  # The scale was not the cause.
            self.counters = before
        return done

    def _backward(self, batch: GlobalBatch) -> BackwardPass:
        scale, trainable = self.counters.loss_scale, self.parameters.trainable.values()
        try:
            if self.tally:
                self.tally.before_pass(scale, is_first=not self.passes)
            loss_scale.multiply_gradients(trainable, scale if self.passes else 1)
            with self._seeded_dropout():
                totals = replace(batch.normalizer, loss_scale=scale)
                output = self.engine.forward_backward(batch.micro_batches, totals)
            loss_scale.multiply_gradients(trainable, 1 / scale)
            extra = self.tally.of_this_rank(batch, output) if self.tally else {}
            own_terms = batch.terms_of(output.terms, self.mesh.device)
            local = {"source_sums": batch.source_sums(output.per_row, self.mesh.device), **own_terms, **extra}
            if batch.keeps_losses:
                local["losses"] = batch.unpack(output.per_row, self.mesh.device)
            norm, sums = self.parameters.gradient_norm(also_sum=local)
        except BaseException as error:
            if self.passes:
                error.add_note("The gradients of all calls since the last update were dropped.")
            self.clear_gradients()
            raise
        terms = {name: float(sums.pop(name)) / scale for name in own_terms}
        mode = (*self.model.mode, self.model.training)
        self.passes.append(BackwardPass(batch, output, sums.pop("source_sums"), terms, norm, sums, mode))
        return self.passes[-1]

    def logprobs_by_sample(self, batch: GlobalBatch) -> list[Tensor]:
        return [part.clone() for part in self.logprobs(batch).split(batch.target_counts)]

    def logprobs(self, batch: GlobalBatch) -> Tensor:
        """Return the log-probabilities of all samples' targets, end to end, on every rank's host."""
        losses = batch.unpack(self.engine.evaluate(batch.micro_batches).per_row, self.mesh.device)
        return -self.mesh.sum({"losses": losses})["losses"]

    def update(self, rates: list[float]) -> UpdateOutput:
        """Clip the gradients, update each parameter group at its rate, and clear the gradients."""
        norm, self.is_initial = self.passes[-1].grad_norm, False
        divisor = clip_divisor(norm, self.spec.config.training.max_grad_norm)
        self.optimizer.step(self.counters.updates + 1, rates, divisor)
        steps, updates = self.counters.steps + 1, self.counters.updates + 1
        scale = loss_scale.after_update(self.counters.loss_scale, updates, self._dtype)
        self.counters = Counters(steps, updates, scale)
        self.clear_gradients()
        return UpdateOutput(norm, max(rates))

    def skip_update(self) -> None:
        self.counters = replace(self.counters, steps=self.counters.steps + 1)
        self.clear_gradients()

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Go back to a checkpoint, or with None to the initial weights, and drop the gradients."""
        if checkpoint:
            tensors.load(checkpoint, self.parameters, self.optimizer, self.mesh)
        else:
            self.masters.initial(self.parameters, self.parameters.trainable.__contains__)
            self.optimizer.clear()
        self.masters.restored(self.parameters, checkpoint.dithered if checkpoint else None)
        counters = checkpoint.counters if checkpoint else self._first_counters
        # A Trainer may load what another saved in another precision.
        if checkpoint and DTYPES[checkpoint.record.identity["training.precision"]] != self._dtype:
            counters = replace(counters, loss_scale=self._first_counters.loss_scale)
        self.counters, self.is_initial = counters, not checkpoint
        self.clear_gradients()

    def clear_gradients(self) -> None:
        self.passes = []
        self.parameters.after_update()
        if (vision := self.model.vision) and vision.cache:
            vision.cache.end_step()

    @contextmanager
    def _seeded_dropout(self) -> Iterator[None]:
        """Seed by step and rank, and leave the caller's generator alone.

        TP ranks share activations and a seed.
        """
        mesh, device = self.mesh, self.mesh.device
        place = [self.spec.config.training.seed, self.counters.steps + 1, mesh.dp_cp.rank, mesh.pp.rank]
        if self.passes:
            place.append(len(self.passes))
        seed = seed_of(*place)
        with torch.random.fork_rng([] if traits_of(device).is_host else [device], device_type=device.type):
            torch.default_generator.manual_seed(seed)
            if not traits_of(device).is_host:
                torch.get_device_module(device).manual_seed(seed)
            yield


def load_frozen(frozen: FrozenSpec, beside: TrainModule) -> TrainModule:
    """Lay a teacher or a reference out over the same ranks, and load its weights. Every rank calls this."""
    trained, mesh = beside.spec, beside.mesh
    if (layout := frozen.layout(mesh.layout)) != mesh.layout:
        mesh = MeshContext(layout, mesh.device, timeout_seconds=trained.config.training.timeout_seconds)
    # Here a rank has all of a micro-batch's tokens.
    tokens = trained.micro_batch_tokens and max(trained.micro_batch_tokens // beside.mesh.cp.size, 1)
    parallel = ParallelConfig(compute_dtype=frozen.builder.dtype)
    spec = ParallelModelSpec.of(frozen.builder, layout, parallel, tokens, trained.longest)
    spec = replace(spec, media=frozen.preprocessor.media)
    module = TrainModule(spec, mesh, pretrained(spec, spec.open_weights(frozen.preprocessor, mesh.device)))
    module.model.register_forward_pre_hook(lambda *_: beside.beat())
    return module


def _choose_storage(spec: ParallelModelSpec, mesh: MeshContext) -> None:
    """Change the model's modules to their formats, before it is laid out."""
    model = spec.model
    model.frozen.apply(embedding_on_host=spec.embedding_on_host)
    largest = max((stored.nbytes for stored in model.frozen.formats.values()), default=0)
    for block in model.blocks if mesh.traits.is_host and largest > _LARGE_WEIGHT_BYTES else ():
        block.register_forward_hook(lambda *_: release_freed_memory())
    if spec.fp8:
        convert_to_fp8(model.model, fp8_layers(model), mesh)
