"""A stream's head: its first rows, which stand for the rest before training, and its held-out records.

A run stores the heads with the pins, so that neither a resume nor `eval` reads them from the source again.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Any

from hp_base import digest
from hp_data.config import DataConfig
from hp_data.dataset.prompts import digests_of
from hp_data.errors import DataError
from hp_data.parsing.reading import parser_for
from hp_data.schema import Origin
from hp_data.sources.locate import LocatedSource, pin_source
from hp_data.sources.rows import ReadOptions, Row
from hp_data.sources.saved import from_json, to_json
from hp_data.streaming.files import File, Pin, Store
from hp_data.streaming.shards import ByteOrigin, Shards
from hp_data.streaming.sieve import is_held_out
from hp_data.streaming.windows import Alone, Start, Windows

_ROWS, _CHARACTERS = 1000, 1 << 20  # of the training records in a head
# So many rows are searched for held-out ones, and more while fewer than `_ENOUGH` are found.
_SEARCHED, _MOST_SEARCHED, _ENOUGH = 10_000, 200_000, 20
_SEARCHED_CHARACTERS = 1 << 25


@dataclass(frozen=True)
class _Rows:
    """Rows of one file, as a part of a source."""

    origin: Origin
    found: list[Row]

    def identity(self) -> str:
        return digest(_as_json(self.found))

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        return iter(self.found)


@dataclass(frozen=True)
class Head:
    pin: Pin
    rows: list[tuple[Origin, Row]]  # in file order, each with its shard's origin
    held_out: list[int]  # indices of `rows`
    expected: int  # about how many records of the whole source are not held out

    @classmethod
    def read(cls, store: Store, pin: Pin, config: DataConfig, sources: int = 1) -> "Head":
        """Read a source's head. It shares the limits with so many `sources`."""
        is_short = config.media or not config.eval_fraction  # A medium's digest takes its file.
        size = _ROWS if is_short else max(_SEARCHED // sources, _ROWS)
        parser, start = parser_for(config), Start()
        trained, held = list[tuple[Origin, Row]](), list[tuple[Origin, Row]]()
        searched = characters = taken = 0

        def holds_out(origin: Origin, row: Row) -> bool:
            with suppress(DataError):  # It is reported when it is trained on.
                record = parser.parse(row.value, row.place_in(origin), row.noted)
                return is_held_out(digests_of(record, config), config)
            return False

        with closing(Windows(Shards(store, pin, config), size, (config.seed, "head"), Alone())) as windows:
            while True:
                window = windows.read(start)
                for _, (origin, row) in sorted(window.own.items(), key=lambda item: item[0]):
                    if characters > _SEARCHED_CHARACTERS and len(held) >= _ENOUGH:
                        break
                    searched, characters = searched + 1, characters + row.size
                    if config.eval_fraction and holds_out(origin, row):
                        held.append((origin, row))
                    elif len(trained) < _ROWS and taken < _CHARACTERS:
                        trained.append((origin, row))
                        taken += row.size
                wants_more = config.eval_fraction and len(held) * sources < _ENOUGH
                if window.ends_pass or not wants_more or searched * sources >= _MOST_SEARCHED:
                    break
                start = window.after
        is_whole = window.ends_pass and searched == window.expected
        expected = window.expected - len(held) if is_whole else window.expected * (1 - config.eval_fraction)
        marked = sorted(
            [*((one, False) for one in trained), *((one, True) for one in held)],
            key=lambda item: _place(*item[0]),
        )
        indices = [index for index, (_, is_held) in enumerate(marked) if is_held]
        head = cls(pin, [one for one, _ in marked], indices, max(round(expected), 1))
        # A run gets the same values whether it has just read them, or has stored them.
        return replace(cls.of(json.loads(head.as_json(), object_hook=from_json)), pin=pin)

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Head":
        pin = Pin(**{**stored["pin"], "files": [File(*file) for file in stored["pin"]["files"]]})
        rows = [
            ((ByteOrigin if by_byte else Origin)(file), Row(*row[:4], tuple(row[4]), *row[5:]))  # type: ignore[call-arg]
            for file, by_byte, row in stored["rows"]
        ]
        return cls(pin, rows, stored["held_out"], stored["expected"])

    def as_json(self) -> str:
        pin = asdict(replace(self.pin, files=[])) | {"files": [file[:3] for file in self.pin.files]}
        rows = [(origin.file, isinstance(origin, ByteOrigin), row) for origin, row in self.rows]
        return _as_json({"pin": pin, "expected": self.expected, "held_out": self.held_out, "rows": rows})

    @property
    def located(self) -> LocatedSource:
        """The head as a source of its own."""
        files = groupby(self.rows, key=lambda one: one[0])
        parts = [_Rows(origin, [row for _, row in rows]) for origin, rows in files]
        return LocatedSource(self.pin.name, list(parts), self.pin.left_out, evaluation=False)


def first_rows(address: str, config: DataConfig) -> LocatedSource:
    """Return some rows of a source of any size, for `preference_kind` and the like."""
    store = Store(pin_source(address))
    return Head.read(store, store.pin(config), replace(config, eval_fraction=0)).located


def _place(origin: Origin, row: Row) -> tuple[str, bool, int, int]:
    return origin.file, isinstance(origin, ByteOrigin), row.line, row.number


def _as_json(value: Any) -> str:
    return json.dumps(
        value, default=lambda one: to_json(one) if isinstance(one, bytes | DataError) else str(one)
    )
