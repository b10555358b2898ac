"""Selects the runs' ranking results, and computes the columns and the notes of each table."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ....core.statements import capitalize_first_letter
from ...bootstrap import compute_resampled_sums
from ...columns import ColumnSpec, MetricColumn, build_metric_column
from ...descriptions import describe_results
from ...item_validation import MAX_PROPORTION
from ...results import StoredRankingResult
from ...run_groups import RunGroups
from ...statistics import BootstrapEstimate, build_strata
from ..base import ReportContext
from .item_index import ItemIndex
from .notes import describe_scores, describe_selection
from .paired_items import PairedItems
from .selection import RankingCandidates, RankingRun, label_tables, select_tables

_UNRANKED_METRICS = ("abstained",)  # neither direction is better
_CORRELATIONS = ("spearman",)


@dataclass(frozen=True, kw_only=True)
class RankingComparison:
    """The content of one table."""

    name: str  # the task, with a numeric suffix from the task's second table on
    probe: str
    title: str
    metrics: list[str]  # the first is the primary one
    primary_metric_label: str
    dataset_columns: list[MetricColumn]  # for each dataset and metric
    relation_columns: list[MetricColumn]  # for the primary metric
    notes: list[str]
    results: dict[str, StoredRankingResult]  # one for each group
    items: PairedItems


def compare_ranking_results(context: ReportContext) -> list[RankingComparison]:
    index = ItemIndex()
    table_counts = Counter[str]()
    comparisons = []
    for title, candidates in sorted(_collect_candidates(context.groups).items()):
        selections = list(select_tables(candidates, index))
        shown = {result for selection in selections for result in selection.results.values()}
        hidden_count = sum(map(len, candidates.values())) - len(shown)
        if selections[0].anchor.probe in ("facts", "qa"):
            title = capitalize_first_letter(title)
        labels = label_tables(selections)
        for selection, label in zip(selections, labels, strict=True):
            task = selection.anchor.table_name
            table_counts[task] += 1
            name = f"{task}-{table_counts[task]}" if table_counts[task] > 1 else task
            notes = list(describe_selection(selection, candidates, index, context.config.runs_directory))
            if hidden_count:
                notes.append(f"Results with other settings that are not shown: {hidden_count:,}.")
            full_title = f"{title} ({label})" if label else title
            comparisons.append(_build_comparison(name, full_title, selection.results, index, notes))
    return comparisons


def _collect_candidates(groups: RunGroups) -> dict[str, RankingCandidates]:
    """Return the results by title."""
    candidates: dict[str, dict[RankingRun, list[StoredRankingResult]]] = {}
    for group in groups:
        for result in group.get_results(StoredRankingResult):
            if result.item_count:
                run = RankingRun(group.name, result.run_name, group.is_requested)
                candidates.setdefault(result.provenance["title"], {}).setdefault(run, []).append(result)
    return dict(candidates)


def _build_comparison(
    name: str,
    title: str,
    results_by_run: Mapping[RankingRun, StoredRankingResult],
    index: ItemIndex,
    selection_notes: Sequence[str],
) -> RankingComparison:
    items = PairedItems(results_by_run, index)
    results, metric_labels = items.results, items.results[0].provenance["measures"]
    metrics = [
        metric
        for metric in results[0].report_metrics
        if all(metric in result.report_metrics for result in results)
    ]
    if not metrics:
        raise results[-1].build_corrupt_error(f"its metrics are not those of {results[0].path}")
    fact_scores = items.average_templates(items.read_metrics(metrics))
    builder = _RankingColumnBuilder(title, items, metrics)
    samples_by_dataset: dict[str, list[_RelationSample]] = {}
    relation_columns = []
    for key, relation_scores in fact_scores.groupby("relation", sort=False):
        scores = relation_scores.to_numpy()
        sample = _RelationSample(scores, compute_resampled_sums(scores, zlib.crc32(key.encode())))
        dataset, _, relation = key.partition("/")
        samples_by_dataset.setdefault(dataset, []).append(sample)
        relation_columns.append(builder.build_column(key, relation or key, metrics[0], [sample]))
    dataset_columns = []
    for dataset, samples in samples_by_dataset.items():
        for metric in metrics:
            header = (
                f"{dataset} {metric_labels[metric]}" if len(samples_by_dataset) > 1 else metric_labels[metric]
            )
            dataset_columns.append(builder.build_column(dataset, header, metric, samples))
    return RankingComparison(
        name=name,
        probe=results[0].probe,
        title=title,
        metrics=metrics,
        primary_metric_label=metric_labels[metrics[0]],
        dataset_columns=dataset_columns,
        relation_columns=relation_columns,
        notes=[
            *describe_scores(items, len(fact_scores)),
            *selection_notes,
            describe_results(results),
        ],
        results={run.group_name: result for run, result in results_by_run.items()},
        items=items,
    )


class _RelationSample(NamedTuple):
    """The columns of both arrays are each result's compared metrics in turn."""

    fact_scores: np.ndarray  # [facts, results * metrics]
    resampled_sums: np.ndarray  # [1 + RESAMPLE_COUNT, results * metrics]


class _RankingColumnBuilder:
    """Builds the columns of one table."""

    def __init__(self, title: str, items: PairedItems, metrics: list[str]) -> None:
        results = items.results
        self._items = items
        self._title = title
        self._probe = results[0].probe
        self._metrics = metrics
        self._is_macro_average = results[0].provenance["mean_over"] == "relations"
        self._seeds = [result.seed for result in results]

    def build_column(
        self, key: str, header: str, metric: str, samples: Sequence[_RelationSample]
    ) -> MetricColumn:
        columns = slice(self._metrics.index(metric), None, len(self._metrics))
        sizes = [len(sample.fact_scores) for sample in samples]
        means = [sample.resampled_sums[:, columns] / len(sample.fact_scores) for sample in samples]
        draws = np.average(means, 0, None if self._is_macro_average else sizes)
        fact_scores = np.vstack([sample.fact_scores[:, columns] for sample in samples])
        is_in_unit_range = bool(fact_scores.min() >= 0 and fact_scores.max() < MAX_PROPORTION)
        estimate = BootstrapEstimate(
            self._seeds,
            np.asfortranarray(draws),
            np.asfortranarray(fact_scores),
            build_strata(sizes) if self._is_macro_average else [],
            is_proportion=is_in_unit_range and metric not in _CORRELATIONS,
        )
        spec = ColumnSpec(probe=self._probe, key=key, name=header, measure=metric, title=self._title)
        column = build_metric_column(spec, estimate, self._items.result_indices, self._items.partial_groups)
        return replace(column, best=None) if metric in _UNRANKED_METRICS else column
