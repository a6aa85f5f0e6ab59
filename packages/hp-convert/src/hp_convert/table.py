"""The format of the files in `tables/`. A text of several names separates them with white space."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, Field

from hp_base.yaml_text import Loader

Names = Annotated[
    list[str], BeforeValidator(lambda names: names.split() if isinstance(names, str) else names)
]


class Row(BaseModel, extra="forbid", frozen=True):
    """What becomes of one key. A row that is only a text stands for `to`.

    Attributes:
        to: The hp key that takes the value.
        kind: `names` is a list, or a text with commas. A `number` is checked to be one.
        values: For values in lower case, the hp keys that they set. Beside those, `note` says what will
            differ, and `fact` adds to what `when` tests.
        otherwise: The cause and the fix for any other value, if there is no `to`.
        when: The row applies only if one of these holds: a method, `lora`, `full`, `text` or `vlm`.
        note: What will differ.
    """

    to: str | None = None
    kind: Literal["any", "names", "number"] = "any"
    values: dict[str, dict[str, Any]] = Field(default_factory=dict)
    otherwise: str = "hp has no equal of this value."
    when: Names = Field(default_factory=list)
    note: str | None = None


class Table(BaseModel, extra="forbid", frozen=True):
    """All that hp knows of one tool's keys. Rows apply in order.

    Attributes:
        base: The table that this one adds to.
        sections: Keys whose mappings are read as dotted keys.
        spellings: The tool's own names for keys of transformers' TrainingArguments.
        defaults: The tool's defaults, for `all` runs, for one method or for one fact. The last wins.
        rules: The keys that the tool's module or `rules.py` reads.
        unneeded: The reason why hp does not need these keys. Here and below, a name may hold a `*`.
        differs: What will differ, if one of these keys is switched on.
        refused: The cause and the fix, if one is switched on. `KEY=VALUE` refuses all other values.
        lists: Further data for the tool's module.
    """

    name: str
    base: str | None = "transformers"
    sections: Names = Field(default_factory=list)
    spellings: dict[str, str] = Field(default_factory=dict)
    defaults: dict[str, dict[str, Any]] = Field(default_factory=dict)
    keys: dict[str, Annotated[Row, BeforeValidator(lambda row: {"to": row} if isinstance(row, str) else row)]]
    rules: Names
    unneeded: dict[str, Names]
    differs: dict[str, Names]
    refused: dict[str, Names]
    lists: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Every key that the table names."""
        listed = (name for group in self._groups.values() for names in group.values() for name in names)
        return [*self.keys, *self.rules, *self.sections, *(name.partition("=")[0] for name in listed)]

    @property
    def _groups(self) -> dict[str, dict[str, list[str]]]:
        return {"refused": self.refused, "differs": self.differs, "unneeded": self.unneeded}

    def knows(self, key: str) -> bool:
        return any(fnmatchcase(key, name) for name in self.names)

    def listing(self, key: str) -> tuple[str, str, str] | None:
        """Return the group that lists a key, its text, and the value after `=`. The longest name wins."""
        found = [
            (len(name.partition("=")[0]), group, text, name.partition("=")[2])
            for group, texts in self._groups.items()
            for text, names in texts.items()
            for name in names
            if fnmatchcase(key, name.partition("=")[0])
        ]
        return max(found)[1:] if found else None


@cache
def load_table(name: str) -> Table:
    """Return a tool's table, with its base under it."""
    file = Path(__file__).parent / "tables" / f"{name}.yaml"
    own = Table.model_validate(yaml.load(file.read_bytes(), Loader))
    if own.base is None:
        return own
    shared, taken = load_table(own.base), set(own.names)
    rows = {own.spellings.get(key, key): row for key, row in shared.keys.items()}

    def joined(texts: dict[str, list[str]], more: dict[str, list[str]]) -> dict[str, list[str]]:
        left = {
            text: [key for key in keys if key.partition("=")[0] not in taken] for text, keys in more.items()
        }
        return {text: texts.get(text, []) + left.get(text, []) for text in texts | left}

    update = {
        "sections": own.sections + shared.sections,
        "defaults": {
            kind: shared.defaults.get(kind, {}) | own.defaults.get(kind, {})
            for kind in shared.defaults | own.defaults
        },
        "keys": own.keys | {key: row for key, row in rows.items() if key not in taken},
        "rules": own.rules + [own.spellings.get(key, key) for key in shared.rules],
        "unneeded": joined(own.unneeded, shared.unneeded),
        "differs": joined(own.differs, shared.differs),
        "refused": joined(own.refused, shared.refused),
        "lists": shared.lists | own.lists,
    }
    return own.model_copy(update=update)
