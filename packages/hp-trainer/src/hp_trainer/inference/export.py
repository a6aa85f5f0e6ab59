"""`export`: a checkpoint as a Hugging Face folder, on one process, and what other formats start from."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path

from hp_base import PRIVATE, InputError, TrainingError
from hp_models import (
    CardContent,
    ExecutionPath,
    ModelSource,
    OutputFolder,
    TokenizerEdits,
    export_model,
    with_vision_tower,
)
from hp_trainer.app import App
from hp_trainer.checkpoint import checksums
from hp_trainer.checkpoint.identity import differences, identify_model, identify_tokenizer, identify_weights
from hp_trainer.checkpoint.migrations import drop_unread_adapter, upgraded_edits
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.checkpoint.tensors import weight_reader
from hp_trainer.config.reading import parse_override, read_saved, validate
from hp_trainer.config.schema import Config
from hp_trainer.data.trained import remember_export
from hp_trainer.evaluation.card import card_of
from hp_trainer.folder.files import RunFolder
from hp_trainer.inference.target import Target, is_run, with_trained_prompt
from hp_trainer.trainer.exporting import exporting_alone, lock_file, tell_of_system_prompt
from hp_trainer.trainer.model.builder import DTYPES, ModelBuilder
from hp_trainer.trainer.model.preprocessor import Preprocessor, open_model


def export_run(run: Path, to: Path, settings: list[str], schema: type[Config], step: int | None) -> int:
    """Export a step's checkpoint, or the newest, to a new or empty folder, and return its step."""
    with claimed(to):
        step, edits = write_checkpoint(run, to, settings, schema, step)
        remember_export(run, to)
    if edits.system_prompt:
        tell_of_system_prompt(to)
    return step


@contextmanager
def converting(
    app: App,
    name: Path,
    to: Path,
    settings: list[str],
    step: int | None,
    check: Callable[[Preprocessor], object],
) -> Iterator[tuple[Preprocessor, Path, CardContent | None]]:
    """Yield a Hugging Face model to convert, and a draft to write into, which then becomes `to`.

    It is a model's folder, a run's model/, or a checkpoint if `step` is given or model/ is older. `check` may
    refuse the run's base before a checkpoint is written out. A run's model/ also yields its card, since the
    one in that folder may be the user's.
    """
    with claimed(to):
        if from_checkpoint := needs_checkpoint(run := RunFolder(name), step, app):
            overrides = [parse_override(setting, app.schema) for setting in settings]
            config = validate(read_saved(run.config, app.schema), overrides, app.schema)
            check(Preprocessor.open(config, date.today(), app.media_for(config)))
        else:
            target = Target.open(str(name), settings, app.schema)
        with _writing(to), OutputFolder(to).writing() as draft:
            if from_checkpoint:
                write_checkpoint(name, draft / "model", settings, app.schema, step)
                # That model has the command line's keys in it.
                trust = f"model.trust_remote_code={config.model.trust_remote_code}"
                target = Target.open(str(draft / "model"), [trust], app.schema)
            preprocessor = Preprocessor.open(target.as_exported, date.today(), app.media_for(target.config))
            target.require_language_model(preprocessor.source)
            if preprocessor.source.continued:
                raise InputError(f"{name} is an adapter alone.\nName its run, or the merged model.")
            is_private = preprocessor.has_private_prompt
            yield preprocessor, draft, exported_card(run, app.schema) if target.run else None
            shutil.rmtree(draft / "model", ignore_errors=True)
            for file in draft.iterdir() if is_private else ():
                file.chmod(PRIVATE)


@contextmanager
def _writing(to: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(f"{to} cannot be written ({error}).\nMake room, or give another --to.") from None


def needs_checkpoint(run: RunFolder, step: int | None, app: App) -> bool:
    """Return whether a checkpoint is meant: `step` is given, or the run's model/ is missing or older."""
    if not is_run(run):
        if step:
            raise InputError(f"--step picks a run's checkpoint, and {run.path} is no run.\nLeave it out.")
        return False
    exported, newest = run.exported_step(), max(run.steps(), default=0)
    if step or exported is None:
        return True
    return (
        newest > exported
        and validate(read_saved(run.config, app.schema), schema=app.schema).checkpoint.export != "best"
    )


def exported_card(run: RunFolder, schema: type[Config]) -> CardContent:
    """Return the card of a run's model/."""
    return card_of(run, validate(read_saved(run.config, schema), schema=schema), run.exported_step() or 0)


def write_checkpoint(
    run: Path, to: Path, settings: list[str], schema: type[Config], step: int | None
) -> tuple[int, TokenizerEdits]:
    """Write a checkpoint as a model, one tensor at a time. Return its step, and its tokenizer's edits."""
    folder = RunFolder(run)
    steps = folder.steps()
    if not steps:
        raise InputError(f"{run} holds no checkpoint.\nGive the folder that `train --out` named.")
    if step is not None and step not in steps:
        raise InputError(
            f"{run} has no checkpoint of step {step}.\nIt has step {', '.join(map(str, steps))}."
        )
    checkpoint = Checkpoint.read(folder.checkpoint(step or steps[-1]))
    checksums.require_sound(checkpoint.path)
    overrides = [parse_override(setting, schema) for setting in settings]
    saved = read_saved(folder.config, schema)
    config = validate(saved, overrides, schema)
    source = open_model(config.model)
    prompted = validate(with_trained_prompt(saved, checkpoint), overrides, schema)
    edits = upgraded_edits(checkpoint.record.tokenizer_edits, source, config.model.new_tokens)
    edits = replace(
        edits, system_prompt=prompted.data.system, template_kwargs=prompted.model.chat_template_kwargs
    )
    drop_unread_adapter(source, checkpoint.record.identity)
    _refuse_changes(checkpoint, config, source, folder)
    if "processor" in checkpoint.record.identity:
        source.config = with_vision_tower(source.config)
    # Nothing is computed, so any execution path that the model can be built with will do.
    path = ExecutionPath("eager", chunked_head=config.model.mtp_depth > 0)
    rows = checkpoint.record.untrained_tokens
    model, as_in_source = ModelBuilder(
        config, source.config, path, min_vocab_size=edits.min_vocab_size, token_rows=rows, source=source
    ).build()
    seed = config.training.seed if config.model.from_scratch else None
    loader = model.frozen.open(source, as_in_source, seed)
    dtype = DTYPES[config.checkpoint.export_dtype] if config.checkpoint.export_dtype else None
    with _writing(to):
        export_model(
            loader,
            dict.fromkeys(checkpoint.trained),
            weight_reader(checkpoint),
            to,
            edits=edits,
            card=card_of(folder, validate(saved, schema=schema), checkpoint.progress.step),
            dtype=dtype,
            adapter=model.adapter,
            dithered=checkpoint.dithered,
        )
    return checkpoint.progress.step, edits


@contextmanager
def claimed(to: Path) -> Iterator[None]:
    """Keep other exports out of a folder, which must be new or empty."""
    with exporting_alone(to):
        own = (OutputFolder(to).draft.name, lock_file(to).name)  # A killed export may have left a draft.
        if to.exists() and (not to.is_dir() or any(path.name not in own for path in to.iterdir())):
            raise InputError(f"{to} exists and is not an empty folder.\nGive another --to, or remove it.")
        yield


def _refuse_changes(checkpoint: Checkpoint, config: Config, source: ModelSource, folder: RunFolder) -> None:
    """Refuse another model than the one that was trained. Keys about data and training no longer matter."""
    record = checkpoint.record
    if differences(record.identity, identify_weights(config, source)):
        raise InputError(
            f"{source.name} no longer holds the weights that this run started from.\n"
            f"Point model.name_or_path in {folder.config} at them."
        )
    now = identify_model(config, source, record.identity["training.precision"])
    now = {k: v for k, v in now.items() if k.startswith(("model.", "lora.", "training.seed", "model_config"))}
    if changes := differences(record.identity | record.tokenizer, now | identify_tokenizer(source)):
        opening = f"{folder.path} was trained with another model than this export would be made of:"
        raise InputError("\n".join([opening, *changes, "Undo that. The export's own files can be edited."]))
