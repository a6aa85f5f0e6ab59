"""Everything that is checked and decided before weights load. Nothing here writes to the run's folder."""

from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path

import torch

from hp_data import pin_source
from hp_mesh import Device, MeshContext
from hp_models import Stage, StartingWeights, build_model, freeze, probe
from hp_parallel import ParallelConfig
from hp_trainer import memory
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError
from hp_trainer.events import Callback, import_callback
from hp_trainer.identity import WEIGHTS, identify, refuse_changes
from hp_trainer.inputs import Inputs, read_inputs, repeatable, with_addresses
from hp_trainer.optimizer import Group, group_parameters
from hp_trainer.run_folder import Checkpoint, Progress, RunFolder, RunRecord
from hp_trainer.schedule import Schedule

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Job:
    config: Config  # pinned, as config.yaml gets it
    folder: RunFolder
    record: RunRecord
    start: Checkpoint | None
    schedule: Schedule
    inputs: Inputs
    stage: Stage  # on meta
    weights: StartingWeights
    groups: list[Group]
    parallel: ParallelConfig
    micro_batch_tokens: int | None
    callbacks: list[Callback]

    @property
    def progress(self) -> Progress:
        return self.start.progress if self.start else Progress()


def prepare(config: Config, mesh: MeshContext, device: Device) -> Job:
    if config.output_dir is None:
        raise InputError("output_dir is missing.\nSet it in the config.")
    folder, resume = RunFolder(Path(config.output_dir)), config.checkpoint.resume
    start = mesh.on_first_rank(lambda: folder.starting_point(resume))
    earlier = start.record if start else None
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

    inputs = read_inputs(config, date.fromisoformat(today))
    precision = config.training.precision
    precision = ("bf16" if device.fast_bf16 else "fp32") if precision == "auto" else precision
    identity = identify(config, inputs, precision=precision, dp_size=mesh.dp_size)
    run = start.path.parent.parent if start else folder.path
    refuse_changes(earlier.identity if earlier else {}, identity, run)

    stage = _stage(config, inputs, mesh, DTYPES[precision])
    groups = group_parameters(stage.model, config.optimizer)
    size = memory.Footprint.of(stage, DTYPES[precision])
    memory.check_fit(size, mesh.layout, device, config)
    # Rank 0 decides for all: machines may differ, and their collectives must not.
    parallel, tokens = mesh.on_first_rank(
        lambda: memory.choose(size, mesh.layout, device, config, DTYPES[precision], inputs.dataset.longest)
    )

    scratch_seed = config.training.seed if config.model.from_scratch else None
    weights = StartingWeights(inputs.source, stage.model, scratch_seed=scratch_seed)
    if scratch_seed is None:
        identity[WEIGHTS] = mesh.on_first_rank(inputs.source.weights_digest)[:16]
        refuse_changes(earlier.identity if earlier else {}, identity, run)

    resumed_from = earlier.resumed_from if earlier else None
    if start and run.resolve() != folder.path.resolve():
        resumed_from = str(Path(resume).expanduser().resolve())
    source = inputs.source
    record = RunRecord(
        identity, today, source.name, source.revision, pinned, asdict(inputs.edits), resumed_from
    )
    progress = start.progress if start else Progress()
    schedule = Schedule(config, inputs.dataset.order.epoch_size, progress.step, progress.records)
    config = repeatable(config, source)
    return Job(
        config, folder, record, start, schedule, inputs, stage, weights, groups, parallel, tokens, callbacks
    )


def _stage(config: Config, inputs: Inputs, mesh: MeshContext, dtype: torch.dtype) -> Stage:
    source = inputs.source
    if config.training.init_device not in ("meta", "cpu", mesh.device.type):
        raise InputError(
            f"training.init_device={config.training.init_device} is not this run's device.\nUse meta."
        )
    method = mesh.on_first_rank(lambda: probe(source.config, trust_remote_code=source.trust_remote_code))
    model = build_model(
        source.config,
        attention=method.attention,
        dtype=dtype,
        min_vocab_size=inputs.edits.min_vocab_size,
        init_device=config.training.init_device,
        trust_remote_code=source.trust_remote_code,
    )
    freeze(model, config.model.freeze)
    stage = Stage(model, method)
    if inputs.edits.added_tokens and not model.get_input_embeddings().weight.requires_grad:
        raise InputError(
            "model.freeze holds the embedding, so the new tokens could not be learned.\nLeave it out."
        )
    if stage.family.drops_layers and mesh.layout.dp_shard > 1:
        raise InputError(
            f"{source.name} skips layers at random (layerdrop), which FSDP cannot follow.\n"
            "Set fsdp_config.dp_shard_size=1."
        )
    return stage
