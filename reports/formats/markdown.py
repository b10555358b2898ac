"""Markdown, for a terminal and for GitHub."""

import re
from collections.abc import Sequence

from rich.cells import cell_len

from ...core.markdown import escape_markdown, format_table
from ..document import DocumentSection, ReportCell, ReportTable

_ESCAPED_MASK = re.compile(r"\\\[MASK\\\](?!\()")  # unescaped, "[MASK](" would start a link


def render_markdown(sections: Sequence[DocumentSection], max_width: int | None = None) -> str:
    """Return the document. A table that is wider than `max_width` is split into several."""
    return "\n\n".join(_render_section(section, max_width) for section in sections) + "\n"


def _render_section(section: DocumentSection, max_width: int | None) -> str:
    blocks = [f"## {escape_markdown(section.title)}"]
    for table in section.tables:
        if table.caption:
            blocks.append(f"### {escape_markdown(table.caption)}")
        blocks += _render_within_width(table, max_width)
    if section.notes:
        blocks.append("\n".join(f"- {note}" for note in section.notes))
    return "\n\n".join(blocks)


def _render_within_width(table: ReportTable, max_width: int | None) -> list[str]:
    """Return the fewest parts of `table` that fit, or all of it if no split fits."""
    if max_width and not table.is_prose:
        for column_count in range(len(table.headers), 0, -1):
            parts = list(map(_render_table, table.split_columns(column_count)))
            if all(cell_len(part.partition("\n")[0]) <= max_width for part in parts):
                return parts
    return [_render_table(table)]


def _render_table(table: ReportTable) -> str:
    rows = [list(map(_render_cell, row)) for row in table.rows]
    return format_table(list(map(escape_markdown, table.headers)), rows, table.text_column_count)


def _render_cell(cell: ReportCell) -> str:
    text = _ESCAPED_MASK.sub("[MASK]", escape_markdown(cell.text))
    # An asterisk at the end of a cell opens no emphasis, so it is not escaped.
    return (f"**{text}**" if cell.is_best else text) + cell.footnote_symbols
