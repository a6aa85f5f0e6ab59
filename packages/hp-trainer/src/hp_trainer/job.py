"""Everything that is checked and decided before weights load. Nothing here writes to the run's folder."""

import importlib.util
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

import torch

from hp_data import pin_source
from hp_mesh import Device, MeshContext
from hp_models import Method, Stage, StartingWeights, probe
from hp_parallel import ParallelConfig, Plan
from hp_trainer import memory
from hp_trainer.app import App
from hp_trainer.assembly import DTYPES, Assembly, assemble, plan_of
from hp_trainer.config.schema import Config, Graph
from hp_trainer.engine import engine_of
from hp_trainer.errors import InputError
from hp_trainer.events import Callback, import_callback
from hp_trainer.identity import WEIGHTS, identify, refuse_changes
from hp_trainer.inputs import Inputs, read_inputs, repeatable, with_addresses
from hp_trainer.optimizer import Group, group_parameters
from hp_trainer.proof.rehearsal import rehearse
from hp_trainer.run_folder import Checkpoint, Progress, RunFolder, RunRecord
from hp_trainer.schedule import Schedule
from hp_trainer.sharing import tokens_to_share
from hp_trainer.storage import find_start
from hp_trainer.support import Case, check_support


@dataclass(frozen=True)
class LaidOut:
    """A model on `meta`, and how it is to be spread."""

    assembly: Assembly
    plan: Plan
    parallel: ParallelConfig
    micro_batch_tokens: int | None
    groups: list[Group]
    reassemble: Callable[[], Assembly]


@dataclass(frozen=True)
class Job:
    config: Config  # pinned, as config.yaml gets it
    folder: RunFolder
    record: RunRecord
    start: Checkpoint | None
    schedule: Schedule
    inputs: Inputs
    laid_out: LaidOut
    weights: StartingWeights
    callbacks: list[Callback]
    note: str | None  # why the layout could not be tried
    damaged: dict[int, str]  # what is wrong with the checkpoints after `start`, by step

    @property
    def stage(self) -> Stage:
        return self.laid_out.assembly.stage

    @property
    def progress(self) -> Progress:
        return self.start.progress if self.start else Progress()

    def resumed(self, start: Checkpoint | None) -> "Job":
        progress = start.progress if start else Progress()
        schedule = Schedule(
            self.config, self.inputs.dataset.order.epoch_size, progress.step, progress.records
        )
        return replace(self, start=start, schedule=schedule, damaged={})


def prepare(config: Config, mesh: MeshContext, device: Device, app: App | None) -> Job:
    if config.output_dir is None:
        raise InputError("output_dir is missing.\nSet it in the config.")
    folder, resume = RunFolder(Path(config.output_dir)), config.checkpoint.resume
    start, damaged = find_start(folder, resume, mesh)
    earlier = start.record if start else None
    # A run that began in graph mode may go on without it.
    if not start:
        check_sections(config, app)
    callbacks = [import_callback(path) for path in config.training.callbacks]

    # What may have moved on since the run began is taken as it was then.
    today = earlier.today if earlier else mesh.on_first_rank(lambda: date.today().isoformat())
    pinned = dict(earlier.pinned_sources) if earlier else {}

    def pin(address: str) -> str:
        if address not in pinned and (fixed := mesh.on_first_rank(lambda: pin_source(address))) != address:
            pinned[address] = fixed
        return pinned.get(address, address)

    config = with_addresses(config, pin)
    if (
        earlier
        and earlier.revision
        and earlier.model == config.model.name_or_path
        and not config.model.revision
    ):
        config = config.model_copy(
            update={"model": config.model.model_copy(update={"revision": earlier.revision})}
        )

    inputs = read_inputs(config, date.fromisoformat(today), app)
    precision = precision_on(device, config)
    identity = identify(config, inputs, precision=precision, dp_size=mesh.dp.size)
    for key in (
        key for theirs in mesh.gather_objects(identity) for key in identity if theirs[key] != identity[key]
    ):
        raise InputError(f"the ranks differ in {key}.\nGive every machine the same config, model and data.")
    run = start.path.parent.parent if start else folder.path
    if earlier:
        refuse_changes(earlier.identity, identity, run)

    laid = lay_out(config, app, inputs, mesh, device, DTYPES[precision])
    check_watching(config, laid.assembly.stage, mesh.size)
    untried = rehearse(config, inputs.source, laid.assembly.stage.method, mesh, laid.parallel, engine_of(app))

    scratch_seed = config.training.seed if config.model.from_scratch else None
    weights = StartingWeights(inputs.source, laid.assembly.as_in_source, scratch_seed=scratch_seed)
    if scratch_seed is None:
        identity[WEIGHTS] = mesh.on_first_rank(inputs.source.weights_digest)[:16]
        if earlier:
            refuse_changes(earlier.identity, identity, run)

    resumed_from = earlier.resumed_from if earlier else None
    if start and run.resolve() != folder.path.resolve():
        resumed_from = str(Path(resume).expanduser().resolve())
    source = inputs.source
    record = RunRecord(
        identity,
        today,
        source.name,
        source.revision,
        pinned,
        asdict(inputs.edits),
        resumed_from,
        inputs.untrained_tokens,
    )
    progress = start.progress if start else Progress()
    schedule = Schedule(config, inputs.dataset.order.epoch_size, progress.step, progress.records)
    config = repeatable(config, source)
    return Job(
        config,
        folder,
        record,
        start,
        schedule,
        inputs,
        laid,
        weights,
        callbacks,
        untried,
        damaged,
    )


def precision_on(device: Device, config: Config) -> str:
    precision = config.training.precision
    return ("bf16" if device.fast_bf16 else "fp32") if precision == "auto" else precision


def check_sections(config: Config, app: App | None) -> None:
    if config.graph != Graph() and "graph" not in (app.sections if app else ()):
        raise InputError("the graph keys are for graph mode.\nRemove them, or use hp-graph-train.")


def check_watching(config: Config, stage: Stage, world_size: int) -> None:
    """A setting that would watch nothing is a mistake."""
    trained, monitor = [name for name, p in stage.model.named_parameters() if p.requires_grad], config.monitor
    for pattern in monitor.target if monitor.monitor_on else ():
        if not any(re.search(pattern, name) for name in trained):
            raise InputError(
                f"monitor.target: {pattern!r} matches no trainable parameter.\nThey are like {trained[0]}."
            )
    if monitor.embedding_local_norm_threshold and not stage.model.get_input_embeddings().weight.requires_grad:
        raise InputError(
            "monitor.embedding_local_norm_threshold is set, and the embedding is frozen.\nRemove it."
        )
    for key, ranks in {
        "profiler.rank_ids": config.profiler.rank_ids or [0],
        "memory.dump_ranks": config.memory.dump_ranks,
    }.items():
        if ranks and min(ranks) >= world_size:
            raise InputError(f"{key}={ranks} names no rank of these {world_size}.\nRanks count from 0.")
    for module, extra, wanted in (
        ("wandb", "wandb", config.wandb.enabled),
        ("pyiceberg", "iceberg", config.metrics.iceberg),
    ):
        if wanted and importlib.util.find_spec(module) is None:
            raise InputError(f"these metrics need {module}.\nInstall the app's extra {extra}.")


def assemble_for(config: Config, inputs: Inputs, method: Method, dtype: torch.dtype) -> Assembly:
    return assemble(
        config,
        inputs.source.config,
        method,
        dtype=dtype,
        min_vocab_size=inputs.edits.min_vocab_size,
        tokens=inputs.untrained_tokens,
        media=inputs.media is not None,
    )


def lay_out(
    config: Config,
    app: App | None,
    inputs: Inputs,
    mesh: MeshContext,
    device: Device,
    dtype: torch.dtype,
    *,
    optimizer: bool = True,
) -> LaidOut:
    source, layout, longest = inputs.source, mesh.layout, inputs.dataset.longest
    method = mesh.on_first_rank(lambda: probe(source.config, trust_remote_code=source.trust_remote_code))
    make = partial(assemble_for, config, inputs, method, dtype)
    assembly = make()
    check_support(
        Case(config, layout, assembly.stage, longest, inputs.media is not None), app.limits() if app else ()
    )
    plan = plan_of(config, assembly.stage, layout)
    groups = group_parameters(assembly.stage.model, config.optimizer) if optimizer else []
    size = memory.Footprint.of(assembly.stage, plan, layout, dtype, groups)
    memory.check_fit(size, device, config)
    grown = partial(tokens_to_share, config, assembly.stage, inputs.dataset, layout.dp)
    # Rank 0 decides for all: machines may differ, and their collectives must not.
    parallel, tokens = mesh.on_first_rank(lambda: memory.choose(size, device, config, dtype, longest, grown))
    return LaidOut(assembly, plan, parallel, tokens, groups, make)
