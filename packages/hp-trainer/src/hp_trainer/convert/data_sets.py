"""Turns the tools' descriptions of data sets into `data.source` and `data.columns`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hp_trainer.convert.conversion import Conversion

if TYPE_CHECKING:
    from hp_data import Record

_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_FILE = re.compile(r".*\.(jsonl?|[ct]sv|parquet|arrow|txt|gz|zst)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class DataSet:
    """One source. `columns` has the keys of `data.columns`, and Alpaca's `extra` and `history`."""

    place: str
    subset: str | None = None
    split: str | None = None  # it may end on a slice
    columns: Mapping[str, str] = field(default_factory=dict)
    weight: float | None = None
    system: str = ""  # the system prompt of its records

    @property
    def is_local(self) -> bool:
        return "://" not in self.place

    @property
    def address(self) -> str:
        split = self.split
        if split and (_FILE.fullmatch(self.place) or not (self.is_local or self.place.startswith("hf://"))):
            # A file has one split, whatever a config calls it.
            split = f"train[{split.partition('[')[2]}" if "[" in split else None
        query = {"subset": self.subset, "split": split}
        selection = "&".join(f"{key}={value}" for key, value in query.items() if value)
        return f"{self.place}?{selection}" if selection else self.place


def as_loaded(
    path: str,
    *,
    subset: str | None = None,
    split: str | None = None,
    files: str | Sequence[str] | None = None,
    folder: str | None = None,
    revision: str | None = None,
) -> Iterator[DataSet]:
    """Yield the sources that `datasets.load_dataset` reads for these arguments."""
    is_on_hub = _HUB_ID.fullmatch(path) and not (_FILE.fullmatch(path) or Path(path).parent.exists())
    root = f"hf://datasets/{path}{f'@{revision}' if revision else ''}" if is_on_hub else path
    start = [part for part in (None if path in _BUILDERS else root.rstrip("/"), folder) if part]
    for file in [files] if isinstance(files, str) else files or [""]:
        # Axolotl takes a local file's path from the working directory, whatever `path` is.
        place = (
            file
            if file and not is_on_hub and Path(file).exists()
            else "/".join([*start, *filter(None, [file])])
        )
        for one in (split or "train").split("+"):
            yield DataSet(place or path, None if file else subset, one.strip())


def set_sources(
    c: Conversion, name: str, training: list[DataSet], held_out: list[DataSet], eval_name: str
) -> None:
    """Set the sources and their columns. `name` and `eval_name` are the tool's keys for the two lists."""
    if not training:
        if not c.errors:
            c.refuse(name, "the file names no data set.\nAdd one.")
        return
    training, held_out, eval_name = _with_held_out(c, training, held_out, eval_name)
    for key, origin, sets in (("data.source", name, training), ("data.eval_source", eval_name, held_out)):
        listed = [
            {"source": one.address, "weight": one.weight} if one.weight else one.address for one in sets
        ]
        if sets:
            c.set(key, listed if len(sets) > 1 else sets[0].address, origin)
    for one in (*training, *held_out):
        if one.is_local and not Path(one.place).exists() and "*" not in one.place:
            c.note(f"{one.place} is not on this machine. Put it there, or correct its path.", name)
        elif not one.is_local and not one.place.startswith("hf://") and "?" in one.address:
            c.refuse(name, f"hp reads no split or slice of the URL {one.place}.\nDownload it first.")
    _set_columns(c, name, [*training, *held_out])


def _with_held_out(
    c: Conversion, training: list[DataSet], held_out: list[DataSet], eval_name: str
) -> tuple[list[DataSet], list[DataSet], str]:
    """Hold out `val_size`, which is a share or a number of records."""
    if held_out or not (size := c.get("val_size", float)):
        return training, held_out, eval_name
    if size < 1:
        c.set("data.eval_fraction", size, "val_size")
        c.note("hp holds out other records, and that share of each source.", "val_size")
    elif any("[" in (one.split or "") for one in training):
        c.refuse(
            "val_size", "hp cannot hold out a number of records from a slice.\nGive a share, such as 0.05."
        )
    else:
        each = max(1, round(size / len(training)))
        c.note(f"The first {each} records of each source are held out, and not a random choice.", "val_size")
        held_out = [replace(one, split=f"{one.split or 'train'}[:{each}]", weight=None) for one in training]
        return (
            [replace(one, split=f"{one.split or 'train'}[{each}:]") for one in training],
            held_out,
            "val_size",
        )
    return training, held_out, eval_name


def _set_columns(c: Conversion, name: str, sets: list[DataSet]) -> None:
    """Map the columns, unless hp finds the same by itself. One mapping holds for all sources."""
    usual = c.table.lists["usual_columns"]
    mappings = [dict(one.columns) for one in sets]
    columns, are_equal = mappings[0], all(mapping == mappings[0] for mapping in mappings)
    are_usual = all(column in usual[role].split() for mapping in mappings for role, column in mapping.items())
    if any(mapping.keys() & {"images", "videos"} for mapping in mappings):
        c.facts.add("vlm")
    if any("text" not in mapping for mapping in mappings):
        c.note("hp uses columns named `system` and `tools`, unless data.ignore_columns lists them.", name)
    # Beside a plain question or text, a record may have other columns that detection would take.
    is_ambiguous = columns.keys() & {"user", "text"} and not columns.keys() & {"extra", "history"}
    if are_usual and not (are_equal and is_ambiguous):
        c.note("hp finds the columns by itself, and also uses a history, reasoning or choices.", name)
        # Detection would prefer a column `output`.
        if are_equal and c.method == "sft" and columns.get("assistant", "output") != "output":
            c.set("data.columns", {"assistant": columns["assistant"]}, name)
    elif not are_equal:
        c.refuse(name, "hp has one mapping of columns for all sources.\nGive their columns the same names.")
    elif "history" in columns:
        c.refuse(
            name,
            "hp reads a history only beside usual names.\nUse instruction, input, output and history.",
        )
    else:
        if extra := columns.pop("extra", None):
            columns["user"] = f"{{{columns['user']}}}\n{{{extra}}}"
            c.note(f"Where {extra} is empty, the user's turn ends on a line break.", name)
        c.set("data.columns", columns, name)


def check_turns(c: Conversion, name: str, tags: Mapping[str, Sequence[str]]) -> None:
    """Refuse names inside a turn that hp would read otherwise. `tags` has those of its fields and roles."""
    known = c.table.lists["usual_tags"]
    for meaning, words in tags.items():
        for word in (word for word in words if word.lower() not in known.get(meaning, "").split()):
            choices = ", ".join(known.get(meaning, "").split()) or "a role that hp knows"
            c.refuse(
                name, f"hp does not read {word!r} as a turn's {meaning}.\nIn the data, call it {choices}."
            )


def addresses(c: Conversion) -> list[str]:
    """Return the address of each source in `data.source`."""
    source = c.value("data.source") or []
    listed = [source] if isinstance(source, str) else source
    return [one["source"] if isinstance(one, dict) else one for one in listed]


def is_on_this_machine(address: str) -> bool:
    return Path(address.partition("?")[0]).exists()


def first_record(sets: Sequence[DataSet]) -> "Record | None":
    """Return the first source's first record, if that is on this machine and hp finds its shape."""
    if not sets or not is_on_this_machine(sets[0].address):
        return None
    from hp_data import DataError, read_records

    with suppress(DataError, StopIteration):
        return next(read_records(sets[0].address, to_learn=False))
    return None
