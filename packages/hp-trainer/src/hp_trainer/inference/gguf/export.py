"""Writes model.gguf and its Modelfile. All that can be refused is refused before any weight is read."""

import importlib.util
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date
from itertools import product
from pathlib import Path
from typing import Any

from hp_base import InputError, TrainingError, note
from hp_data import Message, Origin, Record
from hp_models import OutputFolder, PretrainedLoader, PromptDefaults, build_model
from hp_trainer.app import App
from hp_trainer.config.reading import parse_override, read_saved, validate
from hp_trainer.errors import as_input_errors
from hp_trainer.inference.export import claimed, write_checkpoint
from hp_trainer.inference.gguf.architectures import Architecture, add_settings, architecture_of
from hp_trainer.inference.gguf.llama_server import server_options, server_templates, server_variables
from hp_trainer.inference.gguf.modelfile import Turns, modelfile
from hp_trainer.inference.gguf.vocabulary import Vocabulary
from hp_trainer.inference.target import Target, is_run
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.trainer.model.preprocessor import Preprocessor
from hp_trainer.trainer.sampling.ranks import prompter_of

_QUANTIZER = "llama-quantize"
_CHAT = [(role, "a") for role in ("system", "user", "assistant", "user")]
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}},
}


def export_gguf(
    app: App, name: Path, to: Path, settings: list[str], step: int | None, quantize: str | None
) -> list[str]:
    """Convert a model's folder, a run's model/, or a checkpoint if `step` is given or model/ is older.

    Return the options with which llama-server prompts it as it was trained.
    """
    if importlib.util.find_spec("gguf") is None:
        raise InputError(
            "--format gguf needs the package gguf.\nInstall the app's extra gguf, or: pip install gguf"
        )
    if quantize == "q4_k_m" and not shutil.which(_QUANTIZER):
        raise InputError(
            f"q4_k_m needs {_QUANTIZER}, which is not on the PATH.\n"
            "Install llama.cpp, as with `conda install -c conda-forge llama.cpp`, or use --quantize q8_0."
        )
    with claimed(to), as_input_errors():
        if from_checkpoint := _needs_checkpoint(run := RunFolder(name), step, app):
            overrides = [parse_override(setting, app.schema) for setting in settings]
            config = validate(read_saved(run.config, app.schema), overrides, app.schema)
            _Conversion.of(Preprocessor.open(config, date.today(), app.media, to_train=False))
        else:
            target = Target.open(str(name), settings, app.schema)
        try:
            with OutputFolder(to).writing() as draft:
                if from_checkpoint:
                    write_checkpoint(name, draft / "model", settings, app.schema, step)
                    # That model has the command line's keys in it.
                    trust = f"model.trust_remote_code={config.model.trust_remote_code}"
                    target = Target.open(str(draft / "model"), [trust], app.schema)
                preprocessor = Preprocessor.open(target.as_exported, date.today(), app.media, to_train=False)
                if preprocessor.source.continued:
                    raise InputError(f"{name} is an adapter alone.\nName its run, or the merged model.")
                conversion, is_private = _Conversion.of(preprocessor), preprocessor.has_private_prompt
                conversion.write(draft, quantize)
                shutil.rmtree(draft / "model", ignore_errors=True)
                for file in draft.iterdir() if is_private else ():
                    file.chmod(0o600)
        except OSError as error:
            raise TrainingError(
                f"{to} cannot be written ({error}).\nMake room, or give another --to."
            ) from None
    if preprocessor.settings.system and conversion.templates:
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


@dataclass(frozen=True)
class _Conversion:
    preprocessor: Preprocessor
    architecture: Architecture
    vocabulary: Vocabulary
    stops: list[int]
    templates: dict[str, str]
    server_options: list[str]
    modelfile: str
    notes: list[str]

    @classmethod
    def of(cls, preprocessor: Preprocessor) -> "_Conversion":
        architecture, tokenizer = architecture_of(preprocessor.source.config), preprocessor.tokenizer
        defaults = PromptDefaults(preprocessor.settings.system, preprocessor.settings.template_kwargs)
        prompter = prompter_of(replace(preprocessor, settings=replace(preprocessor.settings, system=None)))
        vocabulary = Vocabulary.of(tokenizer, prompter.encode("a", "a plain question").token_ids)

        def render(turns: Turns, **fields: Any) -> str | None:
            messages = tuple(Message(*turn) for turn in turns)
            try:
                text = prompter.text(Record(Origin("."), "messages", messages, **fields))
            except InputError:
                return None
            return text.removeprefix(str(tokenizer.bos_token)) if vocabulary.adds_bos else text

        def some_prompts(variables: Mapping[str, Any]) -> list[str | None]:
            return [
                render(turns, tools=tools, template_kwargs=variables)
                for turns, tools in product((_CHAT[1:2], _CHAT[:2], _CHAT[1:]), ((), (_TOOL,)))
            ]

        # A template may print the EOS token, so that stays the first.
        ends = [tokenizer.eos_token_id, *preprocessor.end_of_turn(), *preprocessor.source.stop_token_ids]
        if not (stops := [token for token in dict.fromkeys(ends) if token is not None]):
            raise InputError("the model has no end token, so a server would not stop.\nSet model.eos_token.")
        texts = [str(tokenizer.decode([token])) for token in stops]
        text, notes = modelfile(render if tokenizer.chat_template else None, defaults.system, texts)
        variables = server_variables(defaults.variables, some_prompts) if tokenizer.chat_template else {}
        templates = server_templates(tokenizer, defaults, variables)
        return cls(
            preprocessor, architecture, vocabulary, stops, templates, server_options(variables), text, notes
        )

    def write(self, folder: Path, quantize: str | None) -> None:
        from gguf import GGUFWriter

        from hp_trainer.inference.gguf.tensors import write_tensors

        source, file = self.preprocessor.source, folder / "model.gguf"
        model = build_model(source.config, trust_remote_code=source.trust_remote_code)
        loader, whole = (
            PretrainedLoader(source, model),
            folder / "whole.gguf" if quantize == "q4_k_m" else file,
        )
        with closing(GGUFWriter(whole, self.architecture.name)) as writer:
            add_settings(writer, self.architecture, source.config)
            self.vocabulary.add_to(writer, source.config.vocab_size, self.stops)
            if self.templates:
                writer.add_chat_template(
                    [{"name": n, "template": text} for n, text in self.templates.items()]
                )
            write_tensors(writer, model, loader, self.architecture, q8_0=quantize == "q8_0")
        if whole != file:
            done = subprocess.run([_QUANTIZER, whole, file, "Q4_K_M"], capture_output=True, check=False)
            if done.returncode:
                said = done.stderr.decode(errors="replace").strip()[-400:]
                raise TrainingError(f"{_QUANTIZER} failed: {said}\nUpdate llama.cpp, or use --quantize q8_0.")
            whole.unlink()
        (folder / "Modelfile").write_text(self.modelfile, encoding="utf-8", newline="\n")
        for text in self.notes:
            note(text)
