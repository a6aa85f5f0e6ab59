"""One file's conversion: its keys, the hp keys made so far, and what the user is to be told."""

import difflib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from hp_base.yaml_text import line_of
from hp_convert.lookups import Lookups
from hp_convert.table import Row, Table

T = TypeVar("T")
_MOST_ERRORS = 30  # Finding the nearest name for each unknown key is slow.
_SECTIONS = (
    "output_dir method model data lora preference distill grpo training optimizer lr_scheduler loss "
    "accelerator fsdp_config checkpoint eval generation metrics monitor wandb"
)
_NO_EFFECT = "They are switched off, or have no effect with the other settings."


class Setting(NamedTuple):
    value: Any
    origins: tuple[str, ...]  # the tool's keys that it was made from


class Conversion:
    """A name of transformers' TrainingArguments stands for the tool's own spelling of it.

    Attributes:
        facts: What holds of the run beside its method: `lora` or `full`, `vlm`, `quantized`, `gkd`, and
            `text` or `conversations` if a source has those.
        defaults: The tool's defaults that follow from other keys.
        epoch_scale: How many of hp's epochs make one of the tool's.
        settings: The hp config so far, by dotted key.
        notes: What will differ, each with the keys that it is about.
        unneeded: The keys that hp does not need, by the reason.
    """

    def __init__(self, file: Path, content: dict[str, Any], table: Table, lookups: Lookups) -> None:
        self.file, self.table, self.lookups = file, table, lookups
        self.given: dict[str, Any] = {}
        for key, value in content.items():
            is_section = key in table.sections and isinstance(value, dict)
            self.given |= (
                {f"{key}.{name}": item for name, item in value.items()} if is_section else {key: value}
            )
        self.facts = {"full"}
        self.defaults: dict[str, Any] = {}
        self.epoch_scale = 1.0
        self.settings: dict[str, Setting] = {}
        self.notes: dict[str, list[str]] = {}
        self.unneeded: dict[str, list[str]] = {}
        self.errors: list[str] = []
        self._refused: set[str] = set()

    @property
    def method(self) -> str:
        return str(self.value("method") or "sft")

    @property
    def config(self) -> dict[str, Any]:
        """The hp config so far, with its sections in their usual order."""
        content: dict[str, Any] = {}
        for key, setting in self.settings.items():
            section, _, name = key.partition(".")
            content[section] = content.get(section, {}) | {name: setting.value} if name else setting.value
        return {key: content[key] for key in _SECTIONS.split() if key in content} | content

    def value(self, key: str) -> Any:
        """Return an hp key's value so far, or None."""
        return self.settings[key].value if key in self.settings else None

    def has(self, name: str) -> bool:
        """Return whether the file gives the key a value."""
        return self.given.get(self._spelled(name)) is not None

    def raw(self, name: str) -> Any:
        """Return a key's value, or else the tool's default, or else None."""
        name, defaults = self._spelled(name), self.table.defaults
        if self.given.get(name) is not None:
            return self.given[name]
        if name in self.defaults:
            return self.defaults[name]
        kinds = (*sorted(self.facts), self.method, "all")
        return next((defaults[kind][name] for kind in kinds if name in defaults.get(kind, ())), None)

    def get(self, name: str, kind: type[T]) -> T | None:
        """Return `raw` as that type. A value of another type is an error, and gives None."""
        if (value := self.raw(name)) is None:
            return None
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            fault = error.errors()[0]
            inside = f" ({'.'.join(map(str, fault['loc']))})" if fault["loc"] else ""
            self.refuse(name, f"{fault['msg']}{inside}.\nCorrect it.")
            return None

    def names(self, name: str) -> list[str]:
        """Return a key's list, which may be written as one text with commas."""
        value = self.raw(name)
        parts = value if isinstance(value, list) else [] if value is None else str(value).split(",")
        return [text for part in parts if (text := str(part).strip())]

    def set(self, key: str, value: Any, *names: str) -> None:
        """Set an hp key from the tool's keys `names`."""
        earlier = (
            self.settings[key].origins if key in self.settings and self.value(key) in (None, value) else ()
        )
        self.settings[key] = Setting(value, tuple(dict.fromkeys((*earlier, *map(self._spelled, names)))))

    def extend(self, key: str, items: list[Any], *names: str) -> None:
        """Add items to an hp key that takes a list."""
        earlier, origins = self.settings.get(key, ([], ()))
        self.set(key, [*earlier, *items], *origins, *names)

    def use_lora(self, name: str) -> None:
        """Train an adapter, because of the tool's key `name`. Its rank is still to be set."""
        self.facts = self.facts - {"full"} | {"lora"}
        self.set("lora.rank", None, name)

    def note(self, text: str, *names: str) -> None:
        about = self.notes.setdefault(text, [])
        about += [name for name in map(self._spelled, names) if self.has(name) and name not in about]

    def skip(self, reason: str, *names: str) -> None:
        self.unneeded.setdefault(reason, []).extend(
            name for name in map(self._spelled, names) if name in self.given
        )

    def refuse(self, name: str, text: str) -> None:
        """Record an error about one of the tool's keys. `text` has the cause, and then the fix."""
        value = self.raw(name := self._spelled(name))
        shown = "" if isinstance(value, dict | list | None) else f"={json.dumps(value, default=str):.80}"
        self.errors.append(f"{self.place_of(name)}: {name}{shown}: {text}")
        self._refused.add(name)

    def place_of(self, name: str) -> str:
        line = None
        with suppress(Exception):  # hp's reader is stricter than theirs, and the line is only a help
            line = line_of(tuple(name.split(".")), self.file)
        return f"{self.file}, line {line}" if line else str(self.file)

    def apply_table(self) -> None:
        for name, row in self.table.keys.items():
            if self.raw(name) is not None and (not row.when or {self.method, *self.facts} & set(row.when)):
                self._apply(name, row)

    def _apply(self, name: str, row: Row) -> None:
        value = self.names(name) if row.kind == "names" else self.raw(name)
        word = (",".join(value) if row.kind == "names" else str(value)).lower()
        if (
            chosen := next((c for words, c in row.values.items() if word in words.split()), None)
        ) is not None:
            for key, item in chosen.items():
                if key == "note":
                    self.note(item, name)
                elif (key, item) == ("fact", "lora"):
                    self.use_lora(name)
                elif key == "fact":
                    self.facts.add(item)
                else:
                    self.set(key, item, name)
            if not chosen:
                self.skip("hp does the same without them.", name)
        elif not row.to:
            self.refuse(name, row.otherwise)
        elif row.kind == "names":
            self.extend(row.to, value, name)
        elif row.kind == "any" or self.get(name, float) is not None:
            self.set(row.to, value, name)
        if row.note and chosen is None:
            self.note(row.note, name)

    def account_for_the_rest(self) -> None:
        """Give each key that has left no trace a comment or an error, so that none is dropped unseen."""
        traces = [one.origins for one in self.settings.values()], self.notes.values(), self.unneeded.values()
        told = {name for trace in traces for names in trace for name in names} | self._refused
        for name, value in self.given.items():
            is_needed = name in told or name in self.table.keys or name in self.table.rules
            if len(self.errors) > _MOST_ERRORS:
                break
            if is_needed and isinstance(value, str) and "${" in value and "{%" not in value:
                self.refuse(name, "hp does not fill in variables.\nWrite the value out.")
            elif name not in told:
                self._account_for(name, value)

    def _account_for(self, name: str, value: Any) -> None:
        table = self.table
        is_read = name in table.keys or name in table.rules or name in table.sections
        group, text, harmless = table.listing(name) or ("", "", "")
        is_harmless = harmless in (str(value).lower(), f"{value}.0")
        is_off = is_harmless if harmless else value in (False, 0, "", "no", "none", [], {})
        if value is None or is_read or (group in ("refused", "differs") and is_off):
            self.skip(_NO_EFFECT, name)
        elif group == "unneeded":
            self.skip(text, name)
        elif group == "differs":
            self.note(text, name)
        elif group == "refused":
            self.refuse(name, text)
        else:
            nearest = difflib.get_close_matches(name, [key for key in table.names if "*" not in key], 1, 0.8)
            fix = (
                f"The nearest is {nearest[0]}."
                if nearest
                else "Remove it if it does not change what is learned."
            )
            self.errors.append(f"{self.place_of(name)}: hp does not know {table.name}'s key {name}.\n{fix}")

    def _spelled(self, name: str) -> str:
        return self.table.spellings.get(name, name)
