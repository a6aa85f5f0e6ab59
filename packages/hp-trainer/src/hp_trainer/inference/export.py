"""`export`: a checkpoint as a Hugging Face folder, on one process."""

from pathlib import Path

from hp_models import (
    ExecutionPath,
    ModelSource,
    OutputFolder,
    TokenizerEdits,
    export_model,
    with_vision_tower,
)
from hp_trainer.checkpoint import checksums
from hp_trainer.checkpoint.identity import (
    LATER_KEYS,
    MODEL_CONFIG,
    began_without_adapter,
    differences,
    identify_model,
    identify_tokenizer,
    identify_weights,
)
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.checkpoint.tensors import weight_reader
from hp_trainer.config.reading import parse_override, read_saved, validate
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError, TrainingError, as_input_errors
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.run.folder.identity import PROCESSOR
from hp_trainer.trainer.model.builder import DTYPES, ModelBuilder
from hp_trainer.trainer.model.preprocessor import open_model


def export_run(run: Path, to: Path, settings: list[str], schema: type[Config], step: int | None) -> int:
    """Export a step's checkpoint, or the newest, and return its step. One tensor is held at a time."""
    folder = RunFolder(run)
    steps = folder.steps()
    if not steps:
        raise InputError(f"{run} holds no checkpoint.\nGive the folder that `train --out` named.")
    if step is not None and step not in steps:
        raise InputError(
            f"{run} has no checkpoint of step {step}.\nIt has step {', '.join(map(str, steps))}."
        )
    require_empty(to)
    checkpoint = Checkpoint.read(folder.checkpoint(step or steps[-1]))
    checksums.require_sound(checkpoint.path)
    config = validate(
        read_saved(folder.config, schema), [parse_override(s, schema) for s in settings], schema
    )
    edits = TokenizerEdits(**checkpoint.record.tokenizer_edits)
    with as_input_errors():
        source = open_model(config.model)
        if began_without_adapter(checkpoint.record.identity, source):
            source.adapter_files = []
        _refuse_changes(checkpoint, config, source, folder)
        if PROCESSOR in checkpoint.record.identity:
            source.config = with_vision_tower(source.config)
        # Nothing is computed, so any execution path that the model can be built with will do.
        path, rows = (
            ExecutionPath("eager", chunked_head=config.model.mtp_depth > 0),
            checkpoint.record.untrained_tokens,
        )
        model, as_in_source = ModelBuilder(
            config, source.config, path, min_vocab_size=edits.min_vocab_size, token_rows=rows, source=source
        ).build()
        seed = config.training.seed if config.model.from_scratch else None
        loader = model.frozen.open(source, as_in_source, seed)
        dtype = DTYPES[config.checkpoint.export_dtype] if config.checkpoint.export_dtype else None
        try:
            export_model(
                loader,
                dict.fromkeys(checkpoint.trained),
                weight_reader(checkpoint),
                to,
                edits=edits,
                dtype=dtype,
                adapter=model.adapter,
                computed_in=DTYPES[checkpoint.record.identity["training.precision"]],
            )
        except OSError as error:
            raise TrainingError(
                f"{to} cannot be written ({error}).\nMake room, or give another --to."
            ) from None
    return checkpoint.progress.step


def require_empty(to: Path) -> None:
    draft = OutputFolder(to).draft.name  # which a killed export may have left
    if to.exists() and (not to.is_dir() or any(path.name != draft for path in to.iterdir())):
        raise InputError(f"{to} exists and is not an empty folder.\nGive another --to, or remove it.")


def _refuse_changes(checkpoint: Checkpoint, config: Config, source: ModelSource, folder: RunFolder) -> None:
    """Refuse another model than the one that was trained. Keys about data and training no longer matter."""
    record = checkpoint.record
    if differences(record.identity, identify_weights(config, source)):
        raise InputError(
            f"{source.name} no longer holds the weights that this run started from.\n"
            f"Point model.name_or_path in {folder.config} at them."
        )
    now = identify_model(config, source, record.identity["training.precision"])
    now = {k: v for k, v in now.items() if k.startswith(("model.", "lora.", "training.seed", MODEL_CONFIG))}
    before = LATER_KEYS | record.identity
    if changes := differences(before | record.tokenizer, now | identify_tokenizer(source)):
        opening = f"{folder.path} was trained with another model than this export would be made of:"
        raise InputError("\n".join([opening, *changes, "Undo that. The export's own files can be edited."]))
