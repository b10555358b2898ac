"""The calibration of each table's runs, with the data of its reliability diagram and coverage curve."""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ....core.calibration import (
    BIN_COUNT,
    CALIBRATION_PREFIXES,
    ReliabilityBins,
    compute_calibration,
    compute_coverage_curve,
    compute_reliability_bins,
)
from ...bootstrap import compute_resampled_sums
from ...columns import SCORE_DIGITS, ColumnSpec, MetricColumn, build_metric_column
from ...descriptions import format_names
from ...document import PARTIAL_SYMBOL, DocumentSection
from ...notes import build_legend
from ...results import ResultSeed, StoredRankingResult
from ...scores import PAIRS_TABLE, Score, compute_pair_scores, compute_scores
from ...statistics import BootstrapEstimate
from ...tables import build_run_row_tables
from ..base import ReportContext
from .comparison import RankingComparison, compare_ranking_results
from .section import RankingSection, is_comparison_requested

_TABLE = "calibration"
_HEADERS = {"confidence": ("ECE", "Brier"), "agreement": ("Agreement ECE", "Agreement Brier")}
_MAX_CURVE_POINTS = 400


@dataclass(frozen=True, kw_only=True)
class CalibrationCurves:
    """One group's curves for one confidence, over the items of all of its seeds."""

    run: str
    confidence: str  # the column of the items
    bins: ReliabilityBins
    coverages: np.ndarray
    accuracies: np.ndarray  # at each coverage


class _Confidences(NamedTuple):
    values: np.ndarray  # [items, results]
    is_correct: np.ndarray  # [items, results]
    fact_ids: np.ndarray  # [items]
    result_indices: dict[str, list[int]]  # by group name, the columns of its seeds
    seeds: list[ResultSeed]


class CalibrationSection(RankingSection):
    """ECE and the Brier score, for each table whose items have a confidence."""

    table_names = (_TABLE, *RankingSection.table_names)

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        for comparison in context.compute_once(compare_ranking_results):
            if context.is_requested(_TABLE) or is_comparison_requested(context, comparison):
                confidences = {
                    column: values
                    for column in CALIBRATION_PREFIXES
                    if (values := _read_confidences(comparison, column))
                }
                if confidences:
                    yield _build_section(context, comparison, confidences)


def _read_confidences(comparison: RankingComparison, column: str) -> _Confidences | None:
    """Return the items on which all results with this confidence have it, or None if there are none."""
    items, result_indices = comparison.items, defaultdict(list)
    results: list[StoredRankingResult] = []
    for name, indices in items.result_indices.items():
        for result in (items.results[index] for index in indices):
            if any(
                entry.get(f"{CALIBRATION_PREFIXES[column]}ece") is not None
                for entry in result.scores.values()
            ):
                result_indices[name].append(len(results))
                results.append(result)
    if not results:
        return None
    values = np.stack([items.read_values(result, column) for result in results], 1)
    is_known = ~np.isnan(values).any(1)
    if not is_known.any():
        return None
    is_correct = items.read_metrics(comparison.metrics[:1], results)
    seeds = [result.seed for result in results]
    return _Confidences(
        values[is_known], is_correct[is_known], items.fact_ids[is_known], result_indices, seeds
    )


def _build_section(
    context: ReportContext, comparison: RankingComparison, all_confidences: dict[str, _Confidences]
) -> DocumentSection:
    table, title = f"{comparison.name} {_TABLE}", f"{comparison.title}, {_TABLE}"
    groups, config = context.groups, context.config
    columns, scores, curves = [], list[Score](), list[CalibrationCurves]()
    for item_column, confidences in all_confidences.items():
        key = comparison.dataset_columns[0].spec.key
        ece_spec, brier_spec = (
            ColumnSpec(
                probe=comparison.probe,
                key=key,
                name=header,
                measure=CALIBRATION_PREFIXES[item_column] + metric,
                title=comparison.title,
            )
            for header, metric in zip(_HEADERS[item_column], ("ece", "brier"), strict=True)
        )
        brier = _build_brier_column(brier_spec, confidences, comparison.items.partial_groups)
        columns += [MetricColumn(ece_spec), brier]
        scores += _compute_ece_scores(table, ece_spec, confidences, brier.partial_groups)
        scores += compute_scores(table, [brier], groups.baseline.name)
        scores += compute_pair_scores(PAIRS_TABLE, [brier], groups.additional_pairs if config.pairs else [])
        curves += _compute_curves(item_column, confidences)
    labels = {group.name: group.label for group in groups.untilted}
    return DocumentSection(
        name=f"{_TABLE}-{comparison.name}",
        title=title,
        tables=build_run_row_tables(columns, scores, labels, show_intervals=config.intervals),
        notes=[
            *_describe_calibration(comparison, all_confidences),
            *build_legend(scores, groups, show_intervals=config.intervals),
        ],
        scores=scores,
        data_rows=curves,
    )


def _build_brier_column(
    spec: ColumnSpec, confidences: _Confidences, partial_groups: set[str]
) -> MetricColumn:
    errors = np.asfortranarray((confidences.values - confidences.is_correct) ** 2)
    has_templates = len(np.unique(confidences.fact_ids)) < len(errors)
    clusters = confidences.fact_ids if has_templates else None
    draws = np.asfortranarray(compute_resampled_sums(errors, clusters=clusters) / len(errors))
    estimate = BootstrapEstimate(confidences.seeds, draws, errors, clusters=clusters)
    return replace(
        build_metric_column(spec, estimate, confidences.result_indices, partial_groups), best="min"
    )


def _compute_ece_scores(
    table: str, spec: ColumnSpec, confidences: _Confidences, partial_groups: Set[str]
) -> list[Score]:
    """Return scores without intervals, since resampling biases the ECE upward."""
    pairs = zip(confidences.values.T, confidences.is_correct.T, strict=True)
    values = np.array([compute_calibration(*pair)["ece"] for pair in pairs], float)
    seed_values = {name: values[indices] for name, indices in confidences.result_indices.items()}
    displayed = {name: round(float(group.mean()), SCORE_DIGITS) for name, group in seed_values.items()}
    lowest, highest = min(displayed.values()), max(displayed.values())
    return [
        Score(
            table=table,
            **vars(spec),
            run=name,
            value=float(group.mean()),
            n=len(confidences.values),
            partial=name in partial_groups,
            best=displayed[name] == lowest < highest,
            seeds=len(group),
            sd=float(group.std(ddof=1)) if len(group) > 1 else None,
        )
        for name, group in seed_values.items()
    ]


def _compute_curves(column: str, confidences: _Confidences) -> Iterator[CalibrationCurves]:
    for name, indices in confidences.result_indices.items():
        pair = confidences.values[:, indices].ravel(), confidences.is_correct[:, indices].ravel()
        coverages, accuracies = compute_coverage_curve(*pair)
        points = np.unique(coverages.searchsorted(np.linspace(0, 1, _MAX_CURVE_POINTS + 1)[1:]))
        yield CalibrationCurves(
            run=name,
            confidence=column,
            bins=compute_reliability_bins(*pair),
            coverages=coverages[points],
            accuracies=accuracies[points],
        )


def _describe_calibration(
    comparison: RankingComparison, confidences: dict[str, _Confidences]
) -> Iterator[str]:
    items = comparison.items
    yield (
        "Lower is better. The confidence is the top answer's probability. Both scores pool all prompts, and "
        f"the expected calibration error (ECE) uses {BIN_COUNT} bins of equal mass."
    )
    if "agreement" in confidences:
        yield "Agreement is a second confidence: the fraction of a fact's templates with the same answer."
    scored_names = {name for values in confidences.values() for name in values.result_indices}
    if missing_names := [name for name in items.result_indices if name not in scored_names]:
        yield (
            f"{format_names(missing_names)}: no confidences. The result is from an earlier release, or its "
            "server returned no log-probabilities."
        )
    if "confidence" in confidences and (
        omitted_count := len(items.fact_ids) - len(confidences["confidence"].values)
    ):
        yield f"**Prompts omitted because a server returned no log-probabilities: {omitted_count:,}.**"
    if len({result.settings["scoring"] for result in items.results}) > 1:
        yield "**The runs' confidences come from different scoring methods.**"
    if items.partial_groups:
        yield f"{PARTIAL_SYMBOL} Partial, as in the table of scores."
