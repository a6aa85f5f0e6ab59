"""Writes model.gguf and its Modelfile. All that can be refused is refused before any weight is read."""

import importlib.util
import shutil
import subprocess
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from hp_data import Message, Origin, Record
from hp_mesh import choose_device
from hp_models import OutputFolder, PretrainedLoader, build_model
from hp_trainer.app import App
from hp_trainer.config.reading import parse_override, read_saved, validate
from hp_trainer.errors import InputError, TrainingError, as_input_errors
from hp_trainer.inference.export import export_run, require_empty
from hp_trainer.inference.generator import Generator
from hp_trainer.inference.gguf.architectures import Architecture, add_settings, architecture_of
from hp_trainer.inference.gguf.modelfile import Turns, modelfile
from hp_trainer.inference.gguf.vocabulary import Vocabulary
from hp_trainer.inference.target import Target, is_run
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.runtime.console import note
from hp_trainer.trainer.model.preprocessor import Preprocessor
from hp_trainer.trainer.sampling.ranks import prompter_of

_QUANTIZER = "llama-quantize"


def export_gguf(
    app: App, name: Path, to: Path, settings: list[str], step: int | None, quantize: str | None
) -> None:
    """Convert a model's folder, a run's model/, or a checkpoint if `step` is given or model/ is older."""
    if importlib.util.find_spec("gguf") is None:
        raise InputError(
            "--format gguf needs the package gguf.\nInstall the app's extra gguf, or: pip install gguf"
        )
    if quantize == "q4_k_m" and not shutil.which(_QUANTIZER):
        raise InputError(
            f"q4_k_m needs {_QUANTIZER}, which is not on the PATH.\n"
            "Install llama.cpp, as with `conda install -c conda-forge llama.cpp`, or use --quantize q8_0."
        )
    require_empty(to)
    with as_input_errors():
        if from_checkpoint := _needs_checkpoint(run := RunFolder(name), step, app):
            overrides = [parse_override(setting, app.schema) for setting in settings]
            config = validate(read_saved(run.config, app.schema), overrides, app.schema)
            _Conversion.of(Preprocessor.open(config, date.today(), app.media), None)
        else:
            target = Target.open(str(name), settings, app.schema)
            config, model = target.config, target.model
        try:
            with OutputFolder(to).writing() as draft:
                if from_checkpoint:
                    export_run(name, Path(model := str(draft / "model")), settings, app.schema, step)
                generator = Generator(model, config, choose_device("cpu"), app.media)
                if generator.adapter:
                    raise InputError(f"{name} is an adapter alone.\nName its run, or the merged model.")
                _Conversion.of(generator.preprocessor, generator.prompter.settings.system).write(
                    draft, quantize
                )
                shutil.rmtree(draft / "model", ignore_errors=True)
        except OSError as error:
            raise TrainingError(
                f"{to} cannot be written ({error}).\nMake room, or give another --to."
            ) from None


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
    modelfile: str
    notes: list[str]

    @classmethod
    def of(cls, preprocessor: Preprocessor, system: str | None) -> "_Conversion":
        architecture, tokenizer = architecture_of(preprocessor.source.config), preprocessor.tokenizer
        prompter = prompter_of(replace(preprocessor, settings=replace(preprocessor.settings, system=None)))
        vocabulary = Vocabulary.of(tokenizer, prompter.encode("a", "a plain question").token_ids)

        def render(turns: Turns) -> str | None:
            try:
                text = prompter.text(Record(Origin("."), "messages", tuple(Message(*turn) for turn in turns)))
            except InputError:
                return None
            return text.removeprefix(str(tokenizer.bos_token)) if vocabulary.adds_bos else text

        # A template may print the EOS token, so that stays the first.
        ends = [tokenizer.eos_token_id, *preprocessor.end_of_turn(), *preprocessor.source.stop_token_ids]
        if not (stops := [token for token in dict.fromkeys(ends) if token is not None]):
            raise InputError("the model has no end token, so a server would not stop.\nSet model.eos_token.")
        texts = [str(tokenizer.decode([token])) for token in stops]
        text, notes = modelfile(render if tokenizer.chat_template else None, system, texts)
        return cls(preprocessor, architecture, vocabulary, stops, text, notes)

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
