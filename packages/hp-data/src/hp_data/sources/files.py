"""Reads one data file, whose format is recognized by its content."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TextIO, cast

from hp_data.errors import DataError
from hp_data.schema.records import Origin
from hp_data.sources.csv_rows import find_header, is_clearly_a_table, read_csv
from hp_data.sources.digests import file_digest
from hp_data.sources.json_rows import has_one_record_a_line, read_json, read_json_lines
from hp_data.sources.rows import Row, read_lines

_HEAD = 1 << 16
_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` fetches",
}
_JSON_START = re.compile(r'\s*(\[\s*([{\]]|\[\s*\{)|\{\s*")')
_TEXT_SUFFIXES = (".txt", ".text", ".md", "")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".pq", ".arrow", ".feather", ".txt")


def suffix_of(name: str) -> str:
    """Return the suffix of a file name or URL in lower case, ignoring `.gz`."""
    return Path(name.lower().split("?")[0].removesuffix(".gz")).suffix


@dataclass(frozen=True)
class DataFile:
    """A local file, read as a part of a source."""

    name: str  # as the user knows it
    path: Path

    @property
    def origin(self) -> Origin:
        return Origin(self.name)

    def identity(self) -> str:
        with self._explained():
            return file_digest(self.path) + suffix_of(self.name)

    def rows(self, known_columns: Collection[str]) -> Iterator[Row]:
        with self._explained():
            with self._bytes() as binary:
                magic = binary.read(32)
                binary.seek(0)
                if magic.startswith(_ARROW):
                    from hp_data.sources.arrow_rows import read_arrow

                    yield from read_arrow(binary, self.name, magic)
                    return
            for start, kind in _FOREIGN.items():
                if magic.startswith(start):
                    raise self._unreadable(kind)
            yield from self._text_rows(known_columns)

    def _text_rows(self, known_columns: Collection[str]) -> Iterator[Row]:
        suffix = suffix_of(self.name)
        with self._text() as stream:
            head = stream.read(_HEAD)
        if "\0" in head:
            raise self._unreadable("binary, or text with NUL characters in it")
        if not head.strip():
            return
        if head.lstrip().startswith("```") and suffix not in _TEXT_SUFFIXES:
            raise DataError(f"{self.name} is wrapped in a Markdown code fence.\nRemove the lines with ```.")
        is_json = bool(_JSON_START.match(head))
        if not is_json:
            header = find_header(head, known_columns, prefer_tabs=suffix == ".tsv")
            one_column = suffix in _JSON_SUFFIXES and header.known and header.index == 0
            if is_clearly_a_table(header) or one_column or suffix not in _TEXT_SUFFIXES + _JSON_SUFFIXES:
                yield from read_csv(self._text, self.name, header)
                return
        with self._text() as stream:
            if not is_json and suffix in _TEXT_SUFFIXES:
                for row in read_lines(stream):
                    yield row._replace(value={"text": row.value}) if isinstance(row.value, str) else row
            elif has_one_record_a_line(head):
                yield from read_json_lines(stream)
            else:
                yield from read_json(stream, self.name)

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            file = stack.enter_context(self.path.open("rb"))
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], stack.enter_context(gzip.open(file))) if zipped else file

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        with self._bytes() as binary:
            encoding = _encoding(binary.read(4))
            binary.seek(0)
            # Bad bytes are kept, so that the record that holds them can be named.
            errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
            yield io.TextIOWrapper(binary, encoding=encoding, errors=errors)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise DataError(
                f"{self.name}: the file is damaged or cut short ({error}).\nCopy it again."
            ) from None
        except OSError as error:
            raise DataError(
                f"{self.name}: cannot be read ({error}).\nCheck the file and its permissions."
            ) from None

    def _unreadable(self, kind: str) -> DataError:
        return DataError(
            f"{self.name} is {kind}.\n"
            "Give JSON, JSON Lines, CSV, TSV, Parquet, Arrow or text, plain or gzipped."
        )


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if start[1::2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[::2] == b"\0\0" else "utf-8-sig"
