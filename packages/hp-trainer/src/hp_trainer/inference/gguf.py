"""`export --format gguf`: hp-models' writer, with the prompt format that the model was trained on."""

from pathlib import Path

from hp_base import note
from hp_data import servable_template
from hp_models import GgufExport
from hp_trainer.app import App
from hp_trainer.inference.export import converting
from hp_trainer.trainer.model.preprocessor import Preprocessor


def export_gguf(
    app: App, name: Path, to: Path, settings: list[str], step: int | None, quantize: str | None
) -> list[str]:
    """Write the files, and return the options with which llama-server prompts the model as it was trained."""

    def conversion_of(preprocessor: Preprocessor) -> GgufExport:
        return GgufExport(preprocessor.source, preprocessor.prompt_format(), quantize, servable_template)

    GgufExport.require_tools(quantize)
    with converting(app, name, to, settings, step, check=conversion_of) as (preprocessor, draft, card):
        (conversion := conversion_of(preprocessor)).write(draft, card)
    for text in conversion.notes:
        note(text)
    if preprocessor.settings.system and preprocessor.tokenizer.chat_template:
        note("the system prompt is stored in the chat template in model.gguf, and in the Modelfile")
    return conversion.server_options
