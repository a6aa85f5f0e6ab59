"""A run's heaviest step, by its own engine and optimizer, on fake tensors."""

import gc
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from hp_data import Batch
from hp_mesh import Layout, MeshContext
from hp_models import Stage
from hp_parallel import ParallelConfig
from hp_trainer.assembly import plan_of
from hp_trainer.config.schema import Config
from hp_trainer.engine import EngineFactory
from hp_trainer.feed import Feed, Work
from hp_trainer.forecast.fakes import Ledger, fake_ranks, fake_tensors
from hp_trainer.forecast.workload import Workload
from hp_trainer.fp8 import use_fp8
from hp_trainer.optimizer import Optimizer, group_parameters

PARTS = ("weights", "gradients", "optimizer", "activations")


@dataclass(frozen=True)
class Trace:
    """What one rank allocates and frees."""

    events: list[tuple[int, int]]  # a block, and its size from then on
    labels: list[str]  # each block's, of PARTS
    own: set[int | None]  # the blocks that FSDP can offload
    saved: int  # bytes, in a checkpoint

    @property
    def at_rest(self) -> int:
        """Bytes that outlast the step."""
        return sum(dict(self.events).values())

    def peak(self, without: Collection[int | None] = ()) -> dict[str, float]:
        """Bytes for each of PARTS, when their sum is largest."""
        sizes, now, total = Counter[int](), dict.fromkeys(PARTS, 0.0), 0
        most, at_most = 0, dict(now)
        for block, size in self.events:
            if block not in without:
                change, sizes[block] = size - sizes[block], size
                now[self.labels[block]] += change
                if (total := total + change) > most:
                    most, at_most = total, dict(now)
        return at_most


def dry_run(
    stage: Stage,
    config: Config,
    layout: Layout,
    parallel: ParallelConfig,
    tokens: int | None,
    workload: Workload,
    make_engine: EngineFactory,
    *,
    rank: int,
    on_cpu: bool,
) -> Trace:
    """`stage` is on `meta`, and is used up."""
    config = config.model_copy(
        update={
            # A step may have nothing to share.
            "data": config.data.model_copy(update={"share_prefixes": False}),
            "graph": config.graph.model_copy(update={"inductor_mode": "off", "dump_path": None}),
        }
    )
    plan, groups = plan_of(config, stage, layout), group_parameters(stage.model, config.optimizer)
    if config.training.low_precision == "fp8":
        use_fp8(stage, MeshContext(Layout(), torch.device("cpu")))
    if not on_cpu:
        # An accelerator does not take the CPU's lean modules, and its compiler is not counted on.
        stage.make_lean = lambda **_: None  # type: ignore[method-assign]
    with fake_ranks(rank, layout.world_size, even_alone=parallel.cpu_offload):
        mesh = MeshContext(layout, torch.device("cpu"))
        with fake_tensors(on_cpu=on_cpu) as ledger:
            engine = make_engine(stage, plan, mesh, replace(parallel, check_runtime=False), config)
            weights = engine.weights
            weights.after_update()
            gc.collect()
            ledger.label = "optimizer"
            optimizer = Optimizer(weights, groups, config.optimizer, mesh, parallel.compute_dtype)
            ledger.label = "activations"
            feed = Feed(workload.dataset, config, engine.needs, tokens, mesh)
            with _disable_current_modes():
                works = [feed.training(step) for step in workload.heaviest]
            batches, count = _fullest(works, layout.pp)
            # A pipeline has buffers for every micro-batch's state and its gradient, also for those left out.
            width = stage.model.config.get_text_config(decoder=True).hidden_size
            rows = len(batches[0].input_ids) // layout.cp // (layout.tp if plan.sequence_parallel else 1)
            slots = 2 * len(plan.stages) // layout.pp * (count - len(batches))
            buffers = torch.empty(slots, rows, width, dtype=parallel.compute_dtype)
            with stage.register_forward_pre_hook(lambda *_: ledger.between_passes()):
                engine.forward_backward(batches, works[0].totals)
            del buffers
            own = _own_blocks(ledger, [*weights.trainable.values(), *weights.frozen.values()])
            ledger.label = "optimizer"
            weights.gradient_norm()
            optimizer.step(1, 1.0, 2.0)
            weights.after_update()
            saved = sum(m.nbytes for moments in optimizer.moments.values() for m in (moments[0], *moments))
            return Trace(ledger.events.copy(), ledger.labels, own, saved)


def _fullest(works: Sequence[Work], stages: int) -> tuple[list[Batch], int]:
    """Enough micro-batches for the peak (the second meets the first's gradients), and a step's count."""
    count = max(len(work.batches) for work in works)
    batches = [batch for work in works for batch in work.batches]
    batches.sort(key=lambda batch: (len(batch.input_ids), len(batch.targets)))
    return batches[-1:] * min(count, 2 * stages) if stages > 1 else batches[-min(count, 2) :], count


def _own_blocks(ledger: Ledger, parameters: Sequence[torch.Tensor]) -> set[int | None]:
    own = {block for block, label in enumerate(ledger.labels) if label == "optimizer"}
    for parameter in parameters:
        if parameter.grad is not None and (block := ledger.block_of(parameter.grad)) is not None:
            ledger.labels[block] = "gradients"
            own.add(block)
    return {*own, *map(ledger.block_of, parameters)}
