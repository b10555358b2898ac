"""The text that a spreadsheet displays for its numbers and dates. calamine gives only their values."""

import io
import warnings
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

lazy import openpyxl
lazy import xlrd
lazy from openpyxl.styles.numbers import BUILTIN_FORMATS

from ...errors import InputError
from .cells import convert_to_text
from .number_formats import apply_number_format
from .ods import OdsSheet

# These built-in date formats follow the region settings of whoever opens the file.
_REGIONAL_FORMAT_IDS = (14, 22)


class TypedCell(NamedTuple):
    """A cell that holds a number, a date or a boolean. `row` and `column` are 0-based."""

    row: int
    column: int
    value: Any

    def __str__(self) -> str:
        return convert_to_text(self.value)


def read_displayed_texts(path: Path, sheet: str, cells: Collection[TypedCell]) -> dict[TypedCell, str]:
    """Return the displayed text of each of `cells`.

    Raises:
        InputError: If a cell's number format is not supported, or depends on the region settings.
    """
    if path.suffix.lower() == ".ods":
        ods_sheet = OdsSheet(path, sheet)
        return {cell: ods_sheet.get_text(cell.row, cell.column) or str(cell) for cell in cells}
    read_formats = _read_xls_formats if path.suffix.lower() == ".xls" else _read_xlsx_formats
    regional_formats = [BUILTIN_FORMATS[format_id] for format_id in _REGIONAL_FORMAT_IDS]
    texts = {}
    for cell, number_format in sorted(read_formats(path, sheet, cells).items()):
        is_regional = number_format in regional_formats
        if is_regional or (text := apply_number_format(cell.value, number_format)) is None:
            address = f"{openpyxl.utils.get_column_letter(cell.column + 1)}{cell.row + 1}"
            problem = "depends on the region settings" if is_regional else "is not supported"
            raise InputError(
                f"{path}, cell {address}: the format {number_format!r} of {cell} {problem}, so its displayed "
                "text is unknown. Store the column as text, or export the sheet as CSV."
            )
        texts[cell] = text
    return texts


def _read_xlsx_formats(path: Path, sheet: str, cells: Collection[TypedCell]) -> dict[TypedCell, str]:
    by_position = {(cell.row, cell.column): cell for cell in cells}
    last_row, last_column = map(max, zip(*by_position, strict=True))
    with (
        warnings.catch_warnings(action="ignore"),  # about features that would be lost on saving
        closing(openpyxl.load_workbook(path, read_only=True, keep_links=False)) as book,
    ):
        rows = book[sheet].iter_rows(min_row=1, max_row=last_row + 1, min_col=1, max_col=last_column + 1)
        return {
            by_position[row_index, column_index]: styled_cell.number_format or "General"
            for row_index, row in enumerate(rows)
            for column_index, styled_cell in enumerate(row)
            if (row_index, column_index) in by_position
        }


def _read_xls_formats(path: Path, sheet: str, cells: Collection[TypedCell]) -> dict[TypedCell, str]:
    with xlrd.open_workbook(path, formatting_info=True, logfile=io.StringIO()) as book:
        get_style_index = book.sheet_by_name(sheet).cell_xf_index
        format_ids = {cell: book.xf_list[get_style_index(cell.row, cell.column)].format_key for cell in cells}
        return {
            cell: BUILTIN_FORMATS.get(format_id) or str(book.format_map[format_id].format_str)
            for cell, format_id in format_ids.items()
        }
