"""Lays out scores as tables."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, log10

from .columns import SCORE_DIGITS, MetricColumn
from .document import MISSING_CELL, PARTIAL_SYMBOL, ReportCell, ReportTable
from .scores import DIFFERENCE_TABLES, PUBLISHED_SOURCE, Score

type _CellBuilder = Callable[[Score], ReportCell]

_SIGNIFICANCE_SYMBOL = "*"
_MAX_DIFFERENCE_COLUMNS = 7
_MAX_INTERVAL_COLUMNS = 4


def build_score_cell(score: Score, show_interval: bool = False) -> ReportCell:
    digits = SCORE_DIGITS
    if score.source == PUBLISHED_SOURCE and score.table == "2":  # the paper's Table 2 has one more digit
        digits += 1
    text = f"{score.value:.{digits}f}"
    if score.sd is not None:
        text += f" ± {score.sd:.{SCORE_DIGITS}f}"
    if show_interval and score.value_low is not None:
        text += f" ({score.value_low:.{SCORE_DIGITS}f} to {score.value_high:.{SCORE_DIGITS}f})"
    return ReportCell(text, score.value, score.best, PARTIAL_SYMBOL if score.partial else "")


def build_difference_cell(score: Score) -> ReportCell:
    if score.difference is None:
        return MISSING_CELL
    digits, margin_text = SCORE_DIGITS + 1, "?"
    if score.high is not None:
        margin = score.high - score.difference
        if margin:  # it must not be rounded to 0
            digits = max(digits, ceil(-log10(2 * margin)))
        margin_text = f"{margin:.{digits}f}"
    difference = round(score.difference, digits) + 0.0  # turns -0.0 into 0.0
    symbols = (_SIGNIFICANCE_SYMBOL if score.is_significant else "") + (
        PARTIAL_SYMBOL if score.partial else ""
    )
    return ReportCell(f"{difference:+.{digits}f} ± {margin_text}", score.difference, footnote_symbols=symbols)


def build_number_cell(value: float | None, unit: float, format_spec: str) -> ReportCell:
    """Return a cell that shows `value / unit`."""
    return MISSING_CELL if value is None else ReportCell(format(value / unit, format_spec), value)


def build_run_row_tables(
    columns: Sequence[MetricColumn],
    scores: Sequence[Score],
    labels: Mapping[str, str],
    *,
    show_intervals: bool,
) -> list[ReportTable]:
    """Return tables with a row for each group, followed by tables with a row for each difference.

    `labels` are by group name, in row order.
    """
    scores_by_row: dict[str, list[Score]] = {name: [] for name in labels}
    differences_by_row = defaultdict(list)
    for score in sorted(scores, key=lambda score: score.table in DIFFERENCE_TABLES):
        if score.table not in DIFFERENCE_TABLES:
            scores_by_row.setdefault(score.run, []).append(score)
        if score.against:
            differences_by_row[f"{score.run} vs {score.against}"].append(score)

    def build_table(
        header: str,
        row_scores: Mapping[str, list[Score]],
        shown: Sequence[MetricColumn],
        build_cell: _CellBuilder,
    ) -> ReportTable:
        rows = [
            [ReportCell(labels.get(name, name)), *(_find_cell(column, row, build_cell) for column in shown)]
            for name, row in row_scores.items()
        ]
        return ReportTable(headers=[header, *(column.spec.name for column in shown)], rows=rows)

    if show_intervals:  # the table is split, and no part should be empty
        columns = [column for column in columns if any(score.belongs_to(column) for score in scores)]
    table = build_table(
        "Model", scores_by_row, columns, partial(build_score_cell, show_interval=show_intervals)
    )
    tables = table.split_columns(_MAX_INTERVAL_COLUMNS) if show_intervals and columns else [table]
    if differences_by_row:
        compared_columns = [
            column
            for column in columns
            if any(score.against and score.belongs_to(column) for score in scores)
        ]
        table = build_table("Change", differences_by_row, compared_columns, build_difference_cell)
        tables += replace(table, caption="Differences, with 95% intervals").split_columns(
            _MAX_DIFFERENCE_COLUMNS
        )
    return tables


def _find_cell(column: MetricColumn, scores: Sequence[Score], build_cell: _CellBuilder) -> ReportCell:
    return next((build_cell(score) for score in scores if score.belongs_to(column)), MISSING_CELL)


def build_run_column_tables(
    text_headers: Sequence[str],
    columns: Sequence[MetricColumn],
    scores: Sequence[Score],
    labels: Mapping[str, str],
    *,
    show_intervals: bool,
    count_header: str,
) -> list[ReportTable]:
    """Return the transposed layout: a row for each of `columns`, and a table column for each group.

    A row starts with its name, or with its key and its name if there are two `text_headers`.
    """
    scores_by_cell = {(score.key, score.run): score for score in scores}

    def build_table(caption: str, names: Sequence[str], build_cell: _CellBuilder) -> ReportTable:
        rows = []
        for column in columns:
            row = [ReportCell(text) for text in [column.spec.key, column.spec.name][-len(text_headers) :]]
            row.append(ReportCell(f"{column.item_count:,}", column.item_count))
            for name in names:
                score = scores_by_cell.get((column.spec.key, name))
                row.append(build_cell(score) if score else MISSING_CELL)
            rows.append(row)
        headers = [*text_headers, count_header, *(labels.get(name, name) for name in names)]
        return ReportTable(caption=caption, headers=headers, rows=rows, text_column_count=len(text_headers))

    all_names = list(dict.fromkeys([*labels, *(score.run for score in scores)]))
    tables = [build_table("", all_names, partial(build_score_cell, show_interval=show_intervals))]
    if baseline_names := {score.run: score.against for score in scores if score.against}:
        caption = f"Differences from {next(iter(baseline_names.values()))}, with 95% intervals"
        compared_names = [name for name in labels if name in baseline_names]
        tables.append(build_table(caption, compared_names, build_difference_cell))
    return tables
