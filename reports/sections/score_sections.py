"""The two standard layouts of a section of scores, with their differences, legends and published rows."""

from collections.abc import Sequence

from ..columns import MetricColumn
from ..document import PARTIAL_SYMBOL, DocumentSection
from ..notes import build_legend, build_verdicts
from ..published import describe_published_scores, load_published_scores
from ..run_groups import RunGroups
from ..scores import CONTROLS_TABLE, PAIRS_TABLE, apply_holm_correction, compute_pair_scores, compute_scores
from ..tables import build_run_column_tables, build_run_row_tables
from .base import ReportContext


def build_run_row_section(
    context: ReportContext,
    table: str,
    title: str,
    columns: Sequence[MetricColumn],
    notes: Sequence[str],
    *,
    name: str | None = None,
    is_in_paper: bool = False,
) -> DocumentSection:
    """Return a section with a row for each run group, and verdicts on the differences.

    Args:
        table: The value of the CSV column `table`, and the default of the section's `name`.
        is_in_paper: Whether `--published` adds rows.
    """
    groups, config = context.groups, context.config
    scores = [
        *compute_scores(table, columns, groups.baseline.name),
        *compute_pair_scores(PAIRS_TABLE, columns, groups.additional_pairs if config.pairs else []),
        *compute_pair_scores(CONTROLS_TABLE, columns, groups.control_pairs),
    ]
    tested_groups = groups.requested if config.pairs else groups.requested[-1:]
    all_notes = [
        *(verdict for group in tested_groups for verdict in build_verdicts(scores, group.name)),
        *build_legend(scores, groups, show_intervals=config.intervals),
        *notes,
    ]
    if config.published and is_in_paper:
        scores += load_published_scores(table, columns)
        all_notes.append(describe_published_scores(columns))
    return DocumentSection(
        name=name or table,
        title=title,
        tables=build_run_row_tables(
            columns, scores, _get_labels(groups, columns), show_intervals=config.intervals
        ),
        notes=all_notes,
        scores=scores,
        has_score_plot=bool(scores),
        has_results=bool(scores),
    )


def build_run_column_section(
    context: ReportContext,
    table: str,
    title: str,
    columns: Sequence[MetricColumn],
    notes: Sequence[str],
    *,
    text_headers: Sequence[str],
    count_header: str = "Facts",
    use_holm_correction: bool = False,
    is_in_paper: bool = False,
) -> DocumentSection:
    """Return the transposed section, with a row for each of `columns`, such as the relations of a dataset."""
    groups, config = context.groups, context.config
    scores = compute_scores(table, columns, groups.baseline.name)
    if use_holm_correction:
        scores = apply_holm_correction(scores)
    all_notes = [*build_legend(scores, groups, show_intervals=config.intervals), *notes]
    if any(score.partial for score in scores):
        all_notes.append(f"{PARTIAL_SYMBOL} Not all of the official {count_header.lower()}.")
    if config.published and is_in_paper:
        scores += load_published_scores(table, columns)
        all_notes.append(describe_published_scores(columns))
    labels = _get_labels(groups, columns)
    return DocumentSection(
        name="-".join(filter(None, [*table.split(), columns[0].spec.protocol])),
        title=title,
        tables=build_run_column_tables(
            text_headers, columns, scores, labels, show_intervals=config.intervals, count_header=count_header
        ),
        notes=all_notes,
        scores=scores,
        has_results=bool(scores),
    )


def _get_labels(groups: RunGroups, columns: Sequence[MetricColumn]) -> dict[str, str]:
    """Return the labels of a table's groups by name. Only LAMA has tilted results."""
    has_lama_column = any(column.spec.protocol for column in columns)
    return {group.name: group.label for group in (groups if has_lama_column else groups.untilted)}
