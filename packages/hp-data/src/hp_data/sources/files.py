"""Reads one data file, whose format is recognized by its content."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

from hp_data.errors import DataError
from hp_data.schema import Origin
from hp_data.sources.cache import file_digest
from hp_data.sources.limits import check_unpacked_size
from hp_data.sources.readers.csv_rows import find_header, is_clearly_a_table, read_csv
from hp_data.sources.readers.json_rows import read_json
from hp_data.sources.rows import ReadOptions, Row, read_text

_HEAD = 1 << 16
_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_FOREIGN = {
    b"%PDF": "a PDF",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"Rar!\x1a": "a RAR archive",
    b"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` fetches",
}
_FORMATS = "JSON, JSON Lines, CSV, TSV, Excel, Parquet, Arrow, Markdown or text"
_JSON_START = re.compile(r'\s*(\[\s*([{\]]|\[\s*[{"])|\{\s*")')
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|lzma|zst|zstd|lz4)$")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
MARKDOWN_SUFFIXES = (".md", ".markdown")
DOCUMENT_SUFFIXES = (".txt", *MARKDOWN_SUFFIXES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_TEXT_SUFFIXES = (*DOCUMENT_SUFFIXES, ".text", "")
SUFFIXES = (
    *(*_JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".pq", ".arrow", ".feather"),
    *(*WORKBOOK_SUFFIXES, *DOCUMENT_SUFFIXES),
)


def _with_arrow(codec: str, file: Path | IO[bytes]) -> Any:
    import pyarrow as pa

    return pa.input_stream(file, compression=codec)


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    b"\xfd7zXZ|\x5d\0\0[\0-\x80]\0\xff": lzma.open,
    b"\\(\xb5/\xfd": partial(_with_arrow, "zstd"),
    b"\x04\x22\x4d\x18": partial(_with_arrow, "lz4"),
}


def suffix_of(name: str) -> str:
    """Return the suffix of a file name or URL in lower case, ignoring that of a compression."""
    return Path(_COMPRESSED.sub("", name.lower().split("?")[0])).suffix


def is_compressed(name: str) -> bool:
    return bool(_COMPRESSED.search(name.lower()))


def decompressed(path: Path) -> IO[bytes]:
    """Open a file, through the decompressor that its first bytes call for."""
    with path.open("rb") as file:
        opener = _opener_for(file.read(8))
    stream: IO[bytes] = opener(path) if opener else path.open("rb")
    return stream


def decompressing(stored: Any) -> IO[bytes]:
    """Return a buffered file that stands at its start, or the decompressor that it calls for."""
    opener = _opener_for(stored.peek(8))
    return io.BufferedReader(opener(stored)) if opener else stored


def _opener_for(magic: bytes) -> Callable[[Any], Any] | None:
    return next((opener for start, opener in _OPENERS.items() if re.match(start, magic)), None)


@dataclass(frozen=True)
class DataFile:
    """A local file, read as a part of a source."""

    name: str  # as the user knows it
    path: Path

    @property
    def origin(self) -> Origin:
        return Origin(self.name)

    @property
    def size(self) -> int:
        with self._explained():
            return self.path.stat().st_size

    def identity(self) -> str:
        with self._explained():
            return file_digest(self.path) + suffix_of(self.name)

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        with self._explained():
            with decompressed(self.path) as binary:
                start = binary.read(_HEAD)
            for magic, kind in _FOREIGN.items():
                if start.startswith(magic):
                    raise DataError(f"{self.name} is {kind}.\nGive {_FORMATS}.")
            if start.startswith(_ARROW):
                from hp_data.sources.readers.arrow_rows import read_arrow

                with self._seekable() as binary:
                    yield from read_arrow(binary, self.name, start, old_rules=options.old_rules)
            elif start.startswith(_WORKBOOK):
                from hp_data.sources.readers.workbook_rows import read_workbook

                with self._seekable() as binary:
                    yield from read_workbook(binary, self.name, options)
            else:
                yield from self._text_rows(_encoding(start, options.encoding), options)

    def _text_rows(self, encoding: str, options: ReadOptions) -> Iterator[Row]:
        open_text, suffix = partial(self._text, encoding), suffix_of(self.name)
        with open_text() as stream:
            head = stream.read(_HEAD)
        if "\0" in head:
            raise self._undecodable("it is binary, or holds NUL characters")
        if not head.strip():
            return
        if head.lstrip().startswith("```") and suffix not in _TEXT_SUFFIXES:
            raise DataError(f"{self.name} is wrapped in a Markdown code fence.\nRemove the lines with ```.")
        unit = options.text_unit or ("file" if suffix in MARKDOWN_SUFFIXES else None)
        is_json = bool(_JSON_START.match(head))
        if not is_json and not (unit and suffix in _TEXT_SUFFIXES):
            header = find_header(head, options.known_columns, prefer_tabs=suffix == ".tsv")
            one_column = suffix in _JSON_SUFFIXES and header.known and header.index == 0
            if is_clearly_a_table(header) or one_column or suffix not in _TEXT_SUFFIXES + _JSON_SUFFIXES:
                yield from read_csv(open_text, self.name, header, old_rules=options.old_rules)
                return
        if is_json or suffix not in _TEXT_SUFFIXES:
            yield from read_json(open_text, head, self.name, options)
            return
        with open_text() as stream:
            yield from read_text(stream, self.name, unit or "line")

    @contextmanager
    def _text(self, encoding: str) -> Iterator[TextIO]:
        try:
            with io.TextIOWrapper(decompressed(self.path), encoding=encoding) as stream:
                yield stream
        except UnicodeError:
            raise self._undecodable(f"it is not valid {encoding.removesuffix('-sig')}") from None

    @contextmanager
    def _seekable(self) -> Iterator[IO[bytes]]:
        with decompressed(self.path) as stream:
            if isinstance(stream, io.BufferedReader):
                yield stream
            else:
                with tempfile.TemporaryFile() as copy:
                    packed = self.path.stat().st_size
                    while copy.write(stream.read(1 << 20)):
                        check_unpacked_size(self.name, packed, copy.tell(), "Unpack it yourself.")
                    copy.seek(0)
                    yield copy

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            # The decompressors raise OSError too, without a number.
            if isinstance(error, OSError) and error.errno:
                raise DataError(
                    f"{self.name}: cannot be read ({error}).\nCheck the file and its permissions."
                ) from None
            raise DataError(
                f"{self.name}: the file is damaged or cut short ({error}).\nCopy it again."
            ) from None

    def _undecodable(self, cause: str) -> DataError:
        return DataError(
            f"{self.name} cannot be read as text: {cause}.\n"
            "Save it as UTF-8, or name its encoding in data.encoding, such as cp1252 (Western Windows), "
            "gb18030 (Chinese) or cp932 (Japanese)."
        )


def _encoding(start: bytes, named: str | None) -> str:
    """Return the codec that a byte order mark names, else the one in `data.encoding`, else UTF-8."""
    codec = codecs.lookup(named or "utf-8").name
    if start.startswith(codecs.BOM_UTF8):
        codec = "utf-8"
    # UTF-32's mark begins like UTF-16's.
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and "utf-32" not in codec:
        codec = "utf-16"
    return "utf-8-sig" if codec == "utf-8" else codec
