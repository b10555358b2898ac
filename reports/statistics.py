"""Confidence intervals and significance tests from paired bootstrap resamples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.special import betaincinv, stdtr, stdtrit

from ..core.intervals import Z_95, collapse_clusters, compute_variance, mean_of_means, sum_clusters
from .results import ResultSeed

# The sources of variance that an interval covers. These are the values of the CSV column `covers`.
COVERS_ITEMS = "items"
COVERS_SEEDS = "items and seeds"
COVERS_PROBE_SEEDS = "items and probe seeds"

_EPSILON = 1e-12


@dataclass(frozen=True)
class BootstrapEstimate:
    """The scores of one or more results on the same items. Each result is a column, and has a seed."""

    seeds: Sequence[ResultSeed]
    draws: np.ndarray  # [1 + RESAMPLE_COUNT, results]: the observed score, then each resample's
    item_scores: np.ndarray  # [items, results]
    strata: Sequence[np.ndarray] = ()  # item indices, if the score is a mean of the strata's means
    item_set: object = None  # estimates that differ in this are not of the same items
    is_proportion: bool = True  # whether the score is a mean of values in [0, 1]; a correlation is not
    clusters: np.ndarray | None = None  # [items]: equal for copies of one fact; only without `strata`

    @cached_property
    def mean_draws(self) -> np.ndarray:
        return _average_columns(self.draws)

    @cached_property
    def mean_item_scores(self) -> np.ndarray:
        return _average_columns(self.item_scores)

    @property
    def value(self) -> float:
        return float(self.mean_draws[0])

    @property
    def has_several_models(self) -> bool:
        """Whether the results are of several pretrained models, and not a probe's seeds on one model."""
        return len({run_seed for run_seed, _ in self.seeds}) > 1

    @property
    def seed_standard_deviation(self) -> float | None:
        return float(self.draws[0].std(ddof=1)) if len(self.seeds) > 1 else None

    def compute_interval(self) -> list[float]:
        """Return the 95% confidence interval over the items. For a proportion, it equals the probe's."""
        if not self.is_proportion:
            return np.nanquantile(self.mean_draws, [0.025, 0.975]).tolist()
        item_scores = collapse_clusters(self.mean_item_scores, self.clusters)
        return mean_of_means([item_scores[indices] for indices in self.strata] or [item_scores])[1]

    def select_results(self, indices: Sequence[int]) -> BootstrapEstimate:
        """Return the estimate of the results at these ascending indices. Consecutive ones are not copied."""
        is_consecutive = indices[-1] - indices[0] + 1 == len(indices)
        columns = slice(indices[0], indices[-1] + 1) if is_consecutive else indices
        return replace(
            self,
            seeds=[self.seeds[index] for index in indices],
            draws=self.draws[:, columns],
            item_scores=self.item_scores[:, columns],
        )

    def average_probe_seeds(self) -> BootstrapEstimate:
        """Return a column for each pretrained model, if there are several.

        The fine-tunings of one model are not independent samples of its training method.
        """
        if not self.has_several_models:
            return self
        run_seeds, model_indices = np.unique([run_seed for run_seed, _ in self.seeds], return_inverse=True)
        weights = np.eye(len(run_seeds))[model_indices] / np.bincount(model_indices)
        return replace(
            self,
            seeds=[ResultSeed(run_seed, 0) for run_seed in run_seeds.tolist()],
            draws=self.draws @ weights,
            item_scores=self.item_scores @ weights,
        )


def _average_columns(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1] == 1 else values.mean(1)


def build_strata(sizes: Sequence[int]) -> list[np.ndarray]:
    """Return each stratum's item indices, for items that are ordered by stratum."""
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


class PairedDifference(NamedTuple):
    value: float
    margin: float | None  # half of the 95% confidence interval; None if too few items or seeds differ
    p: float | None
    covers: str


class _VarianceComponent(NamedTuple):
    variance: float
    degrees_of_freedom: float


def compute_difference(estimate: BootstrapEstimate, baseline: BootstrapEstimate) -> PairedDifference:
    """Return `estimate` minus `baseline`, with a t interval on the bootstrap's standard error.

    Percentiles could not give p-values as small as Holm's method needs. The items have one degree of freedom
    less than the number that differ, so that a few differing items are never significant.
    """
    draws = estimate.mean_draws - baseline.mean_draws
    value, item_variance = float(draws[0]), _compute_finite_variance(draws[1:])
    item_differences = estimate.mean_item_scores - baseline.mean_item_scores
    if estimate.clusters is not None:
        item_differences = sum_clusters(item_differences, estimate.clusters)
    differing_count = int(np.count_nonzero(abs(item_differences) > _EPSILON))

    covers = _get_coverage(estimate, baseline)
    components = []
    if covers != COVERS_ITEMS:
        for component, item_noise in _compute_seed_components(estimate, baseline):
            components.append(component)
            item_variance -= item_noise
    item_degrees = min(differing_count - 1, _compute_stratified_degrees(item_differences, estimate.strata))
    components.append(_VarianceComponent(item_variance, item_degrees))
    components = [component for component in components if component.variance > _EPSILON**2]
    if not differing_count and not components:
        return PairedDifference(0.0, _compute_max_differing_fraction(0, estimate), 1.0, covers)

    margin, p_value = np.inf, None
    if components and all(component.degrees_of_freedom >= 1 for component in components):
        standard_error = sum(component.variance for component in components) ** 0.5
        degrees_of_freedom = min(_pool_degrees_of_freedom(components), max(1, differing_count - 1))
        critical_value = float(stdtrit(degrees_of_freedom, 0.975))
        margin = max(critical_value * standard_error, Z_95 * _get_min_standard_error(estimate))
        p_value = float(2 * stdtr(degrees_of_freedom, -abs(value) * critical_value / margin))
    if estimate.is_proportion and covers == COVERS_ITEMS:
        margin = min(margin, abs(value) + _compute_max_differing_fraction(differing_count, estimate))
    is_informative = margin < 1 + abs(value)  # a wider interval contains every possible difference
    return PairedDifference(value, margin if is_informative else None, p_value, covers)


def _get_coverage(estimate: BootstrapEstimate, baseline: BootstrapEstimate) -> str:
    if min(len(estimate.seeds), len(baseline.seeds)) < 2:
        return COVERS_ITEMS
    return COVERS_SEEDS if estimate.has_several_models and baseline.has_several_models else COVERS_PROBE_SEEDS


def _compute_seed_components(
    estimate: BootstrapEstimate, baseline: BootstrapEstimate
) -> list[tuple[_VarianceComponent, float]]:
    """Return the variances over seeds, each with the per-item noise that the bootstrap has counted too."""
    # Equal seeds share the initial weights and the order of the text.
    is_paired = list(estimate.seeds) == list(baseline.seeds)
    components = []
    for draws in [estimate.draws - baseline.draws] if is_paired else [estimate.draws, baseline.draws]:
        seed_count = draws.shape[1]
        residuals = draws[1:] - draws[1:].mean(1, keepdims=True)
        item_noise = sum(map(_compute_finite_variance, residuals.T)) / (seed_count - 1) / seed_count
        variance = max(draws[0].var(ddof=1) / seed_count, item_noise)
        components.append((_VarianceComponent(variance, seed_count - 1), item_noise))
    return components


def _get_min_standard_error(estimate: BootstrapEstimate) -> float:
    """Return the weight of one item of the smallest stratum, which may show no variance by chance."""
    strata = estimate.strata
    return 1 / (len(strata) * min(map(len, strata))) if estimate.is_proportion and len(strata) > 1 else 0.0


def _compute_max_differing_fraction(differing_count: int, estimate: BootstrapEstimate) -> float:
    """Return the Clopper-Pearson upper limit on the fraction of differing items, which bounds a difference.

    Each item has the weight of one in the smallest stratum, which is the maximum.
    """
    if estimate.clusters is not None:
        size = int(np.count_nonzero(np.bincount(estimate.clusters)))
    elif estimate.strata:
        size = len(estimate.strata) * min(map(len, estimate.strata))
    else:
        size = len(estimate.item_scores)
    if differing_count >= size:
        return 1.0
    return float(betaincinv(differing_count + 1, size - differing_count, 0.975))


def _compute_stratified_degrees(item_differences: np.ndarray, strata: Sequence[np.ndarray]) -> float:
    """Return the degrees of freedom over strata. They are few if a small stratum has most of the variance."""
    if len(strata) < 2:
        return np.inf
    components = []
    for indices in strata:
        differences = item_differences[indices]
        if np.ptp(differences) > _EPSILON:
            variance = compute_variance(differences) / len(differences)
            components.append(_VarianceComponent(variance, max(1, int(np.count_nonzero(differences)) - 1)))
    return _pool_degrees_of_freedom(components) if components else np.inf


def _pool_degrees_of_freedom(components: Sequence[_VarianceComponent]) -> float:
    """Return the Welch-Satterthwaite degrees of freedom of a sum of variances."""
    total_variance = sum(variance for variance, _ in components)
    return max(1, total_variance**2 / sum(variance**2 / degrees for variance, degrees in components))


def _compute_finite_variance(values: np.ndarray) -> float:
    """Return the variance without NaN, which is the score of a resample with no item of a small bucket."""
    finite_values = values[np.isfinite(values)]
    return compute_variance(finite_values) if len(finite_values) else 0.0


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return the p-values after Holm's correction, in the same order."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[order.argsort()].tolist()
