"""A table for each ranking or question-answering experiment, and one of its relations."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from ...document import DocumentSection
from ...results import StoredRankingResult
from ..base import ReportContext, ReportSection
from ..score_sections import build_run_column_section, build_run_row_section
from .comparison import RankingComparison, compare_ranking_results

_ALL_RANKING_TABLES = "further"


def is_comparison_requested(context: ReportContext, comparison: RankingComparison) -> bool:
    return context.is_requested(_ALL_RANKING_TABLES, comparison.probe.lower())


class RankingSection(ReportSection):
    """The tables of all ranking probes. They use only records and items, so a new probe needs no code."""

    table_names: ClassVar[tuple[str, ...]] = (_ALL_RANKING_TABLES, "facts", "bear", "pararel", "qa")

    def list_table_names(self, context: ReportContext) -> Iterable[str]:
        results = (result for group in context.groups for result in group.get_results(StoredRankingResult))
        # `--table lama` would suggest Table 1, but select only mLAMA and the variants.
        return {*self.table_names, *(result.probe.lower() for result in results)} - {"lama"}

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        for comparison in context.compute_once(compare_ranking_results):
            if not is_comparison_requested(context, comparison):
                continue
            name, title = comparison.name, comparison.title
            yield build_run_row_section(context, name, title, comparison.dataset_columns, comparison.notes)
            if len(comparison.relation_columns) > 1:
                yield build_run_column_section(
                    context,
                    f"{name} by relation",
                    f"{title}, by relation ({comparison.primary_metric_label})",
                    comparison.relation_columns,
                    notes=[],
                    text_headers=["Relation"],
                    count_header=comparison.items.results[0].item_noun.capitalize(),
                    use_holm_correction=True,
                )
