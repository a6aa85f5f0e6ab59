"""All that is checked and decided about a run before weights load. Nothing here writes to its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from hp_base import InputError
from hp_data import DataError, pin_source
from hp_mesh import Device, MeshContext
from hp_models import ModelSource, PretrainedLoader
from hp_trainer.app import App
from hp_trainer.checkpoint.identity import (
    began_without_adapter,
    identify_tokenizer,
    identify_weights,
    require_same_on_all_ranks,
)
from hp_trainer.checkpoint.state import Checkpoint, Progress, RunRecord
from hp_trainer.config.reading import Overrides, overridden
from hp_trainer.config.schema import Config
from hp_trainer.config.version_1 import refuse_unread_keys
from hp_trainer.data.dataset import TrainingData, read_data, with_addresses, with_app_choices
from hp_trainer.data.schedule import Schedule
from hp_trainer.evaluation.rewards import RewardFunctions
from hp_trainer.run.best import Best
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.run.folder.identity import (
    COLUMNS,
    EVALUATION,
    OLD_READER,
    identify_run,
    refuse_changes,
)
from hp_trainer.run.folder.resume import find_start
from hp_trainer.run.scoring import HeldOut
from hp_trainer.telemetry.settings import check_settings
from hp_trainer.trainer.model.builder import DTYPES, precision_on
from hp_trainer.trainer.model.continued import with_adapter_settings
from hp_trainer.trainer.model.spec import ParallelModelSpec, build_spec
from hp_trainer.trainer.parity.startup import check_parity
from hp_trainer.trainer.trainer import Trainer


@dataclass(frozen=True)
class RunSpec:
    """A run that has passed every check."""

    config: Config  # pinned, as config.yaml gets it
    folder: RunFolder
    record: RunRecord
    start: Checkpoint | None
    damaged: dict[int, str]  # what is wrong with the checkpoints after `start`, by step
    data: TrainingData
    model: ParallelModelSpec
    weights: PretrainedLoader
    untried: str | None  # why the layout could not be tried on a tiny model
    held_out: HeldOut | None
    best: Best
    cautions: list[str]  # the algorithm's, about the data
    rewards: RewardFunctions | None

    @property
    def progress(self) -> Progress:
        return self.best.resumed(self.start.progress if self.start else Progress())

    @property
    def schedule(self) -> Schedule:
        """The steps that are left."""
        return Schedule(
            self.config, self.data.dataset.order.epoch_size, self.progress.step, self.progress.records
        )


def prepare(
    config: Config,
    app: App,
    folder: RunFolder,
    mesh: MeshContext,
    device: Device,
    given: Mapping[str, Sequence[Any]],
) -> RunSpec:
    """Find where the run starts, read its data, and check its model, layout and weights.

    `given` has the entries of the keys that may hold functions.
    """
    if app.algorithm and config.training.loss_aggregation == "rank_average":
        raise InputError(
            f"training.loss_aggregation=rank_average is a way to average SFT's loss, and {app.name} has "
            "a loss of its own.\nRemove that key."
        )
    start, damaged = find_start(folder, config.checkpoint.resume, mesh)
    earlier, origin = (start.record, start.path.parent.parent) if start else (None, folder.path)
    if not start:  # A run that began in another app may go on in this one.
        refuse_unread_keys(config.graph, app.sections)
    today = earlier.today if earlier else mesh.on_first_rank(lambda: date.today().isoformat())
    config, pinned = _pinned(config, earlier, mesh)
    try:
        config = with_app_choices(config)
        data, precision = (
            read_data(config, date.fromisoformat(today), app, start),
            precision_on(device, config),
        )
    except DataError as error:
        if earlier and earlier.reader_version == 1:
            raise InputError(
                f"{error}\n{OLD_READER} Its checkpoints still export, and resume once this is settled."
            ) from None
        raise
    if earlier and config.training.precision == "auto":  # This device may have other instructions.
        precision = earlier.identity["training.precision"]
    config = with_adapter_settings(config, data.preprocessor.source)
    source, identity = data.preprocessor.source, identify_run(config, app, data, precision, mesh.dp.size)
    require_same_on_all_ranks(identity, mesh)
    if earlier:
        refuse_changes(earlier, identity, config, origin)
        # Other evaluation data could ask for other rows than the checkpoint has.
        data = replace(data, profile=replace(data.profile, token_rows=earlier.untrained_tokens))

    algorithm = app.algorithm(config) if app.algorithm else None
    cautions = algorithm.review(data.dataset) if algorithm else []
    if rewards := RewardFunctions.of(config, data, given, mesh.rank):
        mesh.on_first_rank(lambda: rewards.try_out(data, config.needs.completions))
        identity |= {
            "the reward functions": list(rewards.weights),
            COLUMNS: mesh.on_first_rank(rewards.identity),
        }
    held_out = HeldOut.of(config, data, given["eval.metrics"], rewards)
    best = Best.of(config, data, held_out, algorithm)
    spec = build_spec(config, app, data.preprocessor, data.profile, mesh, device, DTYPES[precision])
    check_settings(config, spec.model, mesh.size)
    if samples_for := config.needs.sampling or (held_out and "eval.metrics"):
        spec.sampling_room.check(samples_for)
    untried = check_parity(spec, source, mesh, Trainer.from_module)
    if earlier and mesh.on_first_rank(lambda: began_without_adapter(earlier.identity, source)):
        source.adapter_files = []
    weights = spec.open_weights(data.preprocessor)
    identity |= mesh.on_first_rank(lambda: identify_weights(config, source))
    for other in spec.others.values():
        identity |= mesh.on_first_rank(other.identity)
    if earlier:
        refuse_changes(earlier, identity, config, origin)

    resumed_from = earlier.resumed_from if earlier else None
    if origin.resolve() != folder.path.resolve():
        resumed_from = str(Path(config.checkpoint.resume).expanduser().resolve())
    edits, token_rows = asdict(data.profile.edits), data.profile.token_rows
    record = RunRecord(identity, today, *source.asked_for, pinned, edits, resumed_from, token_rows)
    record = replace(
        record, tokenizer=identify_tokenizer(source), reader_version=data.dataset.config.reader_version
    )
    if (
        start
        and start.record.identity.get(EVALUATION) not in (None, identity.get(EVALUATION))
        and EVALUATION in identity
    ):
        # Losses on other evaluation data cannot be compared.
        start = replace(
            start, progress=replace(start.progress, best_eval_loss=None, evaluations_since_best=0)
        )
    config = _repeatable(config, source)
    return RunSpec(
        config,
        folder,
        record,
        start,
        damaged,
        data,
        spec,
        weights,
        untried,
        held_out,
        best,
        cautions,
        rewards,
    )


def _pinned(config: Config, earlier: RunRecord | None, mesh: MeshContext) -> tuple[Config, dict[str, str]]:
    """Fix the versions of the tables and the model, as they were when the run began.

    Also return the tables'.
    """
    pinned = dict(earlier.pinned_sources) if earlier else {}

    def pin(address: str) -> str:
        if address not in pinned and (fixed := mesh.on_first_rank(lambda: pin_source(address))) != address:
            pinned[address] = fixed
        return pinned.get(address, address)

    config, model = with_addresses(config, pin), config.model
    if earlier and earlier.revision and earlier.model == model.name_or_path and not model.revision:
        config = config.model_copy(update={"model": model.model_copy(update={"revision": earlier.revision})})
    return config, pinned


def _repeatable(config: Config, source: ModelSource) -> Config:
    """Return the config with the model's revision pinned, and with paths that hold from any folder."""

    def absolute(path: str) -> str:
        return path if "://" in path else str(Path(path).expanduser().absolute())

    name, revision = source.asked_for
    model = {"revision": revision} if revision else {"name_or_path": absolute(name)}
    template, media_root = config.model.chat_template, config.data.media_root
    if template and template != "chatml" and Path(template).expanduser().exists():
        model["chat_template"] = absolute(template)

    def located(metric: str) -> str:
        file, _, name = metric.rpartition(":")
        return f"{absolute(file)}:{name}" if file.endswith(".py") else metric

    update = {
        "eval": config.eval.model_copy(update={"metrics": list(map(located, config.eval.metrics))}),
        "model": config.model.model_copy(update=model),
        "data": config.data.model_copy(update={"media_root": media_root and absolute(media_root)}),
        "checkpoint": config.checkpoint.model_copy(update={"allow_changed_data": False}),
        "output_dir": absolute(str(config.output_dir)),
    }
    config = with_addresses(config.model_copy(update=update), absolute)
    folders = (other for other in config.needs.other_models if Path(other.name_or_path).expanduser().is_dir())
    of_the_app: Overrides = {other.key: absolute(other.name_or_path) for other in folders}
    if rewards := config.needs.rewards:
        of_the_app[rewards.key] = list(map(located, rewards.functions))
    return overridden(config, of_the_app) if of_the_app else config
