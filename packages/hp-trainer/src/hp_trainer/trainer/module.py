"""A model laid out over the mesh, with its optimizer.

The Trainer checks each call and hands it on to this.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from hp_base import seed_of
from hp_data import Sample
from hp_kernels import convert_to_fp8
from hp_mesh import MeshContext, local_part, release_freed_memory, traits_of
from hp_models import PretrainedLoader, dither
from hp_trainer.checkpoint import tensors
from hp_trainer.checkpoint.state import Checkpoint, Counters
from hp_trainer.optim.optimizer import Optimizer, clip_divisor
from hp_trainer.trainer import loss_scale
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import EngineOutput, in_mode
from hp_trainer.trainer.masters import to_dither, with_bf16_masters
from hp_trainer.trainer.model.builder import DTYPES, fp8_layers
from hp_trainer.trainer.model.spec import ParallelModelSpec
from hp_trainer.trainer.outputs import UpdateOutput
from hp_trainer.trainer.sharing import sharing_pays

# Beside matmuls with such weights, giving the heap's holes back after each block costs next to nothing.
_LARGE_WEIGHT_BYTES = 1 << 23


class InitialWeights(Protocol):
    """It calls `assign(name, whole tensor)` with the initial value of each wanted parameter."""

    def __call__(self, assign: Callable[[str, Tensor], None], *, wanted: Callable[[str], bool]) -> None: ...


def pretrained(spec: ParallelModelSpec, loader: PretrainedLoader) -> InitialWeights:
    """Return the source's weights, with seeded ones for what the source lacks, such as an adapter."""
    return partial(spec.model.load, loader, seed=spec.config.training.seed)


@dataclass(frozen=True)
class BackwardPass:
    """One call's forward and backward passes. All but `output` is summed over the ranks, and on the host."""

    batch: GlobalBatch
    output: EngineOutput
    source_sums: Tensor  # [sources] the weighted cross-entropies
    terms: dict[str, float]  # the further terms of the loss
    grad_norm: float  # of all gradients since the last update
    extra_sums: dict[str, Tensor]  # of what `TrainModule.also_sum` returned, and any `losses` that are kept
    mode: tuple[float, bool, bool]  # as `in_mode` takes it, so that the pass can be repeated


class TrainModule:
    """It is the one place where a model is laid out, loaded and stepped. Every rank makes each call."""

    def __init__(
        self,
        spec: ParallelModelSpec,
        mesh: MeshContext,
        initial: InitialWeights,
        start: Checkpoint | None = None,
    ) -> None:
        self.spec, self.mesh, self.model = spec, mesh, spec.model
        config, self._dtype = spec.config, spec.parallel.compute_dtype
        self._from_source, self._rounded = initial, with_bf16_masters(spec)
        self.dithered = self._to_dither = to_dither(spec)  # A checkpoint that is restored may have none.
        _choose_storage(spec, mesh)
        self.engine = spec.make_engine(self.model, spec.plan, mesh, spec.parallel, config)
        self.parameters = parameters = self.engine.weights
        self.optimizer = Optimizer(
            parameters, spec.groups, config.optimizer, mesh, self._dtype, self._rounded, config.training.seed
        )
        most = config.training.micro_batch_size if config.data.packing else 1
        self.packing = replace(
            self.engine.needs,
            max_tokens=spec.micro_batch_tokens,
            max_samples=most,
            media_tokens=spec.media.feature_tokens if spec.media else (),
        )
        # A run's monitor sets this, so that its numbers share the gradient norm's collective and read.
        self.also_sum: Callable[[GlobalBatch, EngineOutput], Mapping[str, Tensor]] | None = None
        self.before_repeat: Callable[[], None] | None = None  # and this, to forget a pass that overflowed
        self.on_progress: Callable[[], None] = lambda: None  # and this, to hear of each sampled token
        self._longest = spec.longest
        self.passes: list[BackwardPass] = []  # since the last update
        self.counters = self._first_counters = Counters(loss_scale=loss_scale.first_scale(self._dtype))
        self._is_initial, self._reference = True, dict[str, Tensor]()
        self._initial(
            parameters.assign, wanted=lambda n: parameters.holds(n) and not (start and n in parameters.shapes)
        )
        if start:
            self.restore(start)
        else:
            parameters.after_update()
        release_freed_memory()

    def pack(self, samples: Sequence[Sample], group_size: int = 1) -> GlobalBatch:
        """Pack the samples for this rank. Groups of `group_size` stay together where they fit."""
        spec = self.spec
        if (longest := max(map(len, samples), default=0)) > self._longest:
            spec.check_length(longest, self.mesh.layout)
            self._longest = longest
        packing = replace(self.packing, group_size=group_size)
        if not sharing_pays(samples, packing, spec.config, self.mesh.device):
            packing = replace(packing, min_shared=None)
        batch = GlobalBatch.pack(samples, packing, self.mesh.dp, self.model.objective.mtp_depth, spec.media)
        return replace(batch, packed_for=self.packing)

    def forward_backward(self, batch: GlobalBatch) -> BackwardPass:
        """Add the batch's gradient to the earlier ones, and sum its losses and the norm over the ranks.

        If the gradients overflow fp16, all passes since the last update are repeated at half the loss scale.
        """
        done, before = self._backward(batch), self.counters
        while self.counters.loss_scale > loss_scale.LEAST and loss_scale.overflowed_in_backward(
            done.grad_norm, torch.cat([one.source_sums for one in self.passes])
        ):
            passes, self.counters = (
                self.passes,
                replace(self.counters, loss_scale=self.counters.loss_scale / 2),
            )
            self.clear_gradients()
            if self.before_repeat:
                self.before_repeat()
            for earlier in passes:
                with in_mode(self.model, *earlier.mode):
                    done = self._backward(earlier.batch)
        if not math.isfinite(done.grad_norm):  # The scale was not the cause.
            self.counters = before
        return done

    def _backward(self, batch: GlobalBatch) -> BackwardPass:
        scale, trainable = self.counters.loss_scale, self.parameters.trainable.values()
        try:
            loss_scale.multiply_gradients(trainable, scale if self.passes else 1)
            with self._seeded_dropout():
                totals = replace(batch.normalizer, loss_scale=scale)
                output = self.engine.forward_backward(batch.micro_batches, totals)
            loss_scale.multiply_gradients(trainable, 1 / scale)
            extra = self.also_sum(batch, output) if self.also_sum else {}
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
        norm, self._is_initial = self.passes[-1].grad_norm, False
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
            self.dithered = checkpoint.dithered if self._to_dither else []
            if checkpoint.dithered and not self._to_dither:  # It was saved in another precision.
                held = self.parameters.trainable.keys() & checkpoint.dithered
                self._from_source(self._subtract_dither, wanted=held.__contains__)
        else:
            self.dithered = self._to_dither
            self._initial(self.parameters.assign, wanted=self.parameters.trainable.__contains__)
            self.optimizer.clear()
        counters = checkpoint.counters if checkpoint else self._first_counters
        # A Trainer may load what another saved in another precision.
        if checkpoint and DTYPES[checkpoint.record.identity["training.precision"]] != self._dtype:
            counters = replace(counters, loss_scale=self._first_counters.loss_scale)
        self.counters, self._is_initial = counters, not checkpoint
        self.clear_gradients()

    @contextmanager
    def initial_weights(self, *, again: bool = True) -> Iterator[None]:
        """Compute with the weights that training began with.

        Frozen ones are shared; the others wait on the host, if they are to be used `again`.
        """
        if self._is_initial:
            yield
            return
        self._reference = self._reference or self._read_initial_shards()
        current = {name: local_part(p).to("cpu", copy=True) for name, p in self.parameters.trainable.items()}
        try:
            self._set_shards(self._reference)
            yield
        finally:
            self._reference = self._reference if again else {}
            self._set_shards(current)

    def _initial(self, assign: Callable[[str, Tensor], None], *, wanted: Callable[[str], bool]) -> None:
        """Call `assign` with the first value of each wanted parameter, as its master holds it."""

        def as_master(name: str, value: Tensor) -> None:
            value = value.bfloat16() if name in self._rounded else value  # FSDP holds even these in fp32.
            assign(name, dither(name, value) if name in self._to_dither else value)

        self._from_source(as_master, wanted=wanted)

    def _subtract_dither(self, name: str, initial: Tensor) -> None:
        offsets = dither(name, initial) - initial
        for shard in self.parameters.pieces(name):
            shard.values.sub_(shard.of(offsets).to(shard.values.device))

    def _read_initial_shards(self) -> dict[str, Tensor]:
        shards = {name: torch.empty(local_part(p).shape) for name, p in self.parameters.trainable.items()}

        def assign(name: str, whole: Tensor) -> None:
            for shard in self.parameters.pieces(name, shards[name]):
                shard.values.copy_(shard.of(whole.detach()))

        self._initial(assign, wanted=shards.__contains__)
        return shards

    def _set_shards(self, shards: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.trainable.items():
            local_part(parameter).copy_(shards[name])
        self.parameters.refresh()

    def clear_gradients(self) -> None:
        self.passes = []
        self.parameters.after_update()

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


def _choose_storage(spec: ParallelModelSpec, mesh: MeshContext) -> None:
    """Change the model's modules to their formats, before it is laid out."""
    model = spec.model
    model.frozen.apply(embedding_on_host=spec.embedding_on_host)
    largest = max((stored.nbytes for stored in model.frozen.formats.values()), default=0)
    for block in model.blocks if mesh.traits.is_host and largest > _LARGE_WEIGHT_BYTES else ():
        block.register_forward_hook(lambda *_: release_freed_memory())
    if spec.fp8:
        convert_to_fp8(model.model, fp8_layers(model), mesh)
