import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss

from factlab.core.calibration import (
    assign_quantile_bins,
    compute_calibration,
    compute_coverage_curve,
    compute_reliability_bins,
)


def generate_items(count, decimals):
    rng = np.random.default_rng(count)
    confidences = rng.random(count).round(decimals)
    return confidences, rng.random(count) < confidences**2


@pytest.mark.parametrize("decimals", [0, 1, 9])
@pytest.mark.parametrize("count", [8, 100, 1234])
def test_calibration_matches_sklearn(count, decimals):
    confidences, is_correct = generate_items(count, decimals)
    accuracies, means = calibration_curve(is_correct, confidences, n_bins=10, strategy="quantile")
    bins = compute_reliability_bins(confidences, is_correct)
    np.testing.assert_allclose([bins.accuracies, bins.confidences], [accuracies, means])
    assert bins.counts.sum() == count
    assert compute_calibration(confidences, is_correct) == pytest.approx(
        {
            "ece": (bins.counts * abs(accuracies - means)).sum() / count,
            "brier": brier_score_loss(is_correct, confidences),
        }
    )


def test_calibration_ignores_item_order():
    confidences, is_correct = generate_items(500, 1)
    order = np.argsort(is_correct)
    assert compute_calibration(confidences[order], is_correct[order]) == compute_calibration(
        confidences, is_correct
    )
    assert compute_calibration([0.5] * 100, [True] * 50 + [False] * 50) == {"ece": 0, "brier": 0.25}


def test_calibration_omits_missing_confidences():
    assert compute_calibration([None, 0.75, np.nan], [0, 1, 0]) == {"ece": 0.25, "brier": 0.0625}
    assert compute_calibration([None], [1]) == compute_calibration([], []) == {"ece": None, "brier": None}


def test_coverage_curve_matches_thresholding():
    confidences, is_correct = generate_items(200, 1)
    masks = [confidences >= threshold for threshold in sorted(set(confidences), reverse=True)]
    np.testing.assert_allclose(
        compute_coverage_curve(confidences, is_correct),
        [[mask.mean() for mask in masks], [is_correct[mask].mean() for mask in masks]],
    )


def test_quantile_bins_have_equal_mass_and_keep_ties_together():
    assert np.bincount(assign_quantile_bins(np.arange(100) ** 3, 5)).tolist() == [20] * 5
    assert assign_quantile_bins(np.array([9, 0, 0, 0, 0, 0, 7]), 4).tolist() == [1, 0, 0, 0, 0, 0, 1]
