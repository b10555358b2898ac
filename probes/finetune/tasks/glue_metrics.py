"""GLUE's metrics. A correlation is 0 if the predictions or the labels are constant."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
lazy from scipy.stats import rankdata

from ....core.data.samplers import RandomStream, create_rng
from ....core.intervals import mean_of_means

BOOTSTRAP_RESAMPLES = 1000


def _compute_accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    return np.mean(predictions == labels)


def _compute_f1(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Return the F1 score of class 1."""
    positive_count = np.count_nonzero(predictions) + np.count_nonzero(labels)
    return 2 * np.count_nonzero(predictions * labels) / positive_count if positive_count else 0.0


def _compute_pearson(predictions: np.ndarray, labels: np.ndarray) -> float:
    return float(np.corrcoef(predictions, labels)[0, 1]) if np.ptp(predictions) and np.ptp(labels) else 0.0


def _compute_spearman(predictions: np.ndarray, labels: np.ndarray) -> float:
    return _compute_pearson(rankdata(predictions), rankdata(labels))


_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "accuracy": _compute_accuracy,
    "f1": _compute_f1,
    "matthews": _compute_pearson,  # the two are equal for binary labels
    "pearson": _compute_pearson,
    "spearman": _compute_spearman,
}


def compute_metrics(metrics: Sequence[str], predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    return {metric: float(_METRICS[metric](predictions, labels)) for metric in metrics}


def compute_metrics_with_intervals(
    metrics: Sequence[str], predictions: np.ndarray, labels: np.ndarray
) -> dict[str, Any]:
    """Return each metric's value, and its 95% confidence interval under `ci95`."""
    intervals = {metric: _compute_interval(metric, predictions, labels) for metric in metrics}
    return compute_metrics(metrics, predictions, labels) | {"ci95": intervals}


def _compute_interval(metric: str, predictions: np.ndarray, labels: np.ndarray) -> list[float]:
    """Return Wilson's interval for accuracy, and a percentile bootstrap for metrics that are not means."""
    if metric == "accuracy":
        return mean_of_means([predictions == labels])[1]
    rng = create_rng(0, RandomStream.BOOTSTRAP)
    resamples = (rng.integers(len(labels), size=len(labels)) for _ in range(BOOTSTRAP_RESAMPLES))
    values = [_METRICS[metric](predictions[indices], labels[indices]) for indices in resamples]
    return np.quantile(values, [0.025, 0.975]).tolist()
