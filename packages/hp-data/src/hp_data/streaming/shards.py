"""Cuts a source's files into shards by their sizes alone, and reads a shard from any place in it."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hp_data.config import DataConfig
from hp_data.errors import DataError, RecordError
from hp_data.parsing.reading import blank_test, read_options
from hp_data.schema import Origin
from hp_data.sources.files import DataFile, decompressing, is_compressed, suffix_of
from hp_data.sources.limits import MAX_DOCUMENT_CHARACTERS, MAX_RECORD_CHARACTERS, TOO_LARGE
from hp_data.sources.readers.json_rows import parsed_line
from hp_data.sources.rows import Row, within_limit
from hp_data.streaming.files import File, Pin, Store, is_parquet

# A run's order follows from these, so they never change. A Parquet shard has the row groups that begin in it.
_LINE_BYTES, _PARQUET_BYTES, _MOST_CUTS = 1 << 22, 1 << 26, 1 << 18
_LONGEST_LINE = 4 * MAX_RECORD_CHARACTERS  # in bytes
_CUT_OFF = b"(too long to hold)\n"


class Shard(NamedTuple):
    """The records that begin between two bytes of a file."""

    file: File
    start: int
    end: int


class Place(NamedTuple):
    """Where the reading of a shard goes on."""

    offset: int = 0  # in a file of lines, the next one's byte; in others, the characters read
    rows: int = 0  # in Parquet, the file's rows before it; in others, the shard's lines or rows
    covered: int = 0  # about how many stored bytes of the shard lie behind


@dataclass(frozen=True)
class ByteOrigin(Origin):
    """The place of a line whose number is unknown, since those before it were not read."""

    def __str__(self) -> str:
        return f"{self.file}, the line at byte {self.line}".replace("\n", "\\n")


class Shards:
    """A source's shards, in file order."""

    def __init__(self, store: Store, pin: Pin, config: DataConfig) -> None:
        self.store, self.pin, self._config = store, pin, config
        self._options, self.is_blank = read_options(config, evaluation=False), blank_test(config)
        least = pin.size // _MOST_CUTS
        self._cuts = [max(self._cut(file), least) for file in pin.files]
        counts = [-(-file.size // cut) for file, cut in zip(pin.files, self._cuts, strict=True)]
        self._firsts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, number: int) -> Shard:
        index = int(np.searchsorted(self._firsts, number, side="right")) - 1
        file, cut = self.pin.files[index], self._cuts[index]
        start = (number - int(self._firsts[index])) * cut
        return Shard(file, start, min(start + cut, file.size))

    def origin(self, shard: Shard) -> Origin:
        return (ByteOrigin if shard.start and self._has_lines(shard.file) else Origin)(shard.file.name)

    def rows(self, shard: Shard, place: Place) -> Generator[tuple[Row | None, Place], None, None]:
        """Yield the rows from `place` on, each with the place after it. None stands for rows left out."""
        file, store = shard.file, self.store
        store.check(file)
        if self._has_lines(file) or self._has_row_groups(file):
            with store.open(file) as stored:
                yield from (self._lines if self._has_lines(file) else self._row_groups)(stored, shard, place)
            return
        rows = store.table.file_rows(file.path) if store.is_table else self._of_any_format(file)
        offset = place.offset
        for count, row in enumerate(islice(rows, place.rows, None), place.rows + 1):
            offset += row.size
            yield row, Place(offset, count, min(self._stored(file, offset), file.size))

    def _of_any_format(self, file: File) -> Iterator[Row]:
        return DataFile(file.name, Path(file.path)).rows(self._options)

    def _has_lines(self, file: File) -> bool:
        return suffix_of(file.name) in self.pin.by_line

    def _has_row_groups(self, file: File) -> bool:
        return self.store.table.is_plain(file.name) if self.store.is_table else is_parquet(file)

    def _cut(self, file: File) -> int:
        if self._has_lines(file) and not is_compressed(file.name):
            return _LINE_BYTES
        return _PARQUET_BYTES if self._has_row_groups(file) else file.size

    def _stored(self, file: File, unpacked: int) -> int:
        return int(unpacked / self.pin.ratio) if is_compressed(file.name) else unpacked

    def _lines(self, stored: IO[bytes], shard: Shard, place: Place) -> Iterator[tuple[Row, Place]]:
        stream, file = decompressing(stored), shard.file
        at, number, is_packed = place.offset or shard.start, place.rows, stream is not stored
        if is_packed and not is_compressed(file.name):  # It was cut into shards by its name.
            raise DataError(
                f"{file.name} is compressed, and a stream tells that by a file's name.\n"
                "Add its suffix, such as .gz or .zst."
            )
        if at:  # A shard begins within a line, and so may a place in a file that has changed.
            if is_packed:
                for start in range(1, at, _LINE_BYTES):
                    stream.read(min(at - start, _LINE_BYTES))
            else:
                stream.seek(at - 1)
            at += _line(stream, file)[1] - 1
        while is_packed or at < shard.end:
            line, length = _line(stream, file)
            if not is_packed and not line.endswith(b"\n") and at + length < file.size:
                raise OSError(f"the read ended at byte {at + length:,} of {file.size:,}")
            if not length:
                return
            row = _row(line, at if shard.start else number + 1, self._config.encoding or "utf-8")
            at, number = at + length, number + 1
            if row:
                yield row, Place(at, number, self._stored(file, at - shard.start))

    def _row_groups(self, stored: IO[bytes], shard: Shard, at: Place) -> Iterator[tuple[Row | None, Place]]:
        from hp_data.sources.readers.arrow_rows import bounded_rows, row_groups

        file, table, before = shard.file, self.store.table if self.store.is_table else None, 0

        def place(number: int) -> Place:
            passed = before + number - group.first
            return Place(0, number, passed * file.size // group.rows_in_file)

        for group in row_groups(stored, file.name, range(shard.start, shard.end)):
            for first, whole in group.batches(at.rows):
                batch, kept = table.as_scanned(file.path, whole) if table else (whole, range(len(whole)))
                for index, row in zip(kept, bounded_rows([batch]), strict=True):
                    # The size decides where a window ends, so it must not depend on the batch.
                    number, noted = first + index + 1, table.filtered if table else ()
                    yield row._replace(number=number, size=group.row_bytes, noted=noted), place(number)
                yield None, place(first + len(whole))
            before += group.rows


class Lane:
    """Reads one shard in runs of rows. A read that fails is tried again from where it stood."""

    def __init__(self, shards: Shards, shard: Shard, place: Place) -> None:
        self._shards, self._shard, self.place = shards, shard, place
        self._rows: Generator[tuple[Row | None, Place], None, None] | None = None
        self.origin, self.has_ended = shards.origin(shard), False

    def read(self, count: int, size: int) -> list[Row]:
        """Return the next rows, up to this many, or until they have this size."""
        shards, (file, start, end), rows, room = self._shards, self._shard, list[Row](), size

        def fill() -> None:
            nonlocal room
            try:
                self._rows = self._rows or shards.rows(self._shard, self.place)
                while len(rows) < count and room > 0 and not self.has_ended:
                    found = next(self._rows, None)
                    (row, self.place), self.has_ended = found or (None, self.place), not found
                    if row and not shards.is_blank(row.value):
                        rows.append(row)
                        room -= row.size
            except Exception:
                self.close()
                raise
            finally:  # A change of the file explains a failed read, and spoils one that went well.
                shards.store.check(file)

        shards.store.retrying(file.name, fill, lambda: self.place)
        if self.has_ended and end - start == file.size:
            self.place = self.place._replace(covered=file.size)
        return rows

    def close(self) -> None:
        rows, self._rows = self._rows, None
        if rows:
            rows.close()


def _line(stream: IO[bytes], file: File) -> tuple[bytes, int]:
    """Return the next line and its length."""
    piece = line = stream.readline(_LONGEST_LINE)
    length = len(line)
    while len(piece) == _LONGEST_LINE and not piece.endswith(b"\n"):
        line, piece = _CUT_OFF, stream.readline(_LONGEST_LINE)
        if (length := length + len(piece)) > MAX_DOCUMENT_CHARACTERS:
            raise DataError(f"{file.name}: {TOO_LARGE}")
    return line, length


def _row(line: bytes, number: int, encoding: str) -> Row | None:
    if line is _CUT_OFF:
        return Row(number, 0, RecordError(TOO_LARGE))
    try:
        text = line.decode(encoding).removeprefix("\ufeff").strip()
    except UnicodeError:
        problem = (
            f"the line is not valid {encoding}.\nSave it as UTF-8, or name its encoding in data.encoding."
        )
        return Row(number, 0, RecordError(problem))
    return parsed_line(within_limit(Row(number, 0, text, len(text)))) if text else None
