"""What a run wants to know of each backward pass. It shares the gradient norm's collective and read."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from hp_mesh import MeshContext, to_device
from hp_models import ModelInputs, RouterOutputs
from hp_monitor import StateMonitor
from hp_parallel import Weights
from hp_trainer.runtime.signals import Stopper
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import EngineOutput
from hp_trainer.trainer.flops import FlopCounter
from hp_trainer.trainer.model.spec import ParallelModelSpec

RADIX = 4096


class Sums(NamedTuple):
    """What one rank adds to the sums over all ranks, and then those sums."""

    busy_seconds: Tensor  # [ranks], zero but for its own
    flops: Tensor  # of its text and media, less what shared prefixes saved
    shared_tokens: Tensor  # [2] two digits to RADIX, each of which an fp32 sum holds exactly
    embedding_over_threshold: Tensor
    save_is_due: Tensor
    stop: Tensor  # as from `Stopper.votes`
    routed_tokens: Tensor  # [layers, experts]

    @classmethod
    def among(cls, sums: dict[str, Tensor]) -> "Sums":
        return cls(*(sums[name] for name in cls._fields))


class Tally:
    """A run sets its times and `watch`es, and reads the results. It calls nothing of the run.

    Attributes:
        save_at: When a checkpoint is due, by `time.monotonic`.
        synchronized: When the ranks last met, by `time.perf_counter`.
        loaded: When this step's data was there, by the same clock.
        gradient_stats: Those of this rank's own gradients in the last pass, if they are watched.
    """

    def __init__(
        self,
        spec: ParallelModelSpec,
        mesh: MeshContext,
        weights: Weights,
        flops: FlopCounter,
        stopper: Stopper,
    ) -> None:
        self._model, self._mesh, self._weights, self._stopper = spec.model, mesh, weights, stopper
        self.flops, settings = flops, spec.config.monitor
        self.local = StateMonitor(settings.target, invert=settings.invert)
        self._threshold = settings.embedding_local_norm_threshold or math.inf
        self.save_at, self._loss_scale = math.inf, 1.0
        self.synchronized = self.loaded = time.perf_counter()
        self.gradient_stats, self._routed = dict[str, float](), dict[str, Tensor]()

    def watch(self, *, gradients: bool, routes: bool) -> None:
        """Choose what the next passes measure on this rank, before any reduction."""
        model = self._model
        self._weights.on_local_gradient = self._add_gradient if gradients else None
        names = model.routers.names if routes else ()
        self._routed = {name: torch.zeros(model.routers.experts, device=self._mesh.device) for name in names}
        model.on_routing = self._count_routes if self._routed else None

    def before_pass(self, loss_scale: float, *, is_first: bool) -> None:
        self._loss_scale = loss_scale
        if (vision := self._model.vision) and vision.cache:
            vision.cache.hits.clear()
        for counts in self._routed.values() if is_first else ():  # A pass that overflowed is repeated.
            counts.zero_()

    def of_this_rank(self, batch: GlobalBatch, output: EngineOutput) -> dict[str, Tensor]:
        mesh, flops, shared = self._mesh, 0.0, 0
        # Ranks that wait for each other in every block all end together, so their start is compared.
        in_lockstep, busy = self._weights.in_lockstep or mesh.layout.splits_the_model, torch.zeros(mesh.size)
        busy[mesh.rank] = (self.loaded if in_lockstep else output.ended) - self.synchronized
        # Of the ranks that compute the same micro-batches, the first reports them.
        if not (mesh.tp.rank or mesh.cp.rank or mesh.pp.rank):
            own = [sample for micro_batch in batch.micro_batches for sample in micro_batch.samples]
            flops = self.flops.of_samples(own) + self.flops.of_media(batch) - self.flops.saved(batch)
            shared = sum(int(micro_batch.shared.sum()) for micro_batch in batch.micro_batches)
        self.gradient_stats = self.local.measure()
        return Sums(
            busy,
            torch.tensor(float(flops)),
            torch.tensor(divmod(shared, RADIX)),
            torch.tensor(self.local.norms.get(self._model.embedding_name, 0) > self._threshold),
            torch.tensor(time.monotonic() >= self.save_at),
            torch.tensor(self._stopper.votes()),
            torch.stack(list(self._routed.values())) if self._routed else torch.zeros(0),
        )._asdict()

    def _add_gradient(self, name: str, gradient: Tensor) -> None:
        self.local.add(name, gradient if self._loss_scale == 1 else gradient.float() / self._loss_scale)

    def _count_routes(self, inputs: ModelInputs, routers: RouterOutputs) -> None:
        assert inputs.routed
        if not torch.is_grad_enabled():  # A custom loss runs each token once more, without gradients.
            return
        real = to_device(inputs.routed.real, self._mesh.device).float()
        for name, chosen in routers.chosen.items():
            picks = chosen.flatten(0, -2).long()[inputs.routed.rows]
            self._routed[name].index_add_(0, picks.flatten(), real.repeat_interleave(picks.shape[1]))
