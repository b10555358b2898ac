"""The entry point for reading tables. Each format yields raw rows, whose cells are assigned to roles here."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ..limits import enforce_limits
from ..text import DECOMPRESSORS
from . import objects
from .cells import convert_to_nested, convert_to_text
from .columns import Column, ColumnMatcher, TableConfig
from .delimited import read_delimited
from .grid import RawRow
from .spreadsheets import SPREADSHEET_SUFFIXES, read_spreadsheet

type TableSource = str | Path | Any  # also a DataFrame, a Dataset or a list of dicts

_MAX_UNUSED_CHARACTERS = 200
_CONVERTERS: dict[str, Callable[[Any], Any]] = {"nested": convert_to_nested, "raw": lambda cell: cell}


class TableRow(NamedTuple):
    line: int
    values: dict[str, Any]  # by role: text, or in a `nested` column also lists and dicts of text


@dataclass(frozen=True)
class DataTable:
    name: str  # a path, or the type of a table in memory
    row_unit: str  # what `TableRow.line` counts, from 1: line, row or item
    rows: list[TableRow] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)  # the name of the column that fills each role
    # With `keep_unused`: the short scalar cells of the other columns, by header name and line.
    unused: dict[str, dict[int, str]] = field(default_factory=dict)
    # With `keep_cells`: the stored value of each cell of every column that is not null, likewise.
    cells: dict[str, dict[int, Any]] = field(default_factory=dict)

    def locate(self, line: int) -> str:
        return f"{self.name}, {self.row_unit} {line}"


def read_table(
    source: TableSource,
    columns: Sequence[str | Column],
    options: TableConfig | None = None,
    *,
    default_header: Sequence[str] = (),
    keep_unused: bool = False,
    keep_cells: bool = False,
) -> DataTable:
    """Read `columns` from each row that is not blank. An empty cell, or an absent optional column, is "".

    Args:
        default_header: The columns of a delimited file that has no header line.

    Raises:
        InputError: If a required column is missing, or the table is malformed, ambiguous or empty.
    """
    options = options or TableConfig()
    specs = [Column(column) if isinstance(column, str) else column for column in columns]
    matcher = ColumnMatcher(specs, options.column_overrides)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        row_unit, raw_rows = _open_file(
            path, matcher, options.text_encoding, default_header, keep_unused, keep_cells
        )
        table = DataTable(str(path), row_unit)
    else:
        table = DataTable(f"The {type(source).__name__}", "row")
        raw_rows = objects.read_in_memory(source, table.name, matcher)
    raw_rows = _record_cells(table, raw_rows) if keep_cells else raw_rows
    rows = _assign_roles(table, raw_rows, matcher, keep_unused)
    table.rows.extend(
        enforce_limits(table.name, rows, lambda row: sum(len(str(cell)) for cell in row.values.values()))
    )
    if not table.rows:
        raise InputError(f"{table.name} has no rows.")
    return table


def _open_file(
    path: Path,
    matcher: ColumnMatcher,
    encoding: str,
    default_header: Sequence[str],
    keep_unused: bool,
    keep_cells: bool,
) -> tuple[str, Iterator[RawRow]]:
    """Return the unit that row numbers count, and the rows."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    suffix = (Path(path.stem).suffix if path.suffix.lower() in DECOMPRESSORS else path.suffix).lower()
    if suffix == ".parquet":
        return "row", objects.read_parquet(path, matcher, keep_unused=keep_unused, keep_cells=keep_cells)
    if suffix in SPREADSHEET_SUFFIXES:
        return "line", read_spreadsheet(path, matcher)
    if suffix not in (".json", ".jsonl", ".ndjson"):
        return "line", read_delimited(path, suffix, matcher, encoding, default_header)
    if objects.is_json_array(path, encoding):
        return "item", objects.read_json_array(path, encoding)
    return "line", objects.read_json_rows(path, encoding)


def _record_cells(table: DataTable, raw_rows: Iterable[RawRow]) -> Iterator[RawRow]:
    """Fill `table.cells`. A nested object is omitted, since each of its fields is a column."""
    for row in enforce_limits(table.name, raw_rows, lambda row: sum(len(str(cell)) for cell in row.cells)):
        for name, cell in zip(row.header, row.cells, strict=False):
            if cell is not None and not isinstance(cell, dict):
                table.cells.setdefault(name.strip(), {}).setdefault(row.line, cell)
        yield row


def _assign_roles(
    table: DataTable, raw_rows: Iterable[RawRow], matcher: ColumnMatcher, keep_unused: bool
) -> Iterator[TableRow]:
    converters = {column.role: _CONVERTERS.get(column.content, convert_to_text) for column in matcher.columns}
    indices_by_header: dict[tuple[str, ...], dict[str, int]] = {}  # JSON rows may each have other keys
    for line, header, cells in raw_rows:
        if (indices := indices_by_header.get(header)) is None:
            matcher.check_unambiguous(header, table.locate(line))
            indices = indices_by_header[header] = matcher.find_indices(header)
        values = dict.fromkeys(converters, "")
        for role, index in indices.items():
            try:
                values[role] = converters[role](cells[index]) if index < len(cells) else ""
            except ValueError as error:
                raise InputError(f"{table.locate(line)}: {header[index]!r} {error}.") from error
        if keep_unused:
            for index, (name, cell) in enumerate(zip(header, cells, strict=False)):
                is_scalar = isinstance(cell, str | int | float) and len(str(cell)) <= _MAX_UNUSED_CHARACTERS
                if is_scalar and index not in indices.values() and (text := convert_to_text(cell)):
                    table.unused.setdefault(name.strip(), {})[line] = text
        yield TableRow(line, values)
    if names := list(dict.fromkeys(name for header in indices_by_header for name in header)):
        matcher.check_complete(names, table.name)
        table.headers.update(
            {role: names[index].strip() for role, index in matcher.find_indices(names).items()}
        )
