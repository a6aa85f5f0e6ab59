"""A run's heaviest step, taken on fake tensors."""

import gc
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from hp_kernels.quantized.moments import code_maps
from hp_mesh import Layout, MeshContext, local_part
from hp_parallel import ParallelConfig
from hp_trainer._compat import without_dispatch_modes
from hp_trainer.app import App
from hp_trainer.config.schema import for_trial
from hp_trainer.data.dataset import TrainingData
from hp_trainer.optim.groups import group_parameters
from hp_trainer.plan.fakes import fake_ranks, fake_tensors
from hp_trainer.plan.workload import Workload
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.losses import cross_entropy
from hp_trainer.trainer.model.builder import ModelBuilder
from hp_trainer.trainer.model.spec import ParallelModelSpec
from hp_trainer.trainer.module import TrainModule

PARTS = ("weights", "gradients", "optimizer", "activations")


@dataclass(frozen=True)
class Trace:
    """What one rank allocates and frees."""

    events: list[tuple[int, int]]  # a block, and its size from then on
    labels: list[str]  # each block's, of PARTS
    own: set[int | None]  # the blocks that FSDP can offload
    saved: int  # bytes, in a checkpoint
    offloaded: set[int]  # the activations' blocks on the host
    embedding: int | None  # its block, if it stays on the host

    @property
    def at_rest(self) -> int:
        """The bytes that outlast the step."""
        return sum(dict(self.events).values())

    def as_pinned(self) -> "Trace":
        """Return the trace with each offloaded block rounded up to a power of two, as pinned memory is."""
        events = [
            (block, 1 << (size - 1).bit_length() if size and block in self.offloaded else size)
            for block, size in self.events
        ]
        return replace(self, events=events)

    def peak(self, without: Collection[int | None] = ()) -> dict[str, float]:
        """Return the bytes of each of PARTS at the moment when their sum is largest."""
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
    builder: ModelBuilder,
    app: App,
    data: TrainingData,
    workload: Workload,
    layout: Layout,
    parallel: ParallelConfig,
    tokens: int | None,
    *,
    rank: int,
    on_cpu: bool,
    embedding_on_host: bool,
) -> Trace:
    """Take the heaviest step as one of the layout's ranks, and return what that rank allocated."""
    config = for_trial(builder.config)
    # A step may have nothing to share.
    config = config.model_copy(update={"data": config.data.model_copy(update={"share_prefixes": False})})
    # An accelerator does not take the CPU's fused layers, and its compiler is not counted on.
    parallel = replace(parallel, check_runtime=False, fuse_on_cpu=on_cpu)
    spec = ParallelModelSpec.of(
        replace(builder, config=config), layout, parallel, tokens, data.profile.longest, app
    )
    model, plan, fp8 = spec.model, spec.plan, config.training.low_precision == "fp8"
    groups, media = group_parameters(model.model, config.optimizer), data.preprocessor.media
    spec = replace(spec, groups=groups, fp8=fp8, media=media, embedding_on_host=embedding_on_host)
    if any(group.optimizer == "adamw_8bit" for group in groups):
        code_maps(torch.device("cpu"))  # They are cached, so they must be real.
    with fake_ranks(rank, layout.world_size, even_alone=parallel.cpu_offload):
        mesh = MeshContext(layout, torch.device("cpu"))
        with fake_tensors(on_cpu=on_cpu) as tracker:
            module = TrainModule(spec, mesh, lambda assign, wanted: None)
            moments = list(module.optimizer.moments.values())
            tracker.relabel([moment for own in moments for moment in own], "optimizer")
            gc.collect()
            tracker.label = "activations"
            with without_dispatch_modes():
                batch, count = _fullest(
                    [module.pack(step, data.profile.group_size) for step in workload.heaviest], layout.pp
                )
            # A pipeline has buffers for every micro-batch's state and its gradient, also for those left out.
            width = model.model.config.get_text_config(decoder=True).hidden_size
            rows = (
                len(batch.micro_batches[0].input_ids)
                // layout.cp
                // (layout.tp if plan.sequence_parallel else 1)
            )
            slots = 2 * len(plan.stages) // layout.pp * (count - len(batch.micro_batches))
            buffers = torch.empty(slots, rows, width, dtype=parallel.compute_dtype)
            with model.register_forward_pre_hook(lambda *_: tracker.between_passes()):
                cross_entropy(module, batch)
            del buffers
            parameters = [*module.parameters.trainable.values(), *module.parameters.frozen.values()]
            tracker.relabel([p.grad for p in parameters if p.grad is not None], "gradients")
            own = {block for block, label in enumerate(tracker.labels) if label == "optimizer"}
            held = [*parameters, *(p.grad for p in parameters if p.grad is not None)]
            offloadable = {*own, *map(tracker.block_of, held)}
            del held
            tracker.label = "optimizer"
            module.update(module.optimizer.learning_rates())
            saved = sum(local_part(p).nbytes for p in module.parameters.trainable.values())
            saved += sum(moment.nbytes for own in moments for moment in own)
            on_host = model.frozen.host_embedding
            embedding = None if on_host is None else tracker.block_of(on_host.weight)
            return Trace(
                tracker.events.copy(), tracker.labels, offloadable, saved, tracker.on_host, embedding
            )


def _fullest(batches: Sequence[GlobalBatch], stages: int) -> tuple[GlobalBatch, int]:
    """Return a batch with enough micro-batches for the peak, and how many a real step has.

    Two are needed, since the second meets the first one's gradients.
    """
    count = max(len(batch.micro_batches) for batch in batches)
    every = sorted(
        (one for b in batches for one in b.micro_batches), key=lambda b: (len(b.input_ids), len(b.targets))
    )
    chosen = every[-1:] * min(count, 2 * stages) if stages > 1 else every[-min(count, 2) :]
    return replace(batches[0], micro_batches=chosen), count
