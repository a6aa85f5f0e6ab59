"""Finds the system prompt and the template variables that nearly all conversations share."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from hp_data.schema import Record

_LEAST_SHARE = 0.8
_VALUES_KEPT = 100  # Every record may have its own, and a rare one cannot be the dominant one.
_SYSTEM = "system prompt"  # No variable has this name.


@dataclass
class PromptSettings:
    """Counts how conversations are prompted. Each value is kept as JSON."""

    conversations: int = 0
    with_default_system: int = 0  # those whose system prompt is the config's
    values: dict[str, Counter[str]] = field(default_factory=dict)

    def count(self, record: Record, default_system: str | None) -> None:
        if not record.messages:
            return
        self.conversations += 1
        self.with_default_system += bool(default_system) and record.system == default_system
        system = {_SYSTEM: record.system} if record.system else {}
        for name, value in {**record.template_kwargs, **system}.items():
            self.values.setdefault(name, Counter())[json.dumps(value, default=str)] += 1

    def add(self, other: "PromptSettings") -> None:
        self.conversations += other.conversations
        self.with_default_system += other.with_default_system
        for name, values in other.values.items():
            self.values.setdefault(name, Counter()).update(values)
            self.values[name] = Counter(dict(self.values[name].most_common(_VALUES_KEPT)))

    def system_prompt(self, default: str | None) -> str | None:
        """Return the usual system prompt, or else the config's `default` if any conversation was given it."""
        prompt: str | None = self._dominant().get(_SYSTEM, default if self.with_default_system else None)
        return prompt

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return {name: value for name, value in self._dominant().items() if name != _SYSTEM}

    def _dominant(self) -> dict[str, Any]:
        """Return each name's usual value, unless many conversations lack it or differ beyond white space."""
        found = {}
        for name, values in self.values.items():
            words = {text: tuple(str(json.loads(text)).split()) for text in values}
            usual = values.most_common(1)[0][0]
            alike = sum(count for text, count in values.items() if words[text] == words[usual])
            if alike >= _LEAST_SHARE * self.conversations:
                found[name] = json.loads(usual)
        return found
