"""The displayed text and merged cells of an OpenDocument sheet, which calamine does not provide."""

import zipfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from xml.etree import ElementTree

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"


class OdsSheet:
    """One sheet's XML. Row and column indices are 0-based."""

    def __init__(self, path: Path, name: str) -> None:
        with zipfile.ZipFile(path) as archive:
            tables = ElementTree.parse(archive.open("content.xml")).iter(f"{_TABLE}table")
        table = next(table for table in tables if table.get(f"{_TABLE}name") == name)
        self._rows = [list(row) for row in table.iter(f"{_TABLE}table-row")]
        self._row_starts = _find_starts(list(table.iter(f"{_TABLE}table-row")), "rows")

    def get_text(self, row: int, column: int) -> str:
        cells = self._rows[bisect_right(self._row_starts, row) - 1]
        paragraph = cells[bisect_right(_find_starts(cells, "columns"), column) - 1].find(f"{_TEXT}p")
        return "" if paragraph is None else "".join(paragraph.itertext())

    def find_merged_ranges(self) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        """Yield the row and column of each range's first cell, and of its last."""
        for top, cells in zip(self._row_starts, self._rows, strict=False):
            for left, cell in zip(_find_starts(cells, "columns"), cells, strict=False):
                height, width = (
                    int(cell.get(f"{_TABLE}number-{axis}-spanned", 1)) for axis in ("rows", "columns")
                )
                if height * width > 1:
                    yield (top, left), (top + height - 1, left + width - 1)


def _find_starts(elements: Sequence[ElementTree.Element], axis: str) -> list[int]:
    """Return the index at which each element starts. One element may encode several equal rows or cells."""
    counts = (int(element.get(f"{_TABLE}number-{axis}-repeated", 1)) for element in elements)
    return list(accumulate(counts, initial=0))
