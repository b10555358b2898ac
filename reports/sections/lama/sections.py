"""LAMA's report sections."""

from collections.abc import Iterator

from ....core.metrics import METRIC_LABELS
from ...document import DocumentSection
from ..autoprompt import build_paper_columns
from ..base import ReportContext, ReportSection
from ..score_sections import build_run_column_section, build_run_row_section
from .cases import build_case_section
from .comparison import LamaComparison, compare_lama_results

_PROTOCOL_DESCRIPTIONS = {
    "lama": "templates, as in Petroni et al. 2019",
    "paper": "evidence sentences, as in Sadeq et al. 2023",
}


class LamaOverviewSection(ReportSection):
    """Table 1 for each protocol: LAMA's datasets, and AutoPrompt's three classification tasks."""

    table_names = ("1",)

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        comparisons = context.compute_once(compare_lama_results).comparisons
        autoprompt_columns, autoprompt_notes = build_paper_columns(context)
        for comparison in comparisons:
            yield build_run_row_section(
                context,
                "1",
                _format_overview_title(context, comparison.protocol),
                comparison.dataset_columns + autoprompt_columns,
                comparison.notes + autoprompt_notes,
                name=f"1-{comparison.protocol}",
                is_in_paper=True,
            )
        if autoprompt_columns and not comparisons:
            title = "Table 1: AutoPrompt accuracy"
            yield build_run_row_section(
                context, "1", title, autoprompt_columns, autoprompt_notes, is_in_paper=True
            )


class LamaBreakdownSection(ReportSection):
    """For each protocol: case studies, and scores by relation, by informativeness and by exposure."""

    table_names = ("3", "4", "informativeness", "exposure")

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        for comparison in context.compute_once(compare_lama_results).comparisons:
            if comparison.cases:
                yield build_case_section(comparison.cases)
            yield from self._build_score_sections(context, comparison)

    def _build_score_sections(
        self, context: ReportContext, comparison: LamaComparison
    ) -> Iterator[DocumentSection]:
        metric, protocol = METRIC_LABELS[context.config.measure], f"{comparison.protocol} protocol"
        result_notes = [] if context.is_requested("1") else comparison.notes  # Table 1 has them otherwise
        if comparison.relation_columns and context.is_requested("4"):
            yield build_run_column_section(
                context,
                "4",
                f"Table 4: {metric} by relation, {protocol}",
                comparison.relation_columns,
                result_notes,
                text_headers=["Relation", "Name"],
                use_holm_correction=True,
                is_in_paper=True,
            )
        if comparison.informativeness_columns:
            yield build_run_column_section(
                context,
                "informativeness",
                f"{metric} by how informative the answer is, {protocol}",
                comparison.informativeness_columns,
                comparison.informativeness_notes + result_notes,
                text_headers=["Weight"],
            )
        if comparison.exposure_columns:
            yield build_run_column_section(
                context,
                "exposure",
                f"{metric} by exposure in training, {protocol}",
                comparison.exposure_columns,
                comparison.exposure_notes + result_notes,
                text_headers=["Exposure"],
            )


class LamaMismatchSection(ReportSection):
    """For each protocol whose results are not comparable, a note with the commands that fix it."""

    # Every table that shows LAMA scores.
    table_names = (*LamaOverviewSection.table_names, *LamaBreakdownSection.table_names, "size", "cost")

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        for protocol, mismatch in context.compute_once(compare_lama_results).mismatches.items():
            yield DocumentSection(
                name=f"1-{protocol}",
                title=_format_overview_title(context, protocol),
                notes=[f"**Not shown.** {mismatch.format_markdown()}"],
                has_results=False,
                error_message=mismatch.format_text(),
            )


def _format_overview_title(context: ReportContext, protocol: str) -> str:
    metric = METRIC_LABELS[context.config.measure]
    return f"Table 1: LAMA {metric}, {protocol} protocol ({_PROTOCOL_DESCRIPTIONS[protocol]})"
