"""Reading CSV and TSV files."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from ...errors import InputError
from ..limits import MAX_FILE_CHARACTERS
from ..text import BYTE_ORDER_MARK, read_all_lines
from .columns import ColumnMatcher
from .grid import MAX_HEADER_LINE, RawRow, read_grid

_SEPARATORS = "\t,;|"
_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')

type _Cells = tuple[int, list[str]]  # a row's line number and cells


def read_delimited(
    path: Path, suffix: str, matcher: ColumnMatcher, encoding: str, default_header: Sequence[str]
) -> Iterator[RawRow]:
    # In concatenated files, a byte-order mark can start a later line too.
    lines = [line.removeprefix(BYTE_ORDER_MARK) for line in read_all_lines(path, encoding=encoding)]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_CHARACTERS))
    header_index, separator, header = _find_header(path, lines, matcher, default_header)
    if len(header) == 1:  # a single column does not identify the separator
        separator = "," if suffix == ".csv" else "\t"
    rows = list(_split_rows(path, lines, header_index + 1, separator, len(header)))
    if separator in ",;":
        _check_unquoted_separators(path, lines, (header_index + 1, header), rows, matcher, separator)
    return read_grid(str(path), (header_index + 1, header), rows, matcher, separator)


def _find_header(
    path: Path, lines: list[str], matcher: ColumnMatcher, default_header: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Return the index, separator and cells of the first line that names all required columns."""
    candidates = [
        (index, separator, next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True)))
        for index, line in islice((item for item in enumerate(lines) if item[1].strip()), MAX_HEADER_LINE)
        for separator in _SEPARATORS
    ]
    if not candidates:
        raise InputError(f"{path} is empty.")

    def score_candidate(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        """Break ties for the first line's widest split, so that an error lists its columns."""
        index, _, cells = candidate
        return matcher.count_required(cells), len(cells) if index == candidates[0][0] else 0

    best = max(candidates, key=score_candidate)
    if default_header and matcher.count_required(best[2]) < len(matcher.required_roles):
        separator_counts = Counter(
            separator for _, separator, cells in candidates if len(cells) == len(default_header)
        )
        best = -1, max(_SEPARATORS, key=separator_counts.__getitem__), list(default_header)
    matcher.check_complete(best[2], str(path))
    return best


def _check_unquoted_separators(
    path: Path,
    lines: list[str],
    header_row: _Cells,
    rows: list[_Cells],
    matcher: ColumnMatcher,
    separator: str,
) -> None:
    """Reject an unquoted separator, as in `Korea, South,Seoul`, that an omitted last cell would hide.

    The evidence is a space after only some of a row's separators, which most rows and the header lack.
    """
    header_line, header = header_row
    indices = matcher.find_indices(header)
    min_width = 1 + max(indices[role] for role in matcher.required_roles)
    rows = [(line, cells) for line, cells in rows if any(cells)]
    if min_width == len(header):
        return

    def has_mixed_spacing(line: int) -> bool:
        if f"{separator} " not in lines[line - 1]:
            return False
        cells = _QUOTED.sub('""', lines[line - 1]).rstrip(f"\n {separator}").split(separator)[1:]
        return len({cell.startswith(" ") for cell in cells}) > 1

    shifted_lines = [line for line, cells in rows if len(cells) > min_width and has_mixed_spacing(line)]
    if 0 < len(shifted_lines) <= (len(rows) + 1) // 2 and not (
        header_line and has_mixed_spacing(header_line)
    ):
        raise InputError(
            f"{path}, line {shifted_lines[0]}: {lines[shifted_lines[0] - 1].strip()[:80]!r} "
            f"has a space after only some of its {separator!r}. If that one is part of a text, put the cell "
            "in double quotes; otherwise delete the space."
        )


def _split_rows(path: Path, lines: list[str], start: int, separator: str, width: int) -> Iterable[_Cells]:
    """Split lines into cells. In a benchmark's TSV quotes are text, and a CSV reader would merge rows."""
    if separator != "\t":
        return _split_quoted_rows(path, lines, start, separator)

    def is_rectangular(rows: Iterable[_Cells]) -> bool:
        return all(len(cells) == width or not "".join(cells).strip() for _, cells in rows)

    unquoted = [
        (number, line.rstrip("\n").split("\t")) for number, line in enumerate(lines[start:], start + 1)
    ]
    if not any('"' in cell and not _QUOTED.fullmatch(cell) for _, cells in unquoted for cell in cells):
        return _split_quoted_rows(path, lines, start, separator)
    if is_rectangular(unquoted):
        return unquoted
    try:  # quoted cells may hold tabs or line breaks
        quoted = list(_split_quoted_rows(path, lines, start, separator))
    except InputError:
        return unquoted
    if not is_rectangular(quoted):
        return unquoted
    for line, cells in quoted:
        if any("\t" in cell and "\n" in cell for cell in cells):
            raise InputError(
                f"{path}, line {line}: a quote here closes in a later row. If it is text, one of those "
                "rows has too few columns. If they are one cell, save the file as CSV or JSON Lines."
            )
    return quoted


def _split_quoted_rows(path: Path, lines: list[str], start: int, separator: str) -> Iterator[_Cells]:
    reader = csv.reader(lines[start:], delimiter=separator, strict=True, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + 1 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line}: a quote is not closed ({error}). Write " in a cell as "".'
        ) from error
