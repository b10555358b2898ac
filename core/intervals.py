"""Confidence intervals for means of scores between 0 and 1."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

Z_95 = NormalDist().inv_cdf(0.975)
_MULTIPLIERS = np.geomspace(1e-2, 1e16, 700)  # the grid of Lagrange multipliers for the score test


def mean_of_means(groups: Sequence[np.ndarray]) -> tuple[float, list[float]]:
    """Return the unweighted mean of the groups' means, and its 95% confidence interval.

    The groups are treated as fixed. The interval is Wilson's, at the effective sample size that gives the
    observed variance. Unlike the normal or bootstrap interval, it does not collapse to a point when all
    scores are 0 or all are 1. A small group may have no variance by chance, so the interval is widened to
    cover that of the score test over the groups.
    """
    counts = np.array(list(map(len, groups)))
    means = np.array([group.sum(dtype=float) for group in groups]) / counts
    mean = float(means.sum()) / len(groups)
    # A group of one has no sample variance, so it gets the maximum.
    variances = np.array(
        [compute_variance(group) / (len(group) - 1) if len(group) > 1 else 0.25 for group in groups]
    )
    variance = float(variances.sum()) / len(groups) ** 2
    if 0 < mean < 1 and variance > 1e-20:
        effective_size = mean * (1 - mean) / variance
    else:
        effective_size = len(groups) ** 2 / float(np.sum(1 / counts))
    shrinkage = Z_95**2 / effective_size
    center = (mean + shrinkage / 2) / (1 + shrinkage)
    half_width = Z_95 * ((mean * (1 - mean) + shrinkage / 4) / effective_size) ** 0.5 / (1 + shrinkage)
    low, high = min(mean, center - half_width), max(mean, center + half_width)
    if len(groups) > 1:
        # The size of a Bernoulli sample with this variance, capped because a few scores may agree by chance.
        effective_sizes = np.minimum(means * (1 - means) / variances.clip(1e-20), counts**2)
        effective_sizes = np.where((counts > 1) & (variances > 1e-20), effective_sizes, counts)
        low = min(low, _compute_score_lower_bound(means, effective_sizes))
        high = max(high, 1 - _compute_score_lower_bound(1 - means, effective_sizes))
    return mean, [max(0.0, low), min(1.0, high)]


def compute_variance(values: np.ndarray) -> float:
    """Return `values.var()` without its per-call overhead. A report makes hundreds of thousands of calls."""
    residuals = values - values.sum(dtype=float) / len(values)
    return float(np.einsum("i,i", residuals, residuals)) / len(values)


def sum_clusters(values: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return each cluster's sum, [rows, ...] -> [clusters, ...]. Cluster ids need not be consecutive."""
    order = np.argsort(clusters, kind="stable")
    return np.add.reduceat(values[order], np.flatnonzero(np.diff(clusters[order], prepend=-1)))


def collapse_clusters(values: np.ndarray, clusters: np.ndarray | None) -> np.ndarray:
    """Return a value for each cluster of dependent rows, which `mean_of_means` can take as independent.

    Their mean is that of `values`, and their variance gives its cluster-robust standard error.
    """
    if clusters is None:
        return values
    residuals = sum_clusters(values - values.mean(0), clusters)
    return values.mean(0) + residuals * (len(residuals) / len(values))


def assign_clusters(uuids: Sequence[str]) -> np.ndarray | None:
    """Return a cluster id for each row, or None if no two share a uuid. An empty uuid is shared with none."""
    first_rows: dict[str, int] = {}
    clusters = np.array([first_rows.setdefault(uuid, row) if uuid else row for row, uuid in enumerate(uuids)])
    return clusters if (clusters != np.arange(len(clusters))).any() else None


def _compute_score_lower_bound(means: np.ndarray, effective_sizes: np.ndarray) -> float:
    """Return the lowest mean of proportions that the score test accepts. For one, it is Wilson's bound."""
    # Under a lower mean, each maximum-likelihood proportion p solves
    # size * (mean - p) = multiplier * p * (1 - p).
    multipliers = _MULTIPLIERS[:, None] / effective_sizes
    proportions = (
        2
        * means
        / (1 + multipliers + np.sqrt((1 - multipliers) ** 2 + 4 * multipliers * (1 - means).clip(0)))
    )
    squared_scores = _MULTIPLIERS * (means - proportions).sum(1)
    return float(np.interp(Z_95, np.sqrt(squared_scores.clip(0)), proportions.mean(1)))
