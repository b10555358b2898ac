import numpy as np
import pytest

from factlab.probes.autoprompt.selection import (
    sample_stratified,
    select_by_successive_halving,
    sort_by_length_within_labels,
)


def run_selection(scores, **options):
    """Return the selected row of `scores` [prompts, examples], and how often each score was read."""
    read_counts = np.zeros(scores.shape, int)

    def read_scores(indices, span):
        read_counts[indices, span] += 1
        return scores[indices, span]

    return select_by_successive_halving(read_scores, len(scores) - 1, scores.shape[1], **options), read_counts


@pytest.mark.parametrize("seed", range(20))
def test_successive_halving_finds_clear_best_with_5_percent_of_scores(seed):
    rng = np.random.default_rng(seed)
    means = np.append(0, rng.uniform(-3, -0.5, 100))
    best_index = rng.integers(1, 101)
    means[best_index] = 0.6
    index, read_counts = run_selection(
        means[:, None] + rng.normal(0, 5, 240) + rng.normal(0, 0.5, (101, 240))
    )
    assert index == best_index
    assert read_counts.max() == read_counts[index].min() == 1
    assert read_counts.mean() < 0.05


@pytest.mark.parametrize("seed", range(30))
def test_successive_halving_replaces_incumbent_only_if_better_or_forced(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(rng.integers(2, 20), rng.integers(1, 70)))
    index, _ = run_selection(scores)
    assert index == 0 or scores[index].sum() > scores[0].sum()
    scores[0] += 100
    assert run_selection(scores)[0] == 0
    assert run_selection(scores, must_replace=True)[0] != 0


@pytest.mark.parametrize("seed", range(10))
def test_stratified_sample_has_label_distribution_in_every_prefix(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, 300, p=[0.6, 0.3, 0.1])
    indices = sample_stratified(labels, 100, rng)
    lengths = rng.integers(50, size=300)
    sorted_indices = sort_by_length_within_labels(indices, labels[indices], lengths[indices])
    assert len(set(indices)) == len(set(indices) & set(sorted_indices)) == 100
    assert (labels[sorted_indices] == labels[indices]).all()
    assert (np.diff(lengths[sorted_indices][labels[sorted_indices] == 0]) >= 0).all()
    for label in range(3):
        expected_counts = (labels == label).mean() * np.arange(1, 101)
        assert abs((labels[indices] == label).cumsum() - expected_counts).max() < 2
