"""The columns of a user's table that a probe's items keep."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import orjson
lazy import pandas as pd

from ..core.io.tables import DataTable
from ..core.io.tables.cells import convert_to_text

INPUT_PREFIX = "input_"

# Without leading zeros, and with few enough digits for a float, so that identifiers stay text.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]\d{1,2})?", re.ASCII)
_MISSING_NUMBERS = frozenset(["na", "n/a", "nan", "null", "none", "#n/a"])


def build_input_columns(
    table: DataTable, lines: Sequence[int], omitted_roles: Collection[str]
) -> pd.DataFrame:
    """Return a row for each of `lines`, with the columns of `table` except those of `omitted_roles`.

    `table` must be read with `keep_cells`. A column of numbers is numeric, and any other is text, with lists
    as JSON. An empty cell is null. The types depend on all rows of `table`, not on `lines`.
    """
    omitted_names = [table.headers[role] for role in omitted_roles if role in table.headers]
    columns = {
        name: _convert_column(cells).reindex(lines).reset_index(drop=True)
        for name, cells in table.cells.items()
        if name and not any(f"{name}.".startswith(f"{omitted}.") for omitted in omitted_names)
    }
    return pd.DataFrame(columns, index=range(len(lines)))


def join_input_columns(items: pd.DataFrame, input_columns: pd.DataFrame) -> pd.DataFrame:
    """Return `items` and `input_columns` side by side. A name that `items` has gets `INPUT_PREFIX`."""
    new_names: dict[str, str] = {}
    for name in input_columns.columns.intersection(items.columns):
        new_name = name
        while new_name in items or new_name in input_columns or new_name in new_names.values():
            new_name = INPUT_PREFIX + new_name
        new_names[name] = new_name
    return pd.concat([items, input_columns.rename(columns=new_names).set_axis(items.index)], axis=1)


def _convert_column(cells: dict[int, Any]) -> pd.Series:
    if all(isinstance(cell, bool) for cell in cells.values()):
        return pd.Series(cells, dtype="boolean")
    texts = {line: text for line, cell in cells.items() if (text := _format_cell(cell))}
    numbers = {line: text for line, text in texts.items() if text.casefold() not in _MISSING_NUMBERS}
    if numbers and all(map(_NUMBER.fullmatch, numbers.values())):
        return pd.to_numeric(pd.Series(numbers, dtype=object))
    return pd.Series(texts, dtype="str")


def _format_cell(cell: Any) -> str:
    try:
        return convert_to_text(cell)
    except ValueError:  # a list
        options = orjson.OPT_NON_STR_KEYS
        return orjson.dumps(cell, default=_convert_for_json, option=options).decode()


def _convert_for_json(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)
