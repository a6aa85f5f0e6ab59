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
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

from hp_data.errors import DataError
from hp_data.schema.records import Origin
from hp_data.sources.digests import file_digest
from hp_data.sources.limits import check_unpacked_size
from hp_data.sources.readers.csv_rows import find_header, is_clearly_a_table, read_csv
from hp_data.sources.readers.json_rows import read_json
from hp_data.sources.rows import ReadOptions, Row, read_lines, read_text

_HEAD = 1 << 16
_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_FOREIGN = {
    b"%PDF": "a PDF",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"Rar!\x1a": "a RAR archive",
    b"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` fetches",
}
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


def _with_arrow(codec: str, path: Path) -> Any:
    import pyarrow as pa

    return pa.input_stream(path, compression=codec)


_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    b"\xfd7zXZ|\x5d\0\0[\0-\x80]\0\xff": lzma.open,
    b"\\(\xb5/\xfd": partial(_with_arrow, "zstd"),
    b"\x04\x22\x4d\x18": partial(_with_arrow, "lz4"),
}


def suffix_of(name: str) -> str:
    """Return the suffix of a file name or URL in lower case, ignoring that of a compression."""
    return Path(_COMPRESSED.sub("", name.lower().split("?")[0])).suffix


def decompressed(path: Path) -> IO[bytes]:
    """Open a file, through the decompressor that its first bytes call for."""
    with path.open("rb") as file:
        magic = file.read(8)
    opener = next((opener for start, opener in _OPENERS.items() if re.match(start, magic)), None)
    stream: IO[bytes] = opener(path) if opener else path.open("rb")
    return stream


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

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        with self._explained():
            with decompressed(self.path) as binary:
                start = binary.read(_HEAD)
            for magic, kind in _FOREIGN.items():
                if start.startswith(magic):
                    raise self._unreadable(kind)
            if start.startswith(_ARROW):
                from hp_data.sources.readers.arrow_rows import read_arrow

                with self._seekable() as binary:
                    yield from read_arrow(binary, self.name, start, old_rules=options.old_rules)
            elif start.startswith(_WORKBOOK):
                from hp_data.sources.readers.workbook_rows import read_workbook

                with self._seekable() as binary:
                    yield from read_workbook(binary, self.name, options)
            else:
                yield from self._decoded_rows(start, options)

    def _decoded_rows(self, start: bytes, options: ReadOptions) -> Iterator[Row]:
        encoding = _encoding(start, options.encoding)
        if b"\0" in start and not encoding.startswith(("utf-16", "utf-32")):
            raise self._unreadable("binary, or text with NUL characters in it")
        # Once the file is said to be UTF-8, a bad byte is one record's fault, which the encoder finds.
        errors = "surrogateescape" if options.encoding and encoding == "utf-8-sig" else "strict"
        errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else errors
        rows = self._text_rows(partial(self._text, encoding, errors), options)
        try:
            if options.encoding and not encoding.startswith("utf") and _is_utf8_beyond_ascii(start):
                remark = f"the file looks like UTF-8, and is read as data.encoding={encoding}"
                yield from (row._replace(remark=remark) for row in [next(rows, None)] if row)
            yield from rows
        except UnicodeDecodeError:
            if errors != "strict":
                raise
            raise self._undecodable(encoding, named=bool(options.encoding)) from None

    def _text_rows(self, open_text: Callable[[], TextIO], options: ReadOptions) -> Iterator[Row]:
        suffix = suffix_of(self.name)
        with open_text() as stream:
            head = stream.read(_HEAD)
        if "\0" in head:
            raise self._unreadable("binary, or text with NUL characters in it")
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

    def _text(self, encoding: str, errors: str) -> TextIO:
        return io.TextIOWrapper(decompressed(self.path), encoding=encoding, errors=errors)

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
        except (EOFError, zlib.error, lzma.LZMAError, UnicodeError, OSError) as error:
            # The decompressors raise OSError too, without a number.
            if isinstance(error, OSError) and error.errno:
                raise DataError(
                    f"{self.name}: cannot be read ({error}).\nCheck the file and its permissions."
                ) from None
            raise DataError(
                f"{self.name}: the file is damaged or cut short ({error}).\nCopy it again."
            ) from None

    def _undecodable(self, encoding: str, *, named: bool) -> DataError:
        with self._text(encoding, "surrogateescape") as stream:
            rows = read_lines(stream, self.name)
            bad = (row.line for row in rows if not row.size or re.search("[\udc80-\udcff]", row.value))
            place = Origin(self.name, next(bad, 1))
        if named:
            return DataError(f"{place}: the file is not {encoding}.\nCorrect data.encoding.")
        return DataError(
            f"{place}: the file is not UTF-8.\n"
            "Save it as UTF-8, or name its encoding in data.encoding, such as cp1252 (Western Windows), "
            "gb18030 (Chinese) or cp932 (Japanese).\n"
            "If it is UTF-8 with a few damaged records, name utf-8 there and skip those with data.on_error."
        )

    def _unreadable(self, kind: str) -> DataError:
        return DataError(
            f"{self.name} is {kind}.\n"
            "Give JSON, JSON Lines, CSV, TSV, Excel, Parquet, Arrow, Markdown or text."
        )


def _encoding(start: bytes, named: str | None) -> str:
    """Return the file's codec. A byte-order mark states it, and wins over the name in `data.encoding`."""
    if start[:4] in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if start.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if named and (codec := codecs.lookup(named).name) not in ("utf-8", "utf-16"):
        return codec
    if start[1:4:2] == b"\0\0":
        return "utf-16-le"
    if start[:4:2] == b"\0\0":
        return "utf-16-be"
    return "utf-16-le" if named and codec == "utf-16" else "utf-8-sig"


def _is_utf8_beyond_ascii(start: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        return not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    return False
