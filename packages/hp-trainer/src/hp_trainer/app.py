"""The record that an app hands to hp-trainer. Importing this loads no torch."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hp_base import cache_root
from hp_trainer.config.schema import Config, config_class
from hp_trainer.config.values import AppSection

if TYPE_CHECKING:
    from hp_trainer.algorithm import Algorithm
    from hp_trainer.trainer.engine import EngineFactory
    from hp_trainer.trainer.model.preprocessor import MediaFactory
    from hp_trainer.trainer.model.support import Limit


@dataclass(frozen=True)
class Example:
    """A config with its data, which `--example NAME` runs."""

    config: Path  # `{here}` in it stands for the folder of its data
    prompt: str | None = None  # a held-out prompt, answered before and after training
    image: str | None = None  # a file in the data's folder that goes with the prompt
    make_data: Callable[[], Iterable[tuple[str, bytes]]] | None = None  # None: the files lie beside `config`

    @cached_property
    def folder(self) -> Path:
        """The folder of the example's data. Generated data is written to hp's cache."""
        if self.make_data is None:
            return self.config.parent
        files = dict(self.make_data())
        folder = cache_root() / "examples" / hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
        folder.mkdir(parents=True, exist_ok=True)
        for name in (name for name in files if not (folder / name).exists()):
            # Several ranks may write at once.
            (draft := folder / f".{name}.{os.getpid()}").write_bytes(files[name])
            draft.replace(folder / name)
        return folder

    def text(self) -> str:
        """Return the config's YAML, with the data's folder filled in."""
        # Inside single quotes, YAML escapes only the quote.
        here = self.folder.as_posix().replace("'", "''")
        return self.config.read_text(encoding="utf-8").replace("{here}", here)


@dataclass(frozen=True, kw_only=True)
class App:
    """An app is a command's name, its examples, and what it changes in text fine-tuning."""

    name: str  # the command
    module: str  # what `python -m` runs
    description: str
    examples: Mapping[str, Example] = field(default_factory=dict)
    starter: Path = Path(__file__).parent / "config" / "starter.yaml"  # what `init` prints
    algorithm: "Callable[[Config], Algorithm] | None" = None  # None: supervised fine-tuning
    engine: "EngineFactory | None" = None  # None: the eager engine
    # It takes a model's folder, the `data` keys about media, and whether its code may run. None: text only.
    media: "MediaFactory | None" = None
    media_on_demand: bool = False  # whether `media` is used only where the keys or the data ask for it
    limits: "Callable[[], Sequence[Limit]]" = tuple  # its own rows of the support table
    sections: Mapping[str, type[AppSection]] = field(default_factory=dict)  # of the config, by name
    # Further commands. Each names a module with `add_arguments`, `run`, `USAGE` and `EXAMPLE`, as in cli/.
    commands: Mapping[str, str] = field(default_factory=dict)
    config: type[Config] = Config  # a subclass, for keys that depend on other keys or on the data

    @property
    def schema(self) -> type[Config]:
        """The config's class, with this app's sections."""
        return config_class(self.config, tuple(self.sections.items()))

    def media_for(self, config: Config) -> "MediaFactory | None":
        """Return the maker of the config's media reader, or None if the model reads only text."""
        is_idle = config.data.media is False or (self.media_on_demand and not config.data.media_key)
        return None if is_idle else self.media


TEXT_SFT = App(name="hp-text-sft", module="hp_text_sft", description="")
