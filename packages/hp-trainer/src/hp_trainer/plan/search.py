"""Which layout to use: all are ranked by arithmetic, and the best few are dry-run."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import psutil

from hp_base import InputError, first_line
from hp_mesh import Device, Layout
from hp_models import ExecutionPath, ModelError
from hp_parallel import ParallelConfig, Plan
from hp_sampling import first_cache_bytes
from hp_trainer.app import App
from hp_trainer.config.limits import MAX_RANKS
from hp_trainer.config.reading import Overrides, overridden
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData
from hp_trainer.memory import auto
from hp_trainer.memory.estimate import MOST_STAGED, USABLE, Footprint, keys_and_values, tower_bytes_of_a_step
from hp_trainer.memory.fit import SamplingRoom, cache_bytes, check_fit, less_other_models, reference_bytes
from hp_trainer.optim.groups import group_parameters
from hp_trainer.plan.dry_run import Trace, dry_run
from hp_trainer.plan.layouts import layouts
from hp_trainer.plan.machines import Machines
from hp_trainer.plan.pace import Pace, pace
from hp_trainer.plan.workload import Workload, lengths
from hp_trainer.runtime.mesh import layout_of
from hp_trainer.trainer.flops import FlopCounter
from hp_trainer.trainer.model.builder import DTYPES, plan_of, precision_on
from hp_trainer.trainer.model.idle_keys import check_settings
from hp_trainer.trainer.model.support import Case, check_support
from hp_trainer.trainer.setup import frozen_models

# Each key that departs from plain FSDP has to gain this much.
_WORTH_A_KEY = 1.1
# Once one layout fits, others are dry-run until so many tensors have been made, which takes some seconds.
_TENSORS_TO_SPARE = 10_000
_MOST_DRY_RUNS = 3
_FORECAST = (2, 8, 32, 128)  # times the devices
# Measured on CPU runs: the holes in glibc's heap, as a share of what a step allocates and frees again,
# and the kernels' code and buffers, which a dry run never loads.
_FRAGMENTATION, _KERNELS = 0.3, 100 << 20


@dataclass(frozen=True)
class Candidate:
    """One layout with its `auto` settings, its estimated peak memory and its pace."""

    overrides: Overrides
    size: Footprint
    parallel: ParallelConfig
    tokens: int | None
    pace: Pace
    parts: dict[str, float]  # of the peak, in bytes
    room: float
    ruled_out: bool  # by its weights and their state alone, or by a leaner layout's dry run
    host: float  # the bytes of host memory for each rank; on a CPU, the peak
    sampling: float = 0  # the bytes of the sampler's cache, and of a whole model if it must gather one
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


def _total(parts: dict[str, float]) -> float:
    return sum(parts.values())


def _with_sampling(parts: dict[str, float], sampling: float) -> dict[str, float]:
    """The cache is gone before the activations arise, so only what it needs beyond them adds to the peak."""
    return parts | {"cache": max(sampling - parts["activations"], 0)} if sampling else parts


def process_memory() -> int:
    """Return what a rank holds beside tensors, taking this process's libraries and data as the measure."""
    return int(psutil.Process().memory_info().rss) + _KERNELS


class Search:
    """A search over layouts for one model and its data. `process` is the result of `process_memory`."""

    def __init__(
        self,
        config: Config,
        app: App,
        data: TrainingData,
        path: ExecutionPath,
        machines: Machines,
        process: int,
    ) -> None:
        self.config, self.app, self.data, self.path, self.process = config, app, data, path, process
        self.precision = precision_on(machines.one, config)
        self.dtype = DTYPES[self.precision]
        # Any other device holds real weights, so it is the last resort.
        on_meta = overridden(config, {"training.init_device": "meta"})
        self._builder = data.profile.builder(on_meta, data.preprocessor, path, self.dtype)
        try:
            self.model = self._builder.build().trainable
        except ModelError:
            self._builder = replace(self._builder, config=config)
            self.model = self._builder.build().trainable
        tower = tower_bytes_of_a_step(self.model, config, has_algorithm=app.algorithm is not None)
        self._on_host = process + tower  # in any layout
        self._groups = group_parameters(self.model.model, config.optimizer)
        check_settings(config, self.model, machines.count)
        self.workload = Workload.of(data.dataset, config, data.profile)
        usual = self.workload.usual
        self._flops_a_token = FlopCounter(self.model).of_samples(usual) / sum(map(len, usual))
        self._others = frozen = frozen_models(config, app, data.preprocessor, self.dtype)
        for other in self._others:
            other.check(data.profile.longest, self.model)
        read = [one.model for one in frozen] + (
            [self.model] if frozen.asks_reference and not frozen.reference else []
        )
        self._flops_a_token += sum(2 * p.numel() for model in read for p in model.parameters())
        self._grown = cache(partial(data.profile.micro_batch_tokens, config, data.preprocessor, self.model))
        self._plans: dict[object, Plan] = {}

    def least_state(self) -> float:
        """Return the bytes that all ranks together must hold, whatever the layout."""
        return Footprint.of(self.model, Plan(), Layout(), self.dtype, self._groups, self.config).state

    def ranked(self, machines: Machines) -> list[Candidate]:
        """Rank the layouts by arithmetic: those that fit, fastest first, then the others, smallest first."""
        found, refusals = [], []
        for overrides in layouts(self.config, self.model, machines.count):
            try:
                found.append((self._estimate(overrides, machines), _WORTH_A_KEY ** len(overrides)))
            except InputError as error:
                refusals.append(error)
        if not found:
            raise InputError(str(refusals[0]).replace("--nproc", "--devices"))
        found.sort(key=lambda p: (not p[0].fits, p[1] * p[0].pace.seconds if p[0].fits else p[0].peak))
        return [candidate for candidate, _ in found]

    def checked(self, ranked: list[Candidate], machines: Machines, *, spare: bool) -> list[Candidate]:
        """Dry-run the best few, and return all with the one to use first. `spare` checks runners-up too."""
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

    def forecast(self, one: Candidate, machines: Machines) -> list[tuple[Layout, Pace]]:
        """Return the pace of a layout, and on more devices with the same micro-batches on each.

        Those hold replicas of it, or further shards if that is faster. Neither takes more memory.
        """
        config, own = overridden(self.config, one.overrides), one.size.layout
        usual = lengths(self.workload.usual, config, one.tokens, own.dp)
        seconds = self._flops_a_token / (machines.tflops(config, self.dtype) * 1e12)
        plan, found = self._plan(config, own), [(own, one.pace)]
        for times in (times for times in _FORECAST if times * machines.count <= MAX_RANKS):
            sizes = [replace(one.size, layout=replace(own, dp_replicate=times * own.dp_replicate))]
            if own.dp_shard > 1 and not (self.config.dp_shard_size or config.fsdp_config.edp_shard_size):
                wide = replace(own, dp_shard=times * own.dp_shard, edp_shard=times * own.edp_shard)
                sizes.append(Footprint.of(self.model, plan, wide, self.dtype, self._groups, config))
            paces = ((s.layout, pace(self.model, s, one.parallel, usual, seconds, machines)) for s in sizes)
            found.append(min(paces, key=lambda pair: pair[1].seconds))
        return found

    def _plan(self, config: Config, layout: Layout) -> Plan:
        if (
            key := (layout.tp, layout.pp, layout.ep, config.accelerator.sequence_parallel)
        ) not in self._plans:
            self._plans[key] = plan_of(config, self.model, layout)
        return self._plans[key]

    def _leanest(self, one: Candidate, machines: Machines) -> Candidate:
        """Return the same layout, with each setting that was left on `auto` chosen for the least memory."""
        recomputation, chunk = auto.recomputations(one.size, machines.device, self.config)[-1]
        chunk = chunk if chunk < self.data.profile.longest else 0
        lean = self._open(
            one.size.layout, recomputation, chunk, one.tokens and auto.FEWEST_TOKENS, True, False
        )
        return self._estimate(one.overrides | lean, machines)

    def _open(
        self,
        layout: Layout,
        recomputation: str,
        chunk: int,
        tokens: int | None,
        reshard: bool,
        reduce_once: bool,
    ) -> Overrides:
        config, settings = self.config, Overrides()
        if config.activation_checkpointing is None:
            settings["model.activation_checkpointing"] = recomputation
        if chunk and config.model.mlp_chunk_tokens == "auto":
            settings["model.mlp_chunk_tokens"] = chunk
        if tokens and config.training.micro_batch_tokens == "auto":
            settings["training.micro_batch_tokens"] = tokens
        if layout.dp_shard > 1 and layout.pp == 1:
            if config.reshard_after_forward is None:
                settings["fsdp_config.reshard_after_forward"] = reshard
            if config.fsdp_config.reduce_once == "auto":
                settings["fsdp_config.reduce_once"] = reduce_once
        return settings

    def _estimate(self, overrides: Overrides, machines: Machines) -> Candidate:
        """Estimate one layout. It raises what `train` would for these keys, except for a lack of memory."""
        config, longest = overridden(self.config, overrides), self.data.profile.longest
        device = machines.device
        layout = layout_of(config, machines.count)
        case = Case(config, layout, self.model, longest, self._builder.media)
        check_support(case, self.app.limits())
        size = Footprint.of(
            self.model,
            self._plan(config, layout),
            layout,
            self.dtype,
            self._groups,
            config,
            eager=self.app.engine is None,
        )
        others = self._other_models(size, device, config)
        with suppress(InputError):  # Then the layout is listed as one that does not fit.
            device = less_other_models(device, others)
        parallel, tokens = auto.choose(
            size,
            device,
            config,
            self.dtype,
            longest,
            partial(self._grown, layout.dp),
            None,
            self.data.profile.samples_per_record,
        )
        usual, fullest = (
            lengths(samples, config, tokens, layout.dp)
            for samples in (self.workload.usual, self.workload.fullest)
        )
        offload = parallel.cpu_offload and not machines.on_cpu
        most, on_host = max(*fullest, longest), size.keeps_embedding_on_host(parallel, device)
        on_device = size.without_embedding() if on_host else size
        parts = on_device.parts(parallel, most, len(fullest), offload=offload) | others
        offloaded = size.offloaded(most) if parallel.activation_checkpointing == "offload" else 0
        host = self._on_host + offloaded + on_host * size.element * size.embedding + offload * size.state
        if machines.on_cpu:
            parts |= {"process": self._on_host, "activations": parts["activations"] + offloaded}
            host = sum(parts.values())
        sampling = self._sampling_bytes(size, parallel, device, config)
        parts = _with_sampling(parts, sampling)
        room = USABLE * machines.memory
        try:
            check_fit(size, device, config)
            ruled_out = not offload and size.without_embedding().state > room
        except InputError:
            ruled_out = True
        rate = machines.tflops(config, self.dtype) * 1e12
        speed = pace(self.model, size, parallel, usual, self._flops_a_token / rate, machines)
        # Spelled out, since `auto` may mean something else on the machine that trains.
        chosen = self._open(
            layout,
            parallel.activation_checkpointing,
            parallel.mlp_chunk_tokens,
            tokens,
            parallel.reshard_after_forward,
            parallel.reduce_once,
        )
        return Candidate(
            overrides | chosen, size, parallel, tokens, speed, parts, room, ruled_out, host, sampling
        )

    def _sampling_bytes(
        self, size: Footprint, parallel: ParallelConfig, device: Device, config: Config
    ) -> float:
        if not self.data.profile.completions or config.generation.endpoint:
            return 0
        room = SamplingRoom.of(self.model, size, device, config, parallel)
        prompts = math.ceil(config.training.global_batch_size / size.layout.world_size)
        rows = min(prompts * self.data.profile.completions, config.generation.batch_size)
        token = keys_and_values(self.model) * size.element
        row = self.data.profile.longest * token
        # On a CPU, only what is written counts.
        first = 0 if device.traits.is_host else first_cache_bytes(token, device.memory or math.inf)
        bound = cache_bytes(config.generation, room.spare - room.copy, device.torch)
        # A pass over prompts holds one block's MLP at a time, which is about two thirds of its widths.
        read = min(prompts * self.data.profile.longest, device.traits.chunk_tokens)
        prefill = read * size.element * 2 / 3 * size.widths / size.blocks
        return room.copy + prefill + max(min(max(rows * row, first), bound), row)

    def _other_models(self, size: Footprint, device: Device, config: Config) -> dict[str, float]:
        """Return the bytes of a teacher or a reference, which a dry run leaves out."""
        found = {one.key.rpartition(".")[2]: one.bytes_on_device(size.layout) for one in self._others}
        if self._others.reads_initial_weights(self.model, self.data.profile.is_known_ahead):
            kept = reference_bytes(size, device, config, self.data.profile.longest)
            found |= {"reference": kept} if kept else {}
        return found

    def _dry_run(self, one: Candidate, machines: Machines) -> Candidate:
        config, layout = overridden(self._builder.config, one.overrides), one.size.layout
        builder = replace(self._builder, config=config)
        settings = (self.app, self.data, self.workload, layout, one.parallel, one.tokens)
        on_host = one.size.keeps_embedding_on_host(one.parallel, machines.device)
        # A pipeline's first stage holds the most activations, and its last the head.
        ranks, offload = {0, layout.world_size - layout.world_size // layout.pp}, one.parallel.cpu_offload
        try:
            traces = [
                dry_run(builder, *settings, rank=rank, on_cpu=machines.on_cpu, embedding_on_host=on_host)
                for rank in ranks
            ]
        except Exception as error:  # a model that reads its activations' values may fail in any way
            cause = first_line(error, named=True)[:160]
            return replace(one, note=f"by arithmetic, since it cannot run on fake tensors ({cause})")
        tensors = sum(len(trace.labels) for trace in traces)
        others = self._other_models(one.size, machines.device, config)
        if machines.on_cpu:
            parts = max((self._on_cpu(trace, config, machines) for trace in traces), key=_total) | others
            parts = _with_sampling(parts, one.sampling)
            return replace(one, parts=parts, host=_total(parts), tensors=tensors)
        on_device, host = [], 0.0
        for trace in traces:
            away = {*trace.offloaded, trace.embedding, *(trace.own if offload else ())}
            on_device.append(trace.peak(without=away))
            held = _total(trace.as_pinned().peak(without=set(range(len(trace.labels))) - away))
            host = max(host, held + trace.saved * self._saves_in_background(config))
        parts = _with_sampling(max(on_device, key=_total) | others, one.sampling)
        return replace(one, parts=parts, host=self._on_host + host, tensors=tensors)

    def _saves_in_background(self, config: Config) -> bool:
        """Such a save copies the weights and the moments."""
        return 0 < config.checkpoint.every_steps < self.workload.steps and config.checkpoint.async_save

    def _on_cpu(self, trace: Trace, config: Config, machines: Machines) -> dict[str, float]:
        # In the type that it is computed in, an embedding stays in its file.
        mapped = [trace.embedding] if self.data.preprocessor.source.config.dtype == self.dtype else []
        parts = trace.peak(without=mapped)
        parts["process"] = self._on_host + _FRAGMENTATION * (_total(trace.peak()) - trace.at_rest)
        if self._saves_in_background(config):
            parts["process"] += trace.saved if trace.saved <= MOST_STAGED * machines.memory else 0
        return parts
