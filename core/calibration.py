"""How well the confidence in a top answer predicts its correctness. Nothing depends on the order of items."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

BIN_COUNT = 10
# By the items' column of confidences, the prefix of `ece` and `brier` in a score entry.
CALIBRATION_PREFIXES = {"confidence": "", "agreement": "agreement_"}


class ReliabilityBins(NamedTuple):
    """The non-empty equal-mass bins, by increasing confidence."""

    counts: np.ndarray
    confidences: np.ndarray  # each bin's mean
    accuracies: np.ndarray


def compute_calibration(confidences: ArrayLike, is_correct: ArrayLike) -> dict[str, float | None]:
    """Return a score entry's `ece` and `brier`. Both are None if every confidence is NaN or None."""
    confidences, is_correct = _drop_missing(confidences, is_correct)
    if not len(confidences):
        return {"ece": None, "brier": None}
    bins = compute_reliability_bins(confidences, is_correct)
    return {
        "ece": float(np.average(np.abs(bins.accuracies - bins.confidences), weights=bins.counts)),
        "brier": float(np.mean((confidences - is_correct) ** 2)),
    }


def compute_reliability_bins(confidences: ArrayLike, is_correct: ArrayLike) -> ReliabilityBins:
    """Return the bins of scikit-learn's `calibration_curve` with `strategy="quantile"`."""
    confidences, is_correct = _drop_missing(confidences, is_correct)
    bin_indices = assign_quantile_bins(confidences, BIN_COUNT)
    counts = np.bincount(bin_indices)
    return ReliabilityBins(
        counts, np.bincount(bin_indices, confidences) / counts, np.bincount(bin_indices, is_correct) / counts
    )


def compute_coverage_curve(confidences: ArrayLike, is_correct: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of items at or above each distinct confidence, increasing, and their accuracy."""
    confidences, is_correct = _drop_missing(confidences, is_correct)
    _, threshold_indices, counts = np.unique(-confidences, return_inverse=True, return_counts=True)
    covered_counts = counts.cumsum()
    correct_counts = np.bincount(threshold_indices, is_correct).cumsum()
    return covered_counts / len(confidences), correct_counts / covered_counts


def assign_quantile_bins(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the bin index of each of the finite `values`, in increasing order of value.

    Equal values share a bin, so there may be fewer than `bin_count`. No bin is empty.
    """
    if not len(values):
        return np.zeros(0, int)
    sorted_values = np.sort(values)
    # Integer arithmetic: an interpolated edge can round to either side of a value.
    upper_edges = sorted_values[np.arange(1, bin_count) * (len(values) - 1) // bin_count]
    return np.unique(np.searchsorted(upper_edges, values), return_inverse=True)[1]


def _drop_missing(confidences: ArrayLike, is_correct: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the items that have a confidence, sorted so that sums round alike in any order."""
    confidences, is_correct = np.asarray(confidences, float), np.asarray(is_correct, float)
    order = np.lexsort((is_correct, confidences))[: np.count_nonzero(~np.isnan(confidences))]
    return confidences[order], is_correct[order]
