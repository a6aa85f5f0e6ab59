"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from hp_data.errors import DataError, RecordError
from hp_data.sources.rows import MAX_RECORD_CHARACTERS, TOO_LARGE, Row

_ROWS_ABOVE_HEADER = 30

OpenText = Callable[[], AbstractContextManager[TextIO]]


@dataclass(frozen=True)
class Header:
    delimiter: str
    index: int  # rows above it
    cells: tuple[str, ...]
    known: int  # how many of its names mean something to us

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(head: str, known_columns: Collection[str], prefer_tabs: bool) -> Header:
    """The row with the most known names under any delimiter; failing that, the first of the usual width."""
    known, usual = [], []
    for delimiter in "\t,;|" if prefer_tabs else ",;\t|":
        rows: list[Header] = []
        with suppress(csv.Error):
            for index, cells in enumerate(
                islice(csv.reader(io.StringIO(head), delimiter=delimiter), _ROWS_ABOVE_HEADER)
            ):
                names = {cell.strip().strip('"').lower() for cell in cells}
                rows.append(Header(delimiter, index, tuple(cells), len(names.intersection(known_columns))))
        rows = [row for row in rows if row.width]
        known += [row for row in rows if row.known]
        if rows:
            width, count = Counter(row.width for row in rows).most_common(1)[0]
            usual.append((count * (width > 1), next(row for row in rows if row.width == width)))
    if known:
        return max(known, key=lambda row: (row.known, -row.index if row.known > 1 else row.width))
    return max(usual, key=lambda pair: pair[0])[1] if usual else Header(",", 0, (), 0)


def read_csv(open_text: OpenText, name: str, header: Header) -> Iterator[Row]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    unquoted = header.delimiter == "\t" and _ignores_quotes(open_text, header)
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    with open_text() as stream:
        reader = csv.reader(
            stream,
            delimiter=header.delimiter,
            quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
            skipinitialspace=spaced,
            strict=True,
        )
        line = 1
        try:
            first = next(islice(reader, header.index, None), [])
            names = [cell.strip() for cell in first]
            repeated = [n for n, count in Counter(n.lower() for n in names if n).items() if count > 1]
            if repeated:
                raise DataError(
                    f"{name}, line {reader.line_num}: two columns are named {repeated[0]!r}.\nRename one."
                )
            line = reader.line_num + 1
            for cells in reader:
                if "".join(cells).strip() and cells != first:
                    yield Row(line, 0, _named(names, cells, header.delimiter))
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise DataError(f"{name}, line {line}: {TOO_LARGE}") from None
            raise DataError(
                f"{name}, line {line}: a quoted cell is not closed properly ({error}).\n"
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None


def _named(names: list[str], cells: list[str], delimiter: str) -> dict[str, str | None] | RecordError:
    width = max(index for index, name in enumerate(names, 1) if name)
    if any(cell.strip() for cell in cells[width:]):
        return RecordError(
            f"the row has {len(cells)} cells, and the header {width}.\n"
            f"Put cells that hold {delimiter!r} in quotes."
        )
    return {name: cells[index] if index < len(cells) else None for index, name in enumerate(names) if name}


def _ignores_quotes(open_text: OpenText, header: Header) -> bool:
    """Whether the cells were just joined with tabs: quotes do not pair, and all lines are whole."""
    with open_text() as stream, suppress(csv.Error):
        for _ in csv.reader(stream, delimiter="\t", strict=True):
            pass
        return False
    with open_text() as stream:
        lines = islice(stream, header.index, None)
        return all(line.count("\t") == len(header.cells) - 1 for line in lines if line.strip())
