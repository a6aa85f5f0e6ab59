"""What an app hands to the trainer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hp_trainer.engine import EngineFactory


@dataclass(frozen=True)
class Example:
    config: Path  # `{here}` in it stands for its folder
    prompt: str | None = None  # held out; answered before and after training

    def text(self) -> str:
        # Inside single quotes, YAML escapes only the quote.
        here = self.config.parent.as_posix().replace("'", "''")
        return self.config.read_text(encoding="utf-8").replace("{here}", here)


@dataclass(frozen=True, kw_only=True)
class App:
    name: str  # the command
    module: str  # what `python -m` runs
    description: str
    examples: Mapping[str, Example] = field(default_factory=dict)
    engine: "EngineFactory | None" = None  # None: the eager engine
