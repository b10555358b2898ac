"""Columns for the results of AutoPrompt and fine-tuning, whose items are the same rows in the same order."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...core.metrics import compute_rank_metric
from ..bootstrap import compute_resampled_correlations, compute_resampled_sums
from ..columns import ColumnSpec, MetricColumn, build_metric_column, index_by_group
from ..results import StoredResult
from ..statistics import BootstrapEstimate

_CORRELATIONS = ("matthews", "pearson")


def build_task_column(
    spec: ColumnSpec, score_key: str, selection: Mapping[str, Sequence[StoredResult]]
) -> MetricColumn:
    """Return the column for the entry `score_key` of the results that are selected for each group."""
    results = [result for seed_results in selection.values() for result in seed_results]
    if not results:
        return MetricColumn(spec)
    all_values = [_read_item_values(result, score_key, spec.measure) for result in results]
    for result, values in zip(results, all_values, strict=True):
        if len(values) != len(all_values[0]) or not len(values):
            raise result.build_corrupt_error(f"its rows are not those of {results[0].path}")
    item_values = np.stack(all_values, 1)
    strata = _index_by_relation(results[0]) if spec.measure == "p@1" else []
    if spec.measure in _CORRELATIONS:
        _, labels = _read_correlation_inputs(results[0], score_key, spec.measure)
        draws = compute_resampled_correlations(item_values, labels)
    else:
        stratum_values = [item_values[indices] for indices in strata] or [item_values]
        means = [
            compute_resampled_sums(values, stratum) / len(values)
            for stratum, values in enumerate(stratum_values)
        ]
        draws = np.mean(means, 0)
    seeds = [result.seed for result in results]
    return build_metric_column(
        spec,
        BootstrapEstimate(seeds, draws, item_values, strata, is_proportion=spec.measure not in _CORRELATIONS),
        index_by_group(name for name, seed_results in selection.items() for _ in seed_results),
        [name for name, seed_results in selection.items() if any(result.partial for result in seed_results)],
        average_probe_seeds=True,
    )


def _index_by_relation(result: StoredResult) -> list[np.ndarray]:
    return list(result.read_items(["relation"]).to_pandas().groupby("relation").indices.values())


def _read_item_values(result: StoredResult, score_key: str, metric: str) -> np.ndarray:
    """Return each item's score, or for a correlation its prediction."""
    if metric in _CORRELATIONS:
        return _read_correlation_inputs(result, score_key, metric)[0]
    if metric == "p@1":
        return compute_rank_metric(result.read_items(["rank"])["rank"].to_numpy().astype(float), "p@1")
    if result.probe == "glue":
        predictions, labels = _read_glue_predictions(result, score_key)
        return (predictions == labels).astype(float)
    column_name = "f1" if result.probe == "squad" else "correct"
    return result.read_items([column_name])[column_name].to_numpy().astype(float)


def _read_correlation_inputs(result: StoredResult, split: str, metric: str) -> tuple[np.ndarray, np.ndarray]:
    predictions, labels = _read_glue_predictions(result, split, is_regression=metric == "pearson")
    if metric == "matthews":  # with two classes, it is Pearson's correlation of class indicators
        predictions, labels = predictions == labels[:1], labels == labels[:1]
    return predictions.astype(float), labels.astype(float)


def _read_glue_predictions(
    result: StoredResult, split: str, *, is_regression: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions and the labels of one dev set."""
    is_in_split = result.read_items(["split"])["split"].to_numpy() == split
    items = result.read_items(["prediction", "label"], are_metrics=is_regression)
    return items["prediction"].to_numpy()[is_in_split], items["label"].to_numpy()[is_in_split]
