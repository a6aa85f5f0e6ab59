"""What an app hands to the trainer."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hp_trainer.engine import EngineFactory
    from hp_trainer.inputs import Processor
    from hp_trainer.support import Limit

# From a model's folder, the `data` keys about media, and whether its own code may run.
MediaFactory = Callable[[Path, dict[str, Any], bool], "Processor"]


def cache_root() -> Path:
    """As hp-data finds it, whose import would bring torch."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hp"
    return Path(os.environ.get("HP_CACHE") or usual).expanduser().absolute()


@dataclass(frozen=True)
class Example:
    config: Path  # `{here}` in it stands for the folder of its data
    prompt: str | None = None  # held out; answered before and after training
    image: str | None = None  # in that folder, for the prompt
    make_data: Callable[[], Iterable[tuple[str, bytes]]] | None = None  # None: the files lie beside `config`

    @cached_property
    def folder(self) -> Path:
        if self.make_data is None:
            return self.config.parent
        files = dict(self.make_data())
        folder = cache_root() / "examples" / hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
        folder.mkdir(parents=True, exist_ok=True)
        for name in (name for name in files if not (folder / name).exists()):
            # Ranks may race.
            (draft := folder / f".{name}.{os.getpid()}").write_bytes(files[name])
            draft.replace(folder / name)
        return folder

    def text(self) -> str:
        # Inside single quotes, YAML escapes only the quote.
        here = self.folder.as_posix().replace("'", "''")
        return self.config.read_text(encoding="utf-8").replace("{here}", here)


@dataclass(frozen=True, kw_only=True)
class App:
    name: str  # the command
    module: str  # what `python -m` runs
    description: str
    examples: Mapping[str, Example] = field(default_factory=dict)
    engine: "EngineFactory | None" = None  # None: the eager engine
    media: MediaFactory | None = None  # None: text only
    limits: "Callable[[], Sequence[Limit]]" = tuple  # its own rows of the support table
    sections: Sequence[str] = ()  # of the config, that only some apps read
