"""Simulations with a known truth. Each bound is about three standard errors from its expected value."""

import numpy as np
import pytest
from scipy import stats

from factlab.reports import bootstrap
from factlab.reports.bootstrap import compute_resampled_correlations, compute_resampled_sums
from factlab.reports.statistics import BootstrapEstimate, adjust_p_values, compute_difference

TRIAL_COUNT = 1000


@pytest.fixture
def _reduce_resample_count(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 200)


def compare_groups(relations, seeds=((0,), (0,)), first_stratum=0):
    """Return the difference of two run groups. Each relation is [facts, the seeds of both groups]."""
    draws = np.mean(
        [
            compute_resampled_sums(scores, first_stratum + index) / len(scores)
            for index, scores in enumerate(relations)
        ],
        0,
    )
    item_scores, split_index = np.vstack(relations), len(seeds[0])
    seeds = [[(seed, 0) for seed in group] for group in seeds]
    rows = zip(seeds, np.hsplit(draws, [split_index]), np.hsplit(item_scores, [split_index]), strict=True)
    strata = np.split(np.arange(len(item_scores)), np.cumsum(list(map(len, relations)))[:-1])
    return compute_difference(*(BootstrapEstimate(*row, strata) for row in rows))


def simulate_reciprocal_ranks(rng, size, skills):
    """Return [size, models]. Facts differ in difficulty, and each model has noise on each fact."""
    logits = 2 * rng.normal(size=(size, 1)) + rng.normal(size=(size, len(skills))) + skills
    return 1 / np.ceil(np.exp(-logits))


def assert_covers(differences, truth, max_coverage=0.97, max_missing_fraction=0.05):
    covered = [
        difference.margin is None or abs(difference.value - truth) <= difference.margin
        for difference in differences
    ]
    assert 0.93 <= np.mean(covered) <= max_coverage
    assert np.mean([difference.margin is None for difference in differences]) < max_missing_fraction


@pytest.mark.slow
@pytest.mark.usefixtures("_reduce_resample_count")
@pytest.mark.parametrize("sizes", [(30,), (300,), (8, 40, 200)])
def test_interval_covers_true_difference(sizes):
    rng = np.random.default_rng(0)
    truths = [
        np.diff(simulate_reciprocal_ranks(rng, 10**6, [-index, 0.3 - index]).mean(0))
        for index in range(len(sizes))
    ]
    differences = [
        compare_groups(
            [simulate_reciprocal_ranks(rng, n, [0.3 - index, -index]) for index, n in enumerate(sizes)],
            first_stratum=3 * trial,
        )
        for trial in range(TRIAL_COUNT)
    ]
    # A relation of eight facts makes the interval conservative.
    assert_covers(differences, np.mean(truths), max_coverage=0.97 if len(sizes) == 1 else 0.997)


@pytest.mark.slow
@pytest.mark.usefixtures("_reduce_resample_count")
@pytest.mark.parametrize("seeds", [((0, 1), (0, 1)), ((0, 1, 2), (0, 1, 2)), ((0, 1, 2), (3, 4, 5, 6, 7))])
@pytest.mark.parametrize("seed_sd", [0, 0.5])
def test_interval_covers_seed_variance(seeds, seed_sd):
    rng, count = np.random.default_rng(1), sum(map(len, seeds))
    trials = [
        [simulate_reciprocal_ranks(rng, 200, seed_sd * rng.normal(size=count))] for _ in range(TRIAL_COUNT)
    ]
    # Few seeds cannot show that their variance is 0, so those intervals are wide.
    assert_covers(
        [compare_groups(relations, seeds, index) for index, relations in enumerate(trials)],
        0,
        0.98 if seed_sd and count > 4 else 1,
        0.05 if count > 4 else 0.3,
    )


@pytest.mark.slow
@pytest.mark.usefixtures("_reduce_resample_count")
def test_interval_covers_true_correlation_difference():
    rng, differences = np.random.default_rng(2), []
    for _ in range(TRIAL_COUNT):
        labels = rng.normal(size=300)
        predictions = labels[:, None] + rng.normal(size=(300, 2)) * [0.5, 1]
        draws = compute_resampled_correlations(predictions, labels)
        assert draws[0] == pytest.approx(np.corrcoef(predictions.T, labels)[2, :2])
        differences.append(
            compute_difference(
                *(
                    BootstrapEstimate(
                        [(0, 0)], draws[:, [index]], predictions[:, [index]], is_proportion=False
                    )
                    for index in (0, 1)
                )
            )
        )
    assert_covers(differences, 1.25**-0.5 - 2**-0.5)


@pytest.mark.slow
@pytest.mark.usefixtures("_reduce_resample_count")
def test_holm_controls_familywise_error_rate():
    rng = np.random.default_rng(3)
    tables = [
        adjust_p_values(
            [
                compare_groups(
                    [simulate_reciprocal_ranks(rng, 60, [0, 0])], first_stratum=20 * trial + index
                ).p
                for index in range(15)
            ]
        )
        for trial in range(300)
    ]
    assert 0.01 <= np.mean([min(p_values) < 0.05 for p_values in tables]) <= 0.085
    assert adjust_p_values([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


@pytest.mark.parametrize("size", [3, 40, 1500, 70_000])
def test_difference_matches_paired_t_test(size):
    item_scores = np.random.default_rng(size).random((size, 2))
    difference, expected = compare_groups([item_scores]), stats.ttest_rel(*item_scores.T)
    assert difference.value == pytest.approx(np.mean(item_scores[:, 0] - item_scores[:, 1]))
    assert difference.margin == pytest.approx(
        expected.confidence_interval().high - difference.value, rel=0.05
    )
    assert difference.p == pytest.approx(expected.pvalue, abs=0.03)


def test_interval_matches_percentile_bootstrap():
    rng = np.random.default_rng(4)
    relations = [simulate_reciprocal_ranks(rng, size, [0.2, 0]) for size in (100, 400, 900)]
    by_relation = [scores[:, 0] - scores[:, 1] for scores in relations]
    means = [np.mean([rng.choice(values, len(values)).mean() for values in by_relation]) for _ in range(4000)]
    difference = compare_groups(relations)
    interval = [difference.value - difference.margin, difference.value + difference.margin]
    assert interval == pytest.approx(np.quantile(means, [0.025, 0.975]), abs=0.08 * difference.margin)


def test_identical_scores_have_zero_difference():
    item_scores = simulate_reciprocal_ranks(np.random.default_rng(5), 500, [0, 1, 2])
    assert compare_groups([item_scores[:, [0, 0]]])[:3] == (0, pytest.approx(1 - 0.025 ** (1 / 500)), 1)
    assert compare_groups([np.tile(item_scores, 2)], ((0, 1, 2), (0, 1, 2)))[:3:2] == (0, 1)


def test_few_differing_items_are_not_significant():
    for differing_count in range(1, 6):
        difference = compare_groups([np.stack([np.arange(900) < differing_count, np.zeros(900)], 1)])
        assert difference.p is None or difference.p > 0.05
    assert compare_groups([np.array([[1.0, 0.0]] * 3)]).margin is None


@pytest.mark.usefixtures("_reduce_resample_count")
@pytest.mark.parametrize("sizes", [(12,), (10, 40)])
def test_interval_covers_gain_on_few_items(sizes):
    """In about a quarter of these trials the two agree on every item."""
    rng, gain = np.random.default_rng(6), 1.4 / sum(sizes)
    differences = [
        compare_groups(
            [np.stack([rng.random(size) < gain, np.zeros(size)], 1) for size in sizes],
            first_stratum=2 * trial,
        )
        for trial in range(300)
    ]
    assert_covers(differences, gain, max_coverage=1, max_missing_fraction=0.01)


@pytest.mark.usefixtures("_reduce_resample_count")
@pytest.mark.parametrize("small_size", [3, 5, 10])
@pytest.mark.slow
def test_small_relation_without_variance_is_not_significant(small_size):
    """Each is better on one relation by as much, so the true difference is 0."""
    rng, relations = np.random.default_rng(7), [(200, [0.55, 0.45]), (small_size, [0.75, 0.85])]
    differences = [
        compare_groups(
            [1.0 * (rng.random((size, 2)) < accuracies) for size, accuracies in relations],
            first_stratum=2 * trial,
        )
        for trial in range(300)
    ]
    assert_covers(differences, 0, max_coverage=1, max_missing_fraction=0.8 if small_size == 3 else 0.6)
    assert np.mean([difference.p is not None and difference.p < 0.05 for difference in differences]) < 0.06
