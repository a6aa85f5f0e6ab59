"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, starmap
from typing import TextIO

from hp_data.errors import DataError, RecordError
from hp_data.sources.limits import MAX_RECORD_CHARACTERS, TOO_LARGE
from hp_data.sources.rows import OpenText, Row, within_limit

_ROWS_EXAMINED = 40
_WORDS_IN_A_NAME = 4
_CELLS_THAT_SHOW_A_WRITER = 10
_IN_PROSE = re.compile(r" |(?<=\d.)\d{3}\b")  # what follows a comma in a sentence, or in 1,000

RawRow = tuple[int, list[str]]  # the number of a row's first line, and its cells


@dataclass(frozen=True)
class Header:
    """A candidate for a table's header row, under one delimiter."""

    delimiter: str
    index: int  # the number of rows above it
    cells: tuple[str, ...]
    known: int  # how many of its names belong to a known shape
    agreeing: float = 0  # the share of the rows below it that have as many cells

    @property
    def width(self) -> int:
        """The number of cells up to the last that is not empty. Spreadsheets pad a title with empty ones."""
        return max((index for index, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(head: str, known_columns: Collection[str], prefer_tabs: bool) -> Header:
    """Return the first row that is not a title, under the delimiter that gives it the most known names."""
    headers = []
    for delimiter in "\t,;|" if prefer_tabs else ",;\t|":
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(csv.reader(io.StringIO(head), delimiter=delimiter), _ROWS_EXAMINED))
        if header := header_among(rows, delimiter, known_columns):
            headers.append(header)
    return max(
        headers,
        key=lambda h: (h.known, -h.index if h.known else 0, h.agreeing * (h.known or min(h.width - 1, 1))),
        default=Header(",", 0, (), 0),
    )


def header_among(table: list[list[str]], delimiter: str, known_columns: Collection[str]) -> Header | None:
    """Return the first row of a table that is not a title, or None if all are blank."""
    rows = []
    for index, cells in enumerate(table[:_ROWS_EXAMINED]):
        names = {cell.strip().strip('"').lower() for cell in cells}
        rows.append(Header(delimiter, index, tuple(cells), len(names.intersection(known_columns))))
    if not (rows := [row for row in rows if row.width]):
        return None
    header = _first_below_titles(rows)
    below = [len(row.cells) == len(header.cells) for row in rows if row.index > header.index]
    return replace(header, agreeing=sum(below) / max(len(below), 1))


def _first_below_titles(rows: list[Header]) -> Header:
    """Choose the header. A data cell may read "text" too, and must not make its row the header."""
    usual = Counter(row.width for row in reversed(rows)).most_common(1)[0][0]
    full = [row for row in rows if row.width >= usual and (row.filled > 1 or row.known or usual == 1)]
    first = (full or rows)[0]
    # A title may be one word that is also a column's name.
    titled = usual > 1 and first.known > 1
    for row in rows:
        stands_out = all(other.filled < row.filled for other in rows if other.index < row.index)
        if row.known > 1 or (row.known and (row is first or (not titled and (stands_out or row.width == 1)))):
            return row
    return first


def is_clearly_a_table(header: Header) -> bool:
    """Return whether a file is a table despite its suffix. Prose has commas too, so this is strict."""
    if header.width < 2 or not all(len(cell.split()) <= _WORDS_IN_A_NAME for cell in header.cells):
        return False
    if header.known > 1:
        return header.agreeing >= 0.5
    return header.index == 0 and header.agreeing == 1 and all(cell.isidentifier() for cell in header.cells)


def read_csv(open_text: OpenText, name: str, header: Header, *, old_rules: bool) -> Iterator[Row]:
    """Yield the rows of a delimited text file."""
    unquoted = header.delimiter == "\t" and _ignores_quotes(open_text, name, header)

    @cache
    def quotes_lines_on_purpose() -> bool:
        """Return whether many sound cells span lines, which shows that a program quoted them all."""
        with open_text() as again:
            rows = (cells for _, cells in _rows(again, name, header) if "\n" in "".join(cells))
            sound = (cells for cells in rows if not _swallows_rows(cells, header))
            return len(list(islice(sound, _CELLS_THAT_SHOW_A_WRITER))) == _CELLS_THAT_SHOW_A_WRITER

    def checked(row: Row, cells: list[str]) -> Row:
        if not _swallows_rows(cells, header):
            return row
        if old_rules or quotes_lines_on_purpose():
            return row._replace(warning="[has|have] a quoted cell whose lines look like records")
        last = row.line + "".join(cells).count("\n")
        problem = (
            f"a quote opens here and closes on line {last}, so it swallows lines that look like records.\n"
            'Put each cell that has a quote in quotes, and write that quote as "".\n'
            "If those lines are meant as one cell, save the table as JSON Lines or as a workbook."
        )
        return row._replace(value=RecordError(problem))

    with open_text() as stream:
        yield from starmap(checked, table_rows(_rows(stream, name, header, unquoted=unquoted), name, header))


def table_rows(lines: Iterable[RawRow], name: str, header: Header) -> Iterator[tuple[Row, list[str]]]:
    """Yield each row below the header with its cells, passing over blank rows and repeats of the header."""
    lines = iter(lines)
    line, first = next(islice(lines, header.index, None), (0, []))
    names = [cell.strip() for cell in first]
    if repeated := [n for n, count in Counter(n.lower() for n in names if n).items() if count > 1]:
        raise DataError(f"{name}, line {line}: two columns are named {repeated[0]!r}.\nRename one.")
    for line, cells in lines:
        if "".join(cells).strip() and cells != first:
            size = sum(map(len, cells))
            yield within_limit(Row(line, 0, _named(names, cells, header.delimiter), size)), cells


def _rows(stream: TextIO, name: str, header: Header, *, unquoted: bool = False) -> Iterator[RawRow]:
    """Yield each row's first line and cells. No more of a row is read than the size limit."""
    line, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        while text := stream.readline(MAX_RECORD_CHARACTERS + 1):
            if (size := size + len(text)) > MAX_RECORD_CHARACTERS:
                raise DataError(f"{name}, line {line}: {TOO_LARGE} If it opens a quote, close that.")
            yield text

    reader = csv.reader(
        lines(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    while True:
        # The limit on a cell is process-wide, so it is raised only during each read.
        previous = csv.field_size_limit(MAX_RECORD_CHARACTERS)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DataError(
                f"{name}, line {line}: a quoted cell is not closed properly ({error}).\n"
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None
        finally:
            csv.field_size_limit(previous)
        if cells is None:
            return
        yield line, cells
        line, size = reader.line_num + 1, 0


def _swallows_rows(cells: list[str], header: Header) -> bool:
    """Return whether each line of a row that spans several has as many cells as the header."""
    delimiter, gaps = header.delimiter, len(header.cells) - 1
    if not gaps or not (spanning := [cell for cell in cells if "\n" in cell and delimiter in cell]):
        return False
    if any(line.count(delimiter) != gaps for line in delimiter.join(cells).split("\n") if line.strip()):
        return False
    ends = ((cell, found.end()) for cell in spanning for found in re.finditer(re.escape(delimiter), cell))
    in_prose = [bool(_IN_PROSE.match(cell, end)) for cell, end in ends]
    return delimiter == "\t" or header.is_spaced or 2 * sum(in_prose) <= len(in_prose)


def _named(names: list[str], cells: list[str], delimiter: str) -> dict[str, str | None] | RecordError:
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    if any(cell.strip() for cell in cells[width:]):
        fix = f"Put cells that hold {delimiter!r} in quotes." if delimiter else "Give each column a name."
        return RecordError(f"the row has {len(cells)} cells, and the header {width}.\n{fix}")
    # A column without a name is most often pandas' index, but it may hold anything.
    names = [name or f"column {index}" for index, name in enumerate(names[:width], 1)]
    return {name: cells[index] if index < len(cells) else None for index, name in enumerate(names)}


def _ignores_quotes(open_text: OpenText, name: str, header: Header) -> bool:
    """Return whether the cells were just joined with tabs: quotes do not pair, and all lines are whole."""
    with open_text() as stream, suppress(DataError):
        for _ in _rows(stream, name, header):
            pass
        return False
    with open_text() as stream:
        rows = islice(_rows(stream, name, header, unquoted=True), header.index, None)
        return all(len(cells) == len(header.cells) for _, cells in rows if "".join(cells).strip())
