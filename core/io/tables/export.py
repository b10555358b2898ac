"""Writing a DataFrame as CSV."""

from typing import Any

from ...logs import escape_unprintable


def format_csv(table: Any) -> str:
    """Return a DataFrame as CSV, with text escaped so that a spreadsheet does not run it as a formula."""
    texts = {name: table[name].map(_escape_cell) for name in table.select_dtypes(exclude=["number", "bool"])}
    return table.assign(**texts).to_csv(index=False, lineterminator="\n")


def _escape_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    prefix = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
    return prefix + escape_unprintable(value)
