"""GLUE's metrics against scikit-learn and scipy."""

import warnings

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from factlab.probes.finetune.tasks.glue_metrics import compute_metrics, compute_metrics_with_intervals


@pytest.mark.parametrize("seed", range(40))
def test_metrics_match_scikit_learn_and_scipy(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(4, 300)
    labels, predictions = (rng.random((2, size)) < rng.random((2, 1))).astype(int)
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns if there is only one class
        expected = {
            "accuracy": metrics.accuracy_score(labels, predictions),
            "f1": metrics.f1_score(labels, predictions, zero_division=0),
            "matthews": metrics.matthews_corrcoef(labels, predictions),
        }
    assert compute_metrics(list(expected), predictions, labels) == pytest.approx(expected, abs=1e-12)
    labels = rng.integers(26, size=size) / 5
    predictions = (labels + rng.normal(size=size)).round(1)
    expected = {
        "pearson": stats.pearsonr(labels, predictions)[0],
        "spearman": stats.spearmanr(labels, predictions)[0],
    }
    assert compute_metrics(list(expected), predictions, labels) == pytest.approx(expected, abs=1e-12)


@pytest.mark.filterwarnings("error")
def test_metrics_are_defined_for_constant_predictions():
    labels = np.array([0, 1, 1, 1])
    scores = compute_metrics(["matthews", "f1", "accuracy"], np.zeros(4), labels)
    assert scores == {"matthews": 0, "f1": 0, "accuracy": 0.25}
    entry = compute_metrics_with_intervals(["pearson", "spearman"], np.full(4, 0.1), labels)
    assert entry == {"pearson": 0, "spearman": 0, "ci95": {"pearson": [0, 0], "spearman": [0, 0]}}


def test_bootstrap_interval_approximates_fisher_interval():
    labels, noise = np.random.default_rng(0).normal(size=(2, 2000))
    actual = compute_metrics_with_intervals(["pearson"], labels + noise, labels)["ci95"]["pearson"]
    expected = stats.pearsonr(labels + noise, labels).confidence_interval()
    assert actual == pytest.approx(list(expected), abs=0.004)
