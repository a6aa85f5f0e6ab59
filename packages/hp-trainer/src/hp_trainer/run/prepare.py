"""All that is checked and decided about a run before weights load. Nothing here writes to its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from hp_base import InputError, first_line
from hp_data import DataError, pin_source
from hp_mesh import Device, MeshContext
from hp_models import ModelSource
from hp_sampling import Scorer
from hp_trainer.algorithm import SFT, Algorithm, RunContext
from hp_trainer.app import App
from hp_trainer.checkpoint.identity import identify_tokenizer, identify_weights, require_same_on_all_ranks
from hp_trainer.checkpoint.migrations import OLD_READER, drop_unread_adapter
from hp_trainer.checkpoint.state import Checkpoint, Progress, RunRecord
from hp_trainer.choices.choices import Choices
from hp_trainer.choices.from_data import read_and_choose
from hp_trainer.choices.from_model import with_best_step, with_rate, without_scores
from hp_trainer.config.reading import Overrides, overridden
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData, with_addresses, with_app_choices
from hp_trainer.data.schedule import Schedule, schedule_after
from hp_trainer.errors import NeedsPostTraining
from hp_trainer.evaluation.best import Best
from hp_trainer.evaluation.held_out import HeldOut
from hp_trainer.evaluation.scorers import MODEL, Scorers, is_model
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.identity import identify_run, refuse_changes
from hp_trainer.folder.resume import find_start
from hp_trainer.runtime.supervisor import Supervisor
from hp_trainer.trainer.model.builder import DTYPES, precision_on, with_adapter_settings
from hp_trainer.trainer.model.idle_keys import check_settings
from hp_trainer.trainer.model.spec import ParallelModelSpec
from hp_trainer.trainer.setup import Setup, resolve_model

Functions = Mapping[str, Sequence[Any]]  # the entries of the keys that may hold functions


@dataclass(frozen=True)
class RunSpec:
    """A run that has passed every check."""

    config: Config  # pinned, as config.yaml gets it
    folder: RunFolder
    record: RunRecord
    damaged: dict[int, str]  # what is wrong with the checkpoints after `setup.start`, by step
    data: TrainingData
    algorithm: Algorithm
    setup: Setup
    device: Device
    supervisor: Supervisor
    held_out: HeldOut | None
    best: Best
    cautions: list[str]  # the algorithm's, about the data
    choices: Choices
    scorers: Scorers

    @property
    def progress(self) -> Progress:
        return self.best.resumed(self.setup.start.progress if self.setup.start else Progress())

    @property
    def schedule(self) -> Schedule:
        """The steps that are left."""
        return self.schedule_after(self.progress)

    def schedule_after(self, progress: Progress) -> Schedule:
        return schedule_after(progress, self.config, self.data.dataset)

    @property
    def best_step(self) -> int | None:
        """The step that is exported under `checkpoint.export=best`."""
        return self.folder.exported_step() if self.config.checkpoint.export == "best" else None


def prepare(
    config: Config, app: App, folder: RunFolder, supervisor: Supervisor, device: Device, functions: Functions
) -> RunSpec:
    """Find where the run starts, read its data, and check its method, model, layout and weights."""
    if app.algorithm and config.training.loss_aggregation == "rank_average":
        raise InputError(
            f"training.loss_aggregation=rank_average is a way to average SFT's loss, and {app.name} has "
            "a loss of its own.\nRemove that key."
        )
    mesh = supervisor.mesh
    start, damaged = find_start(folder, config.checkpoint.resume, mesh)
    earlier, origin = (start.record, start.path.parent.parent) if start else (None, folder.path)
    config, pinned = _pinned(config, earlier, mesh)
    choices, data = _read(config, app, start, mesh)
    config = choices.config
    source, precision = data.preprocessor.source, precision_on(device, config)
    if earlier and config.training.precision == "auto":  # This device may have other instructions.
        precision = earlier.identity["training.precision"]
    identity = identify_run(config, app, data, precision, mesh.dp.size)
    require_same_on_all_ranks(identity, mesh)
    refuse_changes(earlier, identity, config, origin)

    algorithm, scorers = (app.algorithm or SFT)(config), Scorers(config, mesh.device)
    algorithm.start(RunContext(data.dataset, data.prompt_format, mesh, functions, supervisor.score, scorers))
    cautions = algorithm.review(data.dataset)
    choices, held_out = _held_out(choices, data, scorers(functions["eval.metrics"]), algorithm)
    best_of = partial(Best.of, data=data, algorithm=algorithm if app.algorithm else None)
    best_of(config, held_out=held_out)  # Its refusals come before the download.

    spec, notes = resolve_model(config, app, data.preprocessor, data.profile, mesh, device, DTYPES[precision])
    check_settings(config, spec.model, mesh.size)
    if held_out and "eval.in_training" not in choices.keys:
        spec.sampling_room.check("eval.metrics")
    elif held_out and not (start or spec.sampling_room.fits):
        choices, held_out = without_scores(choices, "the whole model does not fit one device"), None
    if earlier:
        drop_unread_adapter(source, earlier.identity)
    loader = spec.open_weights(data.preprocessor, mesh.device)

    choices = with_rate(choices, spec, loader, data.dataset, mesh)
    scores = held_out.metrics if held_out else []
    choices = with_best_step(
        choices, data.dataset, scores, algorithm.greater_is_better if app.algorithm else None
    )
    config = choices.config
    spec, best = spec.with_rates_of(config), best_of(config, held_out=held_out)
    identity = identify_run(config, app, data, precision, mesh.dp.size)
    identity |= {**algorithm.identity, **mesh.on_first_rank(lambda: identify_weights(config, source))}
    for other in spec.frozen:
        identity |= mesh.on_first_rank(other.identity)
    refuse_changes(earlier, identity, config, origin)

    record, start = _record(identity, data, pinned, start, folder, config), _comparable(start, identity)
    record = replace(record, chosen=earlier.chosen if earlier else dict(choices.keys))
    setup = Setup(
        spec, mesh, data.preprocessor, data.profile, loader, notes, data.profile.edits, start, supervisor
    )
    config = _repeatable(config, source, spec)
    judging = held_out, best, cautions, choices, scorers
    return RunSpec(config, folder, record, damaged, data, algorithm, setup, device, supervisor, *judging)


def _read(
    config: Config, app: App, start: Checkpoint | None, mesh: MeshContext
) -> tuple[Choices, TrainingData]:
    """Read the data as on the run's first day, with the keys that follow from it."""
    today = date.fromisoformat(start.record.today) if start else mesh.on_first_rank(date.today)
    try:
        choices, data = read_and_choose(with_app_choices(config, app, start), today, app, start, mesh)
    except (DataError, NeedsPostTraining) as error:
        if start and start.record.reader_version == 1:
            raise InputError(
                f"{error}\n{OLD_READER} Its checkpoints still export, and resume once this is settled."
            ) from None
        raise
    if start:  # Other evaluation data could ask for other rows than the checkpoint has.
        data = replace(data, profile=replace(data.profile, token_rows=start.record.untrained_tokens))
    return replace(choices, config=with_adapter_settings(choices.config, data.preprocessor.source)), data


def _held_out(
    choices: Choices, data: TrainingData, scorer: Scorer, algorithm: Algorithm
) -> tuple[Choices, HeldOut | None]:
    """Scores that nobody asked for must not keep a run from training."""
    is_asked = bool(scorer.functions)
    try:
        return choices, HeldOut.of(choices.config, data, scorer, algorithm.scorer)
    except InputError as error:
        if is_asked or not (choices.survey and "eval.in_training" in choices.keys):
            raise
        return without_scores(choices, first_line(error)), None


def _record(
    identity: dict[str, Any],
    data: TrainingData,
    pinned: dict[str, str],
    start: Checkpoint | None,
    folder: RunFolder,
    config: Config,
) -> RunRecord:
    source, settings, resumed_from = data.preprocessor.source, data.preprocessor.settings, None
    if start:
        branches = start.path.parent.parent.resolve() != folder.path.resolve()
        resumed_from = (
            str(Path(config.checkpoint.resume).expanduser().resolve())
            if branches
            else start.record.resumed_from
        )
    edits, rows = asdict(data.profile.edits), data.profile.token_rows
    record = RunRecord(
        identity, settings.today.isoformat(), *source.asked_for, pinned, edits, resumed_from, rows
    )
    return replace(record, tokenizer=identify_tokenizer(source), reader_version=settings.reader_version)


def _comparable(start: Checkpoint | None, identity: Mapping[str, Any]) -> Checkpoint | None:
    """Forget a best loss that was measured on other evaluation data."""
    before, now = start and start.record.identity.get("evaluation"), identity.get("evaluation")
    if start and before and now and before != now:
        return replace(start, progress=replace(start.progress, best_eval_loss=None, evaluations_since_best=0))
    return start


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


def _repeatable(config: Config, source: ModelSource, spec: ParallelModelSpec) -> Config:
    """Return the config with the model's revision pinned, and with paths that hold from any folder."""

    def absolute(path: str) -> str:
        return path if "://" in path else str(Path(path).expanduser().absolute())

    name, revision = source.asked_for
    model = {"revision": revision} if revision else {"name_or_path": absolute(name)}
    template, media_root = config.model.chat_template, config.data.media_root
    if template and template != "chatml" and Path(template).expanduser().exists():
        model["chat_template"] = absolute(template)

    def if_local(name: str) -> str:
        return absolute(name) if Path(name).expanduser().is_dir() else name

    def located(entry: Any) -> Any:
        if isinstance(entry, list):
            return list(map(located, entry))
        if entry.startswith(MODEL) and is_model(entry):
            return MODEL + if_local(entry.removeprefix(MODEL))
        file, colon, name = (entry, "", "") if entry.endswith(".py") else entry.rpartition(":")
        return f"{absolute(file)}{colon}{name}" if file.endswith(".py") else entry

    update = {
        "eval": config.eval.model_copy(update={"metrics": located(config.eval.metrics)}),
        "model": config.model.model_copy(update=model),
        "data": config.data.model_copy(update={"media_root": media_root and absolute(media_root)}),
        "checkpoint": config.checkpoint.model_copy(update={"allow_changed_data": False}),
        "output_dir": absolute(str(config.output_dir)),
    }
    config = with_addresses(config.model_copy(update=update), absolute)
    values = config.flat()
    further: Overrides = {key: located(values[key]) for key in config.function_keys if values[key]}
    if config.judge.model:
        further["judge.model"] = if_local(config.judge.model)
    for other in spec.frozen:
        if Path(name := other.builder.config.model.name_or_path).expanduser().is_dir():
            further[other.key] = absolute(name)
    return overridden(config, further) if further else config
