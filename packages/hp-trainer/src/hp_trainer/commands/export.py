"""`export`: a checkpoint as a Hugging Face folder, on one process."""

from pathlib import Path

from hp_models import Method, StartingWeights, TokenizerEdits, export_model
from hp_trainer import checksums
from hp_trainer.assembly import DTYPES, assemble
from hp_trainer.checkpoints import weight_reader
from hp_trainer.config.reading import parse_override, read_saved, validate
from hp_trainer.errors import InputError, TrainingError, as_input_errors
from hp_trainer.identity import WEIGHTS
from hp_trainer.inputs import open_model
from hp_trainer.run_folder import Checkpoint, RunFolder


def export_run(run: Path, to: Path, settings: list[str], *, step: int | None) -> None:
    folder, to = RunFolder(run), to.expanduser()
    steps = folder.steps()
    if not steps:
        raise InputError(f"{run} holds no checkpoint.\nGive the folder that `train --out` named.")
    if step is not None and step not in steps:
        raise InputError(
            f"{run} has no checkpoint of step {step}.\nIt has step {', '.join(map(str, steps))}."
        )
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} exists and is not an empty folder.\nGive another --to, or remove it.")
    checkpoint = Checkpoint.read(folder.checkpoint(step or steps[-1]))
    checksums.require_sound(checkpoint.path)
    config, edits = (
        validate(read_saved(folder.config), map(parse_override, settings)),
        TokenizerEdits(**checkpoint.record.tokenizer_edits),
    )
    with as_input_errors():
        source = open_model(config.model)
        scratch_seed = config.training.seed if config.model.from_scratch else None
        if scratch_seed is None and not source.weights_digest().startswith(
            checkpoint.record.identity[WEIGHTS]
        ):
            raise InputError(
                f"{source.name} no longer holds the weights that this run started from.\n"
                f"Point model.name_or_path in {folder.config} at them."
            )
        tokens = checkpoint.record.untrained_tokens
        # Nothing is computed, so any method that the model can be built with will do.
        method = Method("eager", chunked_head=config.model.mtp_depth > 0)
        made = assemble(config, source.config, method, min_vocab_size=edits.min_vocab_size, tokens=tokens)
        start = StartingWeights(source, made.as_in_source, scratch_seed=scratch_seed)
        dtype = DTYPES[config.checkpoint.export_dtype] if config.checkpoint.export_dtype else None
        try:
            export_model(
                start,
                dict.fromkeys(checkpoint.trained),
                weight_reader(checkpoint),
                to,
                edits=edits,
                dtype=dtype,
                adapter=made.stage.adapter,
                computed_in=DTYPES[checkpoint.record.identity["training.precision"]],
            )
        except OSError as error:
            raise TrainingError(f"{to} cannot be written ({error}).\nGive another --to.") from None
    print(f"Step {checkpoint.progress.step} is in {to}.")
