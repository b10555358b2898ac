"""A report's content, independent of its output format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..core.system import ceil_div
from .scores import Score

PARTIAL_SYMBOL = "†"


@dataclass(frozen=True)
class ReportCell:
    text: str  # unescaped; each format escapes it
    sort_value: float | None = None  # for a numeric cell
    is_best: bool = False
    footnote_symbols: str = ""


MISSING_CELL = ReportCell("-")


@dataclass(frozen=True, kw_only=True)
class ReportTable:
    caption: str = ""
    headers: list[str]
    rows: list[list[ReportCell]]
    text_column_count: int = 1  # the leading columns, which are aligned left
    is_prose: bool = False  # whether its text may be wrapped

    def split_columns(self, max_numeric_columns: int) -> list[ReportTable]:
        """Return tables of about equal width, each of which repeats the text columns."""
        text_count = self.text_column_count
        numeric_count = len(self.headers) - text_count
        width = ceil_div(numeric_count, ceil_div(numeric_count, max_numeric_columns))
        return [
            replace(
                self,
                caption=self.caption if start == text_count else "",
                headers=self.headers[:text_count] + self.headers[start : start + width],
                rows=[row[:text_count] + row[start : start + width] for row in self.rows],
            )
            for start in range(text_count, len(self.headers), width)
        ]


@dataclass(frozen=True, kw_only=True)
class DocumentSection:
    """A heading with its tables and notes, and the data behind them.

    Attributes:
        name: An identifier, for HTML anchors and the names of plots.
        notes: Inline Markdown: text, **bold** and `code`. A note with bold text is a warning.
        scores: Its rows of `Report.scores` and of the CSV.
        data_rows: Dataclass instances for `Report`'s other DataFrames and for plots.
        has_score_plot: Whether `scores` are plotted with their confidence intervals.
        has_bucket_plot: Whether `scores` are plotted with a row for each of their keys.
        has_results: A report in which no section has results is an error.
        error_message: The message of that error, if this section knows its cause.
    """

    name: str
    title: str
    tables: list[ReportTable] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    data_rows: Sequence[object] = ()
    has_score_plot: bool = False
    has_bucket_plot: bool = False
    has_results: bool = True
    error_message: str | None = None
