"""What a conversion may ask about the data and the model that a config names."""

from collections.abc import Iterator, Mapping
from typing import Any

from hp_base import InputError


class Lookups:
    """This one knows nothing. hp-trainer's subclass reads the files, which takes torch and transformers."""

    def rows(self, address: str, limit: int | None) -> Iterator[Mapping[str, Any]]:
        """Yield a local source's first rows, as far as they can be read."""
        return iter(())

    def mean_tokens(self, config: Mapping[str, Any]) -> float | None:
        """Return the mean length of the records that a config's `model` and `data` sections give."""
        return None

    def mean_characters(self, config: Mapping[str, Any]) -> float | None:
        """Return that length in characters, for which the model is not needed."""
        return None

    def layers(self, model: str, revision: str | None) -> int:
        """Return the number of a model's layers, or raise InputError."""
        raise InputError("hp-convert alone opens no model.\nConvert the file with an app's `init --from`.")

    def peft_targets(self, folder: str) -> list[str] | None:
        """Return the modules that peft adapts by default in a local model."""
        return None
