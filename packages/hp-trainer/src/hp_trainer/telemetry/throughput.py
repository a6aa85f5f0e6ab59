"""How much a step computed and how fast, and which rank was slowest."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hp_monitor import Consumed, Meter, StepSizes, peak_tflops
from hp_trainer.telemetry.flops import FlopCounter
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.engine import EngineOutput
from hp_trainer.trainer.module import TrainModule

_RADIX = 4096
_PEAK_SECONDS, _TOY_BYTES = 0.4, 1 << 24


class RankWork(NamedTuple):
    """What one rank adds to the sums over all ranks, for one backward pass."""

    busy_seconds: Tensor  # [ranks], zero but for its own
    flops_correction: Tensor  # for its media, less what shared prefixes saved
    shared_tokens: Tensor  # [2] two digits, each of which an fp32 sum holds exactly


class Throughput:
    """It turns each step's batches into the `performance`, `data` and `memory` metrics."""

    def __init__(self, module: TrainModule, flops: FlopCounter, consumed: Consumed, model_bytes: int) -> None:
        self._flops, self._mesh = flops, module.mesh
        mesh, spec = module.mesh, module.spec
        # Ranks that wait for each other in every block all end together, so their start is compared.
        self._in_lockstep = module.parameters.in_lockstep or mesh.layout.splits_the_model
        # A toy model's run is too short to spend long on measuring.
        seconds = _PEAK_SECONDS if model_bytes > _TOY_BYTES else 0
        peak = spec.config.metrics.peak_tflops or peak_tflops(
            mesh.device, spec.parallel.compute_dtype, seconds=seconds
        )
        self.meter = Meter(mesh.device, consumed, peak_tflops=sum(mesh.gather_objects(peak)))
        self._synchronized = self._loaded = time.perf_counter()

    def data_loaded(self) -> None:
        self._loaded = time.perf_counter()

    def ranks_synchronized(self) -> None:
        self._synchronized = time.perf_counter()

    def of_this_rank(self, batch: GlobalBatch, output: EngineOutput) -> RankWork:
        mesh, flops, shared = self._mesh, 0.0, 0
        busy = torch.zeros(mesh.size)
        busy[mesh.rank] = (self._loaded if self._in_lockstep else output.ended) - self._synchronized
        # Of the ranks that compute the same micro-batches, the first reports them.
        if not (mesh.tp.rank or mesh.cp.rank or mesh.pp.rank):
            flops = self._flops.of_media(batch) - self._flops.saved(batch)
            shared = sum(int(micro_batch.shared.sum()) for micro_batch in batch.micro_batches)
        return RankWork(busy, torch.tensor(float(flops)), torch.tensor(divmod(shared, _RADIX)))

    def metrics(
        self, records: int, batches: Sequence[GlobalBatch], sums: Sequence[RankWork]
    ) -> dict[str, float]:
        """Call this as a step ends, with each of its passes' batch and sums."""
        found, busy = dict[str, float](), sums[0].busy_seconds
        if len(busy) > 1:
            found["performance/slowest_rank"] = int(busy.argmax())
            found["performance/slowest_rank_lag"] = float(busy.max() - busy.min())
        digits = [work.shared_tokens.tolist() for work in sums]
        sizes = StepSizes(
            records,
            sum(batch.tokens for batch in batches),
            sum(sum(batch.target_counts) for batch in batches),
            sum(map(self._flops.of_text, batches)) + sum(float(work.flops_correction) for work in sums),
            sum(int(high) * _RADIX + int(low) for high, low in digits),
        )
        return found | self.meter.record(sizes)
