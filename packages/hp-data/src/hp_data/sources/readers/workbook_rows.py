"""Reads one sheet of an Excel or OpenDocument workbook. Every cell becomes text."""

from collections.abc import Iterator
from datetime import datetime, time
from typing import IO, Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from hp_data.errors import DataError
from hp_data.sources.readers.csv_rows import header_among, table_rows
from hp_data.sources.rows import ReadOptions, Row
from hp_data.wording import first_line, listed, setting


def read_workbook(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Row]:
    """Yield the rows below the header of `options.sheet`, or of the only sheet that has data."""
    try:
        with CalamineWorkbook.from_filelike(stream) as workbook:
            sheet = _sheet(workbook, name, options.sheet)
            cells = (
                [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)] if sheet else []
            )
            merged = (sheet.merged_cell_ranges if sheet else None) or []
    except CalamineError as error:
        raise DataError(
            f"{name} cannot be read as an Excel workbook ({first_line(error)}).\n"
            "Save it again, as .xlsx or CSV."
        ) from None
    if not (header := header_among(cells, "", options.known_columns)):
        return
    # A cell that is merged down over several rows belongs to each of them.
    for (top, left), (bottom, _) in merged:
        for row in cells[top + 1 : bottom + 1] if header.index < top < len(cells) else ():
            row[left : left + 1] = cells[top][left : left + 1]
    for record in table_rows(enumerate(cells, 1), name, header):
        yield record._replace(line=0, number=record.line)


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
