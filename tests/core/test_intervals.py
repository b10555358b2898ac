import numpy as np
import pytest

from factlab.core.intervals import _compute_score_lower_bound, mean_of_means


def test_mean_of_means_gives_wilson_interval_for_proportion():
    # Newcombe 1998 gives 0.2553 to 0.3662 for 81 of 263.
    _, interval = mean_of_means([np.arange(263) < 81])
    assert interval == pytest.approx([0.2553, 0.3662], abs=2e-4)


def test_mean_of_means_interval_has_width_at_zero():
    assert mean_of_means([np.zeros(20)]) == (0, pytest.approx([0, 0.1611], abs=1e-4))


def test_mean_of_means_weights_groups_equally():
    assert mean_of_means([np.ones(1), np.zeros(99)])[0] == 0.5


@pytest.mark.parametrize("sizes", [[30], [500], [20, 200, 50]])
@pytest.mark.parametrize("metric", [lambda rank: 1 / rank, lambda rank: rank <= 1])
def test_mean_of_means_interval_covers_95_percent(sizes, metric):
    rng, ranks = np.random.default_rng(0), np.arange(1, 200)
    probabilities = [
        weights / weights.sum() for weights in (ranks ** -(1.1 + group / 3) for group in range(len(sizes)))
    ]
    expected_mean = np.mean([p @ metric(ranks) for p in probabilities])
    covered = []
    for _ in range(1500):
        draws = [rng.choice(ranks, size, p=p) for size, p in zip(sizes, probabilities, strict=True)]
        low, high = mean_of_means([metric(draw) for draw in draws])[1]
        covered.append(low <= expected_mean <= high)
    assert 0.93 < np.mean(covered) < 0.975


@pytest.mark.parametrize("sizes", [[500, 3], [200, 5], [100, 100, 100, 4], [100, 10], [3] * 20, [1] * 20])
@pytest.mark.parametrize("metric", [lambda rank: 1 / rank, lambda rank: 1.0 * (rank == 1)])
def test_mean_of_means_keeps_coverage_with_small_constant_group(sizes, metric):
    rng, probabilities = np.random.default_rng(0), [0.5] * (len(sizes) - 1) + [0.8]
    expected_mean = np.mean([metric(rng.geometric(p, 200_000)).mean() for p in probabilities])
    intervals = [
        mean_of_means([metric(rng.geometric(p, size)) for p, size in zip(probabilities, sizes, strict=True)])[
            1
        ]
        for _ in range(400)
    ]
    assert np.mean([low <= expected_mean <= high for low, high in intervals]) > 0.92


def test_score_lower_bound_matches_wilson_for_one_proportion():
    assert _compute_score_lower_bound(np.array([81 / 263]), np.array([263])) == pytest.approx(
        0.2553, abs=1e-4
    )
    # 150 facts leave little doubt, so it is near the mean of 0.9 and Wilson's 0.4385 for 3 of 3.
    assert mean_of_means([np.arange(150) < 135, np.ones(3)])[1][0] == pytest.approx(0.669, abs=0.003)
