"""The keys that hp has chosen for a run so far, with the config that has them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hp_trainer.choices.survey import Survey
from hp_trainer.config.reading import as_argument, overridden
from hp_trainer.config.schema import ALTERNATIVES, LENGTH, Config


@dataclass(frozen=True)
class Choices:
    """`survey` is None where nothing is left to choose, as on a resume."""

    config: Config
    keys: Mapping[str, Any] = field(default_factory=dict)
    lines: tuple[str, ...] = ()  # for the console
    survey: Survey | None = None
    evaluation_cost: float = 0  # in tokens of training

    @classmethod
    def resumed(cls, config: Config, chosen: Mapping[str, Any] | None) -> "Choices":
        """Return those that a run began with, under the keys that are set now."""
        if chosen is None:  # An earlier release began it.
            return cls(config if config.sets("data.labels") else overridden(config, {"data.labels": "off"}))

        def is_overruled(key: str) -> bool:
            rivals = (one for group in ALTERNATIVES if key in group for one in group)
            is_own_length = key in (*LENGTH, "training.stop_early") and config.sets_length
            return is_own_length or config.sets(key) or any(config.flat()[one] for one in rivals)

        kept = {key: value for key, value in chosen.items() if not is_overruled(key)}
        return replace(cls(config).making(kept, "when the run began"), keys=chosen)

    def making(self, keys: Mapping[str, Any], why: str) -> "Choices":
        """Return them with those of `keys` that the config does not set. `why` follows them on a line."""
        if not (keys := {key: value for key, value in keys.items() if not self.config.sets(key)}):
            return self
        line = f"{' '.join(as_argument(key, value) for key, value in keys.items())}, {why}"
        config = overridden(self.config, keys)
        return replace(self, config=config, keys={**self.keys, **keys}, lines=(*self.lines, line))
