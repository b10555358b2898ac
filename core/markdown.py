"""Markdown that is also readable in a terminal, with users' text escaped."""

import re
from collections.abc import Sequence

from rich.cells import cell_len

from .logs import escape_unprintable

# An underscore between two letters or digits is not markup, and is common in names.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", escape_unprintable(text))


def format_code(text: str) -> str:
    """Return `text` as a code span."""
    text = escape_unprintable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_column_count: int = 1) -> str:
    """Return a table of cells that are already escaped.

    The first `text_column_count` columns are left-aligned, and the others are right-aligned.
    """
    widths = [max(3, *map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    delimiter_row = [
        ":".ljust(width, "-") if index < text_column_count else ":".rjust(width, "-")
        for index, width in enumerate(widths)
    ]

    def format_row(cells: Sequence[str]) -> str:
        padded_cells = []
        for index, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            padded_cells.append(cell + padding if index < text_column_count else padding + cell)
        return f"| {' | '.join(padded_cells)} |"

    return "\n".join(map(format_row, [header, delimiter_row, *rows]))
