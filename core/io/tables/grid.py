"""Rows of cells under a header line, as delimited text and spreadsheets have them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...errors import InputError
from ..strings import fold_name
from .columns import ColumnMatcher

MAX_HEADER_LINE = 20  # among the lines that are not blank
_RULE_CELL = re.compile(r"\s*(:?-{3,}:?|:-+:?|-+:)?\s*")  # under the header of a Markdown table


class RawRow(NamedTuple):
    """A row in any format, before its cells are converted."""

    line: int
    header: tuple[str, ...]
    cells: Sequence[Any]  # may be fewer than the header's names


def read_grid(
    source: str,
    header_row: tuple[int, Sequence[str]],
    rows: Sequence[tuple[int, Sequence[Any]]],
    matcher: ColumnMatcher,
    separator: str,
) -> Iterator[RawRow]:
    """Yield the rows that hold data. Blank rows and repeated headers are dropped.

    Raises:
        InputError: If a row's cells do not line up with the header.
    """
    header = tuple(header_row[1])
    matcher.check_unambiguous(header, f"{source}, line {header_row[0]}")
    indices = matcher.find_indices(header)
    keys = list(map(fold_name, header))
    distinct_keys = set(keys) - {""}
    required_indices = [indices[role] for role in matcher.required_roles]
    last_required_index = max(required_indices)
    rows = [(line, cells) for line, cells in rows if not _is_blank(cells)]
    if rows and all(_RULE_CELL.fullmatch(str(cell)) for cell in rows[0][1]):
        del rows[0]
    padded_width = max(len(header), min((len(cells) for _, cells in rows), default=0))
    for line, cells in rows:
        is_short = len(cells) <= last_required_index
        if not is_short and fold_name(str(cells[required_indices[0]])) in distinct_keys:  # a cheap first test
            row_keys = [fold_name(str(cell)) for cell in cells]
            if set(row_keys) - {""} == distinct_keys:  # a repeated header, from concatenated files
                if any(row_keys[index : index + 1] != [keys[index]] for index in indices.values()):
                    raise InputError(
                        f"{source}, line {line}: a second header has the columns in another order. Keep one."
                    )
                continue
        # An unquoted separator shifts the later cells right, which an empty last column would hide.
        first_extra_index = last_required_index + 1 if len(cells) > padded_width else len(header)
        if is_short or not _is_blank(cells[first_extra_index:]):
            message = f"{source}, line {line}: {len(cells)} cells where there are {len(header)} columns."
            if separator:
                message += f" A cell with {separator!r} or a line break in it needs double quotes."
            raise InputError(message)
        yield RawRow(line, header, cells)


def _is_blank(cells: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)
