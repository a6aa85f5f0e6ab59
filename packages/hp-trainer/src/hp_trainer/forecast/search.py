"""Which layout to use: all are ranked by arithmetic, and the best few are dry-run."""

from dataclasses import dataclass, replace
from functools import cache, partial

import psutil
import torch

from hp_data import Packing
from hp_mesh import Layout, MeshContext, MeshError
from hp_models import Method, ModelError
from hp_parallel import ParallelConfig, Plan
from hp_trainer import memory
from hp_trainer.app import App
from hp_trainer.assembly import DTYPES, layout_of, plan_of
from hp_trainer.config.schema import Config
from hp_trainer.costs import Costs
from hp_trainer.engine import engine_of
from hp_trainer.errors import InputError, first_line
from hp_trainer.feed import Work
from hp_trainer.forecast.dry_run import Trace, dry_run
from hp_trainer.forecast.layouts import Overrides, layouts, overridden
from hp_trainer.forecast.machines import Machines
from hp_trainer.forecast.pace import Pace, pace
from hp_trainer.forecast.workload import Workload, lengths
from hp_trainer.inputs import Inputs
from hp_trainer.job import assemble_for, check_watching, precision_on
from hp_trainer.optimizer import group_parameters
from hp_trainer.saving import MOST_STAGED
from hp_trainer.sharing import tokens_to_share
from hp_trainer.support import Case, check_support

# The rest is for the allocator's slack, the runtime and the collectives' buffers.
USABLE = 0.9
# Each key that departs from plain FSDP has to gain this much.
_WORTH_A_KEY = 1.1
# Once one layout fits, others are dry-run until so many tensors have been made, which takes some seconds.
_TENSORS_TO_SPARE = 10_000
_MOST_DRY_RUNS = 3
# Measured on CPU runs: the holes in glibc's heap, as a share of what a step allocates and frees again,
# and the kernels' code and buffers, which a dry run never loads.
_FRAGMENTATION, _KERNELS = 0.3, 100 << 20


@dataclass(frozen=True)
class Candidate:
    overrides: Overrides
    size: memory.Footprint
    parallel: ParallelConfig
    tokens: int | None
    pace: Pace
    parts: dict[str, float]  # of the peak, in bytes
    room: float
    ruled_out: bool  # by its weights and their state alone, or by a leaner layout's dry run
    tensors: int = 0  # that its dry run made
    note: str | None = None

    @property
    def dry_run(self) -> bool:
        return self.tensors > 0

    @property
    def peak(self) -> float:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.room and not self.ruled_out


def process_memory() -> int:
    """Python, the libraries and the data's index: this process holds what a rank would."""
    return int(psutil.Process().memory_info().rss) + _KERNELS


class Search:
    """For one model and its data. `process` is what a rank holds on a CPU beside its tensors."""

    def __init__(
        self, config: Config, app: App, inputs: Inputs, method: Method, machines: Machines, process: int
    ) -> None:
        self.config, self.app, self.inputs, self.method, self.process = config, app, inputs, method, process
        self.precision = precision_on(machines.one, config)
        self.dtype = DTYPES[self.precision]
        # Any other place holds real weights, so it is the last resort.
        on_meta = overridden(config, {"training.init_device": "meta"})
        self._assemble = partial(assemble_for, on_meta, inputs, method, self.dtype)
        try:
            self.stage = self._assemble().stage
        except ModelError:
            self._assemble = partial(assemble_for, config, inputs, method, self.dtype)
            self.stage = self._assemble().stage
        self._groups = group_parameters(self.stage.model, config.optimizer)
        check_watching(config, self.stage, machines.count)
        self.workload = Workload.of(inputs.dataset, config)
        alone = MeshContext(Layout(), torch.device("cpu"))
        usual = Work.of(self.workload.usual, [], len(inputs.dataset.corpus.names), config, Packing(), alone)
        self._flops_a_token = Costs(self.stage).of_text(usual) / usual.sizes.tokens
        self._grown = cache(partial(tokens_to_share, config, self.stage, inputs.dataset))
        self._plans: dict[object, Plan] = {}

    def least_state(self) -> int:
        """Bytes that all ranks together must hold, whatever the layout."""
        return sum(
            p.numel() * (12 if p.requires_grad else self.dtype.itemsize) for p in self.stage.parameters()
        )

    def ranked(self, machines: Machines) -> list[Candidate]:
        """By arithmetic: those that fit, fastest first, then the others, leanest first."""
        found, refusals = [], []
        for overrides in layouts(self.config, self.stage, machines.count):
            try:
                found.append((self._estimate(overrides, machines), _WORTH_A_KEY ** len(overrides)))
            except (InputError, MeshError, ModelError) as error:
                refusals.append(error)
        if not found:
            raise InputError(str(refusals[0]).replace("--nproc", "--devices"))
        found.sort(key=lambda p: (not p[0].fits, p[1] * p[0].pace.seconds if p[0].fits else p[0].peak))
        return [candidate for candidate, _ in found]

    def checked(self, ranked: list[Candidate], machines: Machines, *, spare: bool) -> list[Candidate]:
        """The same, with the best few dry-run and the one to use first. With `spare`, runners-up too."""
        left, tried = list(ranked), list[Candidate]()
        while left and not left[0].ruled_out and len(tried) < _MOST_DRY_RUNS:
            if any(one.fits and one.dry_run for one in tried):
                if not (spare and left[0].fits and sum(one.tensors for one in tried) < _TENSORS_TO_SPARE):
                    break
            elif tried and not (left[0].fits or any(one.fits for one in tried)):
                break
            elif len(tried) == _MOST_DRY_RUNS - 1:
                # The last try goes to the leanest.
                left.sort(key=lambda one: (one.ruled_out, self._leanest(one, machines).peak))
            one = self._dry_run(first := left.pop(0), machines)
            if not one.fits and (lean := self._leanest(first, machines)).peak < first.peak:
                one = self._dry_run(lean, machines)
            tried.append(one)
        tried.sort(key=lambda one: (not one.fits, not one.dry_run, 0 if one.fits else one.peak))
        if not any(one.fits for one in tried):
            left = [replace(one, ruled_out=True) for one in left]
        return tried + left

    def _leanest(self, one: Candidate, machines: Machines) -> Candidate:
        """The same layout, with each setting that was left on `auto` at its leanest."""
        lean = self._open(one.size.layout, "full", one.tokens and memory.FEWEST_TOKENS, True, False)
        return self._estimate(one.overrides | lean, machines)

    def _open(
        self, layout: Layout, recomputation: str, tokens: int | None, reshard: bool, reduce_once: bool
    ) -> Overrides:
        config, settings = self.config, Overrides()
        if config.activation_checkpointing is None:
            settings["model.activation_checkpointing"] = recomputation
        if tokens and config.training.micro_batch_tokens == "auto":
            settings["training.micro_batch_tokens"] = tokens
        if layout.dp_shard > 1 and layout.pp == 1:
            if config.reshard_after_forward is None:
                settings["fsdp_config.reshard_after_forward"] = reshard
            if config.fsdp_config.reduce_once == "auto":
                settings["fsdp_config.reduce_once"] = reduce_once
        return settings

    def _estimate(self, overrides: Overrides, machines: Machines) -> Candidate:
        """Raises what `train` would for such keys, except that they need too much memory."""
        config, dataset, device = overridden(self.config, overrides), self.inputs.dataset, machines.device
        layout, sizes = layout_of(config, machines.count), config.accelerator
        case = Case(config, layout, self.stage, dataset.longest, self.inputs.media is not None)
        check_support(case, self.app.limits())
        if (key := (layout.tp, layout.pp, layout.ep, sizes.sequence_parallel)) not in self._plans:
            self._plans[key] = plan_of(config, self.stage, layout)
        size = memory.Footprint.of(self.stage, self._plans[key], layout, self.dtype, self._groups)
        parallel, tokens = memory.choose(
            size, device, config, self.dtype, dataset.longest, partial(self._grown, layout.dp)
        )
        usual, fullest = (
            lengths(samples, config, tokens, layout.dp)
            for samples in (self.workload.usual, self.workload.fullest)
        )
        offload = parallel.cpu_offload and not machines.on_cpu
        parts = size.parts(parallel, max(*fullest, dataset.longest), len(fullest), offload=offload)
        parts |= {"process": self.process} if machines.on_cpu else {}
        room = USABLE * machines.memory
        try:
            memory.check_fit(size, device, config)
            ruled_out = not offload and size.state > room
        except InputError:
            ruled_out = True
        rate = machines.tflops(config, self.dtype) * 1e12
        speed = pace(self.stage, size, parallel, usual, self._flops_a_token / rate, machines)
        # Spelled out, since `auto` may mean something else on the machine that trains.
        chosen = self._open(
            layout,
            parallel.activation_checkpointing,
            tokens,
            parallel.reshard_after_forward,
            parallel.reduce_once,
        )
        return Candidate(overrides | chosen, size, parallel, tokens, speed, parts, room, ruled_out)

    def _dry_run(self, one: Candidate, machines: Machines) -> Candidate:
        config, layout = overridden(self.config, one.overrides), one.size.layout
        settings = (config, layout, one.parallel, one.tokens, self.workload, engine_of(self.app))
        # A pipeline's first stage holds the most activations, and its last the head.
        ranks, offload = {0, layout.world_size - layout.world_size // layout.pp}, one.parallel.cpu_offload
        try:
            traces = [
                dry_run(self._assemble().stage, *settings, rank=rank, on_cpu=machines.on_cpu)
                for rank in ranks
            ]
        except Exception as error:  # a model that reads its activations' values may fail in any way
            cause = first_line(error, named=True)[:160]
            return replace(one, note=f"by arithmetic, since it cannot run on fake tensors ({cause})")
        peaks = [
            self._on_cpu(trace, config, machines)
            if machines.on_cpu
            else trace.peak(trace.own if offload else ())
            for trace in traces
        ]
        fullest = max(peaks, key=lambda parts: sum(parts.values()))
        return replace(one, parts=fullest, tensors=sum(len(trace.labels) for trace in traces))

    def _on_cpu(self, trace: Trace, config: Config, machines: Machines) -> dict[str, float]:
        parts = trace.peak()
        parts["process"] = self.process + _FRAGMENTATION * (sum(parts.values()) - trace.at_rest)
        # A save in the background copies the weights and the moments.
        if 0 < config.checkpoint.every_steps < self.workload.steps and config.checkpoint.async_save:
            parts["process"] += trace.saved if trace.saved <= MOST_STAGED * machines.memory else 0
        return parts
