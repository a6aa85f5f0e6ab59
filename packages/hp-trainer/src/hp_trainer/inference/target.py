"""What `chat`, `eval` and a GGUF export are pointed at: a run, a model or an adapter."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hp_base import InputError
from hp_models import ModelSource, is_classifier
from hp_trainer.checkpoint.state import Checkpoint, read_versioned
from hp_trainer.config.reading import NO_SOURCE, parse_override, read_saved, validate
from hp_trainer.config.schema import Config
from hp_trainer.folder.files import SWEEP, RunFolder
from hp_trainer.folder.ownership import is_foreign

Setting = str | tuple[str, Any]  # KEY=VALUE from a command line, or a dotted key and its value

# These keys of `data` choose or decode the records of the training's own files, and say nothing of another.
_ABOUT_THE_FILE = ("max_records", "encoding", "sheet", "text_unit", "on_error")


@dataclass(frozen=True)
class Target:
    """A model's name or folder, the config that says how to prompt it, and the run that it came from."""

    model: str
    config: Config
    run: RunFolder | None
    asked: frozenset[str]  # the dotted keys that the command line or the call set

    @classmethod
    def open(
        cls, name: str, settings: Sequence[Setting], schema: type[Config], other_data: bool = False
    ) -> "Target":
        """Open `name` with some keys set. `other_data` says that --data names a file."""
        if stray := next(
            (setting for setting in settings if isinstance(setting, str) and "=" not in setting), None
        ):
            raise InputError(
                f"{stray!r} is not KEY=VALUE.\nPut a message after --prompt, a file after --data."
            )
        overrides = [parse_override(one, schema) if isinstance(one, str) else one for one in settings]
        asked = frozenset(_dotted_keys(overrides))
        name = name if (winner := winner_of(Path(name))) == Path(name) else str(winner)
        if not is_run(folder := RunFolder(Path(name))):
            content = {"model": {"name_or_path": name}, "data": {"source": NO_SOURCE}}
            return cls(name, validate(content, overrides, schema), None, asked)
        if not (folder.model / "config.json").is_file():
            raise InputError(
                f"{name} has no exported model yet.\nFinish the run, or `export` it and name that."
            )
        saved = read_saved(folder.config, schema)
        if other_data and isinstance(data := saved.get("data"), dict):
            saved["data"] = {key: value for key, value in data.items() if key not in _ABOUT_THE_FILE}
        with suppress(InputError, IndexError, TypeError):
            saved = with_trained_prompt(saved, Checkpoint.read(folder.checkpoint(folder.steps()[-1])))
        return cls(str(folder.model), validate(saved, overrides, schema), folder, asked)

    def require_language_model(self, source: ModelSource) -> None:
        if source.continued and source.continued.is_classifier:
            raise InputError(f"{self.model} is a reward model's adapter.\nName its run, or the merged model.")
        if is_classifier(source.config):
            raise InputError(
                f"{self.model} is a reward model, which writes no text.\n"
                "`eval` gives its accuracy on pairs, and model:FOLDER scores other models' answers with it."
            )

    @property
    def as_exported(self) -> Config:
        """The config with which `Preprocessor.open` opens `model`, whose files have what training changed."""
        model: dict[str, Any] = {"name_or_path": self.model, "new_tokens": [], "eos_token": None}
        model |= {key: None for key in ("revision", "chat_template") if f"model.{key}" not in self.asked}
        data = {} if "data.tool_format" in self.asked else {"tool_format": "template"}
        return self.config.model_copy(
            update={
                "model": self.config.model.model_copy(update=model),
                "data": self.config.data.model_copy(update=data),
            }
        )


def _dotted_keys(settings: Iterable[tuple[str, Any]]) -> Iterator[str]:
    """Yield each key, the keys in a mapping that it is set to, and those that hold it, but no section."""
    for key, value in settings:
        parts = key.split(".")
        yield from (".".join(parts[:count]) for count in range(2, len(parts)))
        if len(parts) > 1 or not isinstance(value, dict):
            yield key
        if isinstance(value, dict):
            yield from _dotted_keys((f"{key}.{inner}", item) for inner, item in value.items())


def with_trained_prompt(saved: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Return a run's saved config with the system prompt and the template variables of its exports.

    Those may have come from its records, or from the model that it began with.
    """
    edits, keys = checkpoint.record.tokenizer_edits, dict[str, Any]()
    if edits.get("system_prompt"):
        keys["data"] = {**saved.get("data", {}), "system": edits["system_prompt"]}
    if edits.get("template_kwargs"):
        keys["model"] = {**saved.get("model", {}), "chat_template_kwargs": edits["template_kwargs"]}
    return saved | keys


def is_run(folder: RunFolder) -> bool:
    # A run may have been written into the folder of the model that it began with.
    marked = (folder.path / "run.json").is_file() or not (folder.path / "config.json").is_file()
    return marked and folder.config.is_file()


def winner_of(folder: Path) -> Path:
    """Return the winning run of a finished sweep's folder, and any other folder itself."""
    if not (file := folder.expanduser() / SWEEP).is_file() or is_foreign(file):
        return folder
    if not (best := read_versioned(file).get("best")):
        raise InputError(f"the sweep in {folder} has no winner yet.\nRun its command again to finish it.")
    run = folder / "runs" / Path(best).name
    return run if run.expanduser().is_dir() else folder / "model"
