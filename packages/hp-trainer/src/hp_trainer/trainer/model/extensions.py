"""What an app may change in the Trainer. Importing this loads no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hp_trainer.config.schema import Config, config_class
from hp_trainer.config.values import AppSection

if TYPE_CHECKING:
    from hp_trainer.trainer.engine import EngineFactory
    from hp_trainer.trainer.model.preprocessor import Processor
    from hp_trainer.trainer.model.support import Limit


@dataclass(frozen=True, kw_only=True)
class Extensions:
    """The part of an `App` that the Trainer reads. Its defaults are those of text fine-tuning."""

    engine: "EngineFactory | None" = None  # None: the eager engine
    # It takes a model's folder, the `data` keys about media, and whether its code may run. None: text only.
    media: "Callable[[Path, dict[str, Any], bool], Processor] | None" = None
    limits: "Callable[[], Sequence[Limit]]" = tuple  # its own rows of the support table
    # Its own config sections by name. Bare names select sections that version 1 of the config has.
    sections: Mapping[str, type[AppSection]] | Sequence[str] = ()
    config: type[Config] = Config  # a subclass, for an app whose keys change what a run needs

    @property
    def schema(self) -> type[Config]:
        """The config's class, with this app's sections."""
        own = tuple(self.sections.items()) if isinstance(self.sections, Mapping) else ()
        return config_class(self.config, own)
