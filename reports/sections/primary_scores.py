"""The primary scores that the size and cost tables repeat."""

from collections.abc import Mapping
from typing import NamedTuple

from ...core.metrics import get_metric_label
from ..columns import MetricColumn
from ..document import MISSING_CELL, ReportCell
from ..results import StoredLamaResult, StoredRankingResult
from ..scores import Score, compute_scores
from ..tables import build_score_cell
from .base import ReportContext
from .lama.comparison import compare_lama_results
from .ranking.comparison import compare_ranking_results

_PRIMARY_RANKING_PROBES = ("bear", "facts")


class PrimaryScores(NamedTuple):
    scores: dict[str, dict[str, Score]]  # by header, then by group name
    results: Mapping[str, StoredLamaResult | StoredRankingResult]  # of the first table, by group name

    def build_cells(self, group_name: str) -> list[ReportCell]:
        return [
            build_score_cell(column[group_name]) if group_name in column else MISSING_CELL
            for column in self.scores.values()
        ]


def collect_primary_scores(context: ReportContext) -> PrimaryScores:
    """Return T-REx, which has most of LAMA's facts, and the first metric of BEAR and of the user's facts."""
    columns: dict[str, MetricColumn] = {}
    all_results: list[Mapping[str, StoredLamaResult | StoredRankingResult]] = []
    for lama in context.compute_once(compare_lama_results).comparisons:
        all_results.append(lama.results)
        for column in lama.dataset_columns:
            if column.spec.key == "TREx" and column.estimates:
                header = f"{column.spec.name} {get_metric_label(column.spec.measure)} ({lama.protocol})"
                columns[header] = column
    for ranking in context.compute_once(compare_ranking_results):
        all_results.append(ranking.results)
        column = ranking.dataset_columns[0]
        if ranking.probe in _PRIMARY_RANKING_PROBES:
            header = f"{ranking.title.removeprefix('Facts of ')} {get_metric_label(column.spec.measure)}"
            columns[header] = column
    baseline_name = context.groups.baseline.name
    scores = {
        header: {score.run: score for score in compute_scores("", [column], baseline_name)}
        for header, column in columns.items()
    }
    return PrimaryScores(scores, all_results[0] if all_results else {})
