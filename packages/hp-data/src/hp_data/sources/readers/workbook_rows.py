"""Reads one sheet of an Excel or OpenDocument workbook. Every cell becomes text."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from functools import reduce
from typing import IO, Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from hp_data.errors import DataError, as_data_error, listed, setting
from hp_data.sources.limits import MAX_SHEET_CELLS, check_unpacked_size
from hp_data.sources.readers.csv_rows import header_among, table_rows
from hp_data.sources.rows import ReadOptions, Row

_BLOCK = 1 << 22
_DIMENSION = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^>/]*><[vif]')


def read_workbook(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield the rows below the header of `options.sheet`, or of the only sheet that has data."""
    _check_size(stream, name)
    what, fix = f"{name} cannot be read as an Excel workbook", "Save it again, as .xlsx or CSV."
    with as_data_error(CalamineError, what, fix), CalamineWorkbook.from_filelike(stream) as workbook:
        if not (sheet := _sheet(workbook, name, options.sheet)):
            return
        cells = [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
        merged = sheet.merged_cell_ranges or []
    if not (header := header_among(cells, "", options.known_columns)):
        return
    # A cell that is merged down over several rows belongs to each of them.
    for (top, left), (bottom, _) in merged:
        for row in cells[top + 1 : bottom + 1] if header.index < top < len(cells) else ():
            row[left : left + 1] = cells[top][left : left + 1]
    for record, _ in table_rows(enumerate(cells, 1), name, header):
        yield record._replace(line=0, number=record.line)


def _check_size(stream: IO[bytes], name: str) -> None:
    """Refuse a workbook that would not fit in memory, where a sheet is held whole, empty cells included."""
    # Whatever is no sound zip file is left for the workbook's reader to explain.
    with suppress(zipfile.BadZipFile, zlib.error, RuntimeError), zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
        sizes = (sum(one.compress_size for one in members), sum(one.file_size for one in members))
        check_unpacked_size(name, *sizes, "Save it as CSV.")
        for member in (one for one in members if one.filename.startswith("xl/worksheets/")):
            with archive.open(member) as sheet:
                block = sheet.read(_BLOCK)
                stated = _DIMENSION.search(block)
                if not stated or _column_number(stated[1]) * int(stated[2]) <= MAX_SHEET_CELLS:
                    continue
                # The stated range also counts cells that only have a format.
                width = height = 0
                while block:
                    for column, row in _FILLED_CELL.findall(block):
                        width, height = max(width, _column_number(column)), max(height, int(row))
                    block = sheet.read(_BLOCK)
            if width * height > MAX_SHEET_CELLS:
                raise DataError(
                    f"{name} has a sheet of {height:,} rows and {width:,} columns, over the limit of "
                    f"{MAX_SHEET_CELLS:,} cells.\nClear any stray cell far from the table, or save it as CSV."
                )
    stream.seek(0)


def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)


def _sheet(workbook: CalamineWorkbook, name: str, wanted: str | None) -> CalamineSheet | None:
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if wanted is not None:
        for sheet in sheets:
            if sheet.name.strip().lower() == wanted.strip().lower():
                return workbook.get_sheet_by_name(sheet.name)
        names = listed(sheet.name for sheet in sheets)
        raise DataError(f"{name} has no sheet {wanted!r}, only {names}.\nName one of those in data.sheet.")
    visible = [workbook.get_sheet_by_name(s.name) for s in sheets if s.visible == SheetVisibleEnum.Visible]
    filled = [sheet for sheet in visible if sheet.height > 1]
    if len(filled) > 1:
        largest = max(filled, key=lambda sheet: sheet.height * sheet.width)
        raise DataError(
            f"{name} has data in several sheets: {listed(sheet.name for sheet in filled)}.\n"
            f"Name one. For the largest, set {setting('sheet', largest.name)}"
        )
    return next(iter(filled), None)


def _as_text(cell: Any) -> str:
    """Return a cell's value as a spreadsheet shows it under the general format."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return str(cell).replace("\r\n", "\n")
