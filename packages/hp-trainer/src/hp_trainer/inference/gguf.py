"""`export --format gguf`: which of a run's models is converted, and how it is prompted."""

import shutil
from datetime import date
from pathlib import Path

from hp_base import PRIVATE, InputError, TrainingError, note
from hp_data import servable_template
from hp_models import GgufExport, OutputFolder
from hp_trainer.app import App
from hp_trainer.config.reading import parse_override, read_saved, validate
from hp_trainer.folder.files import RunFolder
from hp_trainer.inference.export import claimed, write_checkpoint
from hp_trainer.inference.target import Target, is_run
from hp_trainer.trainer.model.preprocessor import Preprocessor


def export_gguf(
    app: App, name: Path, to: Path, settings: list[str], step: int | None, quantize: str | None
) -> list[str]:
    """Convert a model's folder, a run's model/, or a checkpoint if `step` is given or model/ is older.

    Return the options with which llama-server prompts it as it was trained.
    """

    def conversion_of(preprocessor: Preprocessor) -> GgufExport:
        return GgufExport(preprocessor.source, preprocessor.prompt_format(), quantize, servable_template)

    GgufExport.require_tools(quantize)
    with claimed(to):
        if from_checkpoint := _needs_checkpoint(run := RunFolder(name), step, app):
            overrides = [parse_override(setting, app.schema) for setting in settings]
            config = validate(read_saved(run.config, app.schema), overrides, app.schema)
            conversion_of(Preprocessor.open(config, date.today(), app.media))
        else:
            target = Target.open(str(name), settings, app.schema)
        try:
            with OutputFolder(to).writing() as draft:
                if from_checkpoint:
                    write_checkpoint(name, draft / "model", settings, app.schema, step)
                    # That model has the command line's keys in it.
                    trust = f"model.trust_remote_code={config.model.trust_remote_code}"
                    target = Target.open(str(draft / "model"), [trust], app.schema)
                preprocessor = Preprocessor.open(target.as_exported, date.today(), app.media)
                if preprocessor.source.continued:
                    raise InputError(f"{name} is an adapter alone.\nName its run, or the merged model.")
                conversion, is_private = conversion_of(preprocessor), preprocessor.has_private_prompt
                conversion.write(draft)
                shutil.rmtree(draft / "model", ignore_errors=True)
                for file in draft.iterdir() if is_private else ():
                    file.chmod(PRIVATE)
        except OSError as error:
            raise TrainingError(
                f"{to} cannot be written ({error}).\nMake room, or give another --to."
            ) from None
    for text in conversion.notes:
        note(text)
    if preprocessor.settings.system and preprocessor.tokenizer.chat_template:
        note("the system prompt is stored in the chat template in model.gguf, and in the Modelfile")
    return conversion.server_options


def _needs_checkpoint(run: RunFolder, step: int | None, app: App) -> bool:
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
