"""Paired bootstrap resampling. Row 0 of each output is the observed value, and the others are resamples."""

import numpy as np

from ..core.data.samplers import RandomStream, create_rng
from ..core.intervals import sum_clusters

RESAMPLE_COUNT = 2000
_BLOCK_SIZE = 100  # resamples for which item counts are drawn; the other blocks reuse the counts


def compute_resampled_sums(
    values: np.ndarray, stratum: int = 0, clusters: np.ndarray | None = None
) -> np.ndarray:
    """Return the column sums [1 + RESAMPLE_COUNT, columns] of `values` [items, columns].

    All columns take the same draws, which pairs them. Drawing n - 1 of n items makes the variance unbiased,
    where n would understate it in a small relation.

    Args:
        stratum: Selects the random stream.
        clusters: A cluster id for each item. A cluster's items are drawn together.
    """
    total = values.sum(0, dtype=float)
    sums = np.tile(total, (1 + RESAMPLE_COUNT, 1))
    # Centered so that fp32 loses nothing, and row-major for the permutations below.
    centered = (values - total / max(1, len(values))).astype(np.float32, order="C")
    if clusters is not None:
        centered = sum_clusters(centered, clusters)
    size = len(centered)
    if size < 2:
        return sums
    rng = create_rng(0, RandomStream.BOOTSTRAP, stratum)
    counts = np.empty((_BLOCK_SIZE, size), np.float32)
    for row in counts:
        row[:] = np.bincount(rng.integers(size, size=size - 1), minlength=size)
    # Drawing is the slow part. The same counts applied to permuted items are new resamples.
    permuted = np.empty_like(centered)
    for block in np.split(sums[1:], RESAMPLE_COUNT // _BLOCK_SIZE):
        centered.take(rng.permutation(size), axis=0, out=permuted, mode="clip")  # "raise" would copy `out`
        block += (counts @ permuted) * (size / (size - 1))
    return sums


def compute_resampled_correlations(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return Pearson's r [1 + RESAMPLE_COUNT, results] of `predictions` [items, results] with `labels`.

    A correlation with a constant is 0, as in the probes.
    """
    x = _scale_to_unit_variance(predictions - predictions.mean(0))
    y = _scale_to_unit_variance((labels - labels.mean())[:, None].repeat(predictions.shape[1], 1))
    moments = compute_resampled_sums(np.hstack([x, y, x * x, y * y, x * y])) / len(x)
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = np.hsplit(moments, 5)
    variances = np.stack([mean_xx - mean_x**2, mean_yy - mean_y**2])
    return (mean_xy - mean_x * mean_y) / np.sqrt(np.where(variances > 1e-6, variances, np.inf).prod(0))


def _scale_to_unit_variance(columns: np.ndarray) -> np.ndarray:
    """Return `columns` divided by their standard deviations. A constant column becomes 0."""
    return columns / np.where(np.ptp(columns, 0) > 0, columns.std(0), np.inf)
