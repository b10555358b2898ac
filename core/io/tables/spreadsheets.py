"""Excel and OpenDocument workbooks."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

lazy from python_calamine import CalamineWorkbook

from ...errors import InputError, summarize_error
from ..limits import enforce_limits
from .columns import ColumnMatcher
from .displayed_text import TypedCell, read_displayed_texts
from .grid import MAX_HEADER_LINE, RawRow, read_grid
from .ods import OdsSheet

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_UNPACKED_BYTES = 2 * 2**30

type _Cells = tuple[int, list[str | TypedCell]]  # a row's line number and cells


def read_spreadsheet(path: Path, matcher: ColumnMatcher) -> Iterator[RawRow]:
    """Read the one sheet that has the required columns. Numbers and dates are read as they are displayed."""
    sheet, header_line, header, cell_rows = _find_sheet(path, matcher)
    rows = list(read_grid(str(path), (header_line, header), cell_rows, matcher, ""))
    indices = matcher.find_indices(header)
    displayed = [
        indices[column.role]
        for column in matcher.columns
        if column.content != "value" and column.role in indices
    ]
    typed_cells = {
        cell for row in rows for index in displayed if isinstance(cell := row.cells[index], TypedCell)
    }
    with _convert_errors(path):
        texts = read_displayed_texts(path, sheet, typed_cells) if typed_cells else {}
    for row in rows:
        yield row._replace(
            cells=[texts.get(cell, cell.value) if isinstance(cell, TypedCell) else cell for cell in row.cells]
        )


def _find_sheet(path: Path, matcher: ColumnMatcher) -> tuple[str, int, list[str], list[_Cells]]:
    """Return the sheet's name, its header's line number and cells, and the rows below."""
    sheets = []
    all_rows = enforce_limits(path, _read_rows(path), lambda row: sum(1 + len(str(cell)) for cell in row[2]))
    for name, group in groupby(all_rows, key=lambda row: row[0]):
        rows = [(line, cells) for _, line, cells in group]
        headers = [(line, list(map(str, cells))) for line, cells in rows[:MAX_HEADER_LINE]]
        header_line, header = max(headers, key=lambda row: matcher.count_required(row[1]))
        sheets.append((name, header_line, header, [row for row in rows if row[0] > header_line]))
    if not sheets:
        raise InputError(f"{path} is empty.")
    complete = [
        sheet[0] for sheet in sheets if matcher.count_required(sheet[2]) == len(matcher.required_roles)
    ]
    if len(complete) > 1:
        raise InputError(f"{path} has several sheets with these columns: {', '.join(complete)}. Keep one.")
    best = max(sheets, key=lambda sheet: matcher.count_required(sheet[2]))
    matcher.check_complete(best[2], str(path))
    return best


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parsers and the cells' dates raise many types
        hint = ""
        if "Cell limit" in str(error):
            hint = " Delete the stray cells far below or to the right of the table."
        raise InputError(f"Cannot read {path} as a spreadsheet ({summarize_error(error)}).{hint}") from error


def _read_rows(path: Path) -> Iterator[tuple[str, int, list[str | TypedCell]]]:
    """Yield the sheet name, line number and cells of each row that is not blank."""
    with _convert_errors(path):
        _check_unpacked_size(path)
        with CalamineWorkbook.from_path(path) as book:
            for name in book.sheet_names:
                for line, cells in _read_sheet(path, book, name):
                    if any(str(cell).strip() for cell in cells):
                        yield name, line, cells


def _read_sheet(path: Path, book: CalamineWorkbook, name: str) -> Iterator[_Cells]:
    """Yield each row's line number and cells. A vertically merged cell is repeated in each of its rows."""
    is_ods = path.suffix.lower() == ".ods"
    sheet = book.get_sheet_by_name(name, load_merged_cells=not is_ods)
    if sheet.start is None:
        return
    first_column = sheet.start[1]
    ranges = OdsSheet(path, name).find_merged_ranges() if is_ods else sheet.merged_cell_ranges
    last_rows = {
        (top, left - first_column): bottom for (top, left), (bottom, right) in ranges if left == right
    }
    merged: dict[int, tuple[int, Any]] = {}  # by column: the merge's last row, and its cell
    for row_index, values in enumerate(sheet.iter_rows()):
        if values.count("") == len(values):  # one distant cell can add a million empty rows
            continue
        cells = [
            value if isinstance(value, str) else TypedCell(row_index, first_column + index, value)
            for index, value in enumerate(values)
        ]
        for index in range(len(cells)) if last_rows else ():
            if (row_index, index) in last_rows:
                merged[index] = last_rows[row_index, index], cells[index]
            elif index in merged and row_index <= merged[index][0]:
                cells[index] = merged[index][1]
        yield row_index + 1, cells


def _check_unpacked_size(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES // 2**30} GiB")
