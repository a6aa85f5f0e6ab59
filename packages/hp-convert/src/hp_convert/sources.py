"""One of another tool's data sets: its address in hp, and a look at its rows if they are on this machine."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os.path import exists  # Unlike Path's, it takes a name of any length.
from pathlib import Path
from typing import Any

from hp_convert.lookups import Lookups

_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ROWS_SEEN = 10_000
FILE = re.compile(r".*\.(jsonl?|[ct]sv|parquet|arrow|txt|gz|zst)")


@dataclass(frozen=True)
class DataSet:
    """One source.

    Attributes:
        split: It may end on a slice.
        sample: How many of its records are drawn at random, as a number or in percent.
        columns: The keys of `data.columns`, and Alpaca's `extra` and `history`.
        also_reads: The columns that the tool uses beside those, if a record has them. With None, it uses
            all that hp does.
        system: The system prompt of its records.
    """

    place: str
    subset: str | None = None
    split: str | None = None
    sample: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    also_reads: Sequence[str] | None = ()
    weight: float | None = None
    system: str = ""
    lookups: Lookups = field(kw_only=True, compare=False)

    @property
    def is_local(self) -> bool:
        return "://" not in self.place

    @property
    def is_here(self) -> bool:
        return is_on_this_machine(self.place)

    @property
    def address(self) -> str:
        split = self.split
        if split and (FILE.fullmatch(self.place) or not (self.is_local or self.place.startswith("hf://"))):
            # A file has one split, whatever a config calls it.
            split = f"train[{split.partition('[')[2]}" if "[" in split else None
        query = {"subset": self.subset, "split": split, "sample": self.sample}
        selection = "&".join(f"{key}={value}" for key, value in query.items() if value)
        return f"{self.place}?{selection}" if selection else self.place

    def rows(self, limit: int | None = None) -> Iterator[Mapping[str, Any]]:
        """Yield the first rows, or none if they cannot be read here. Nothing is downloaded."""
        return self.lookups.rows(self.address, limit) if self.is_here else iter(())

    @cached_property
    def first_row(self) -> Mapping[str, Any]:
        return next(self.rows(1), {})

    @cached_property
    def names(self) -> frozenset[str]:
        """The columns of the first rows, in lower case. There are none if the rows cannot be read here."""
        return frozenset(str(name).strip().lower() for row in self.rows(_ROWS_SEEN) for name in row)

    def may_hold(self, *words: str) -> bool:
        """Return whether any of these texts stands in a row, or the rows cannot be read here."""
        return not self.first_row or any(word in text for text in map(str, self.rows()) for word in words)


def is_on_this_machine(address: str) -> bool:
    return exists(address.partition("?")[0])  # noqa: PTH110


def as_loaded(
    lookups: Lookups,
    path: str,
    *,
    subset: str | None = None,
    split: str | None = None,
    files: str | Sequence[str] | None = None,
    folder: str | None = None,
    revision: str | None = None,
) -> Iterator[DataSet]:
    """Yield the sources that `datasets.load_dataset` reads for these arguments."""
    is_on_hub = _HUB_ID.fullmatch(path) and not (
        FILE.fullmatch(path) or is_on_this_machine(str(Path(path).parent))
    )
    root = f"hf://datasets/{path}{f'@{revision}' if revision else ''}" if is_on_hub else path
    start = [part for part in (None if path in _BUILDERS else root.rstrip("/"), folder) if part]
    for file in [files] if isinstance(files, str) else files or [""]:
        # Axolotl takes a local file's path from the working directory, whatever `path` is.
        stands_alone = file and not is_on_hub and is_on_this_machine(file)
        place = file if stands_alone else "/".join([*start, *filter(None, [file])])
        for one in (split or "train").split("+"):
            yield DataSet(place or path, None if file else subset, one.strip(), lookups=lookups)
