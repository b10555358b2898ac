import numpy as np
import pytest

from factlab.core.data.mixing import (
    MixtureSampler,
    allocate_counts,
    compute_sampling_weights,
    create_sampler,
    select_source,
)
from factlab.core.data.sequences import Sequences


def test_sampling_weights_follow_size_to_the_exponent():
    weights = compute_sampling_weights([1000, 1], 0.7)
    assert weights[0] / weights[1] == pytest.approx(125.9, abs=0.05)
    assert allocate_counts(12_689, weights).tolist() == [12_589, 100]
    assert compute_sampling_weights([3, 1], 1).tolist() == [0.75, 0.25]
    assert compute_sampling_weights([3, 1], 0).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("seed", range(5))
def test_select_source_keeps_counts_close_to_weights(seed):
    rng = np.random.default_rng(seed)
    weights = np.append(0, compute_sampling_weights(10 ** rng.uniform(0, 3, rng.integers(1, 9)), 0.7))
    counts = np.zeros(len(weights), int)
    for step_index in range(500):
        source, earlier_steps = select_source(step_index, weights)
        assert earlier_steps == counts[source]
        counts[source] += 1
        assert np.abs(counts - (step_index + 1) * weights).max() < len(weights) / 2
    assert counts[0] == 0


@pytest.mark.parametrize("seed", range(5))
def test_mixture_sampler_keeps_separate_epochs_per_source(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 40, 3)
    batch_size = int(rng.integers(1, 30))
    arguments = (sizes.sum(), batch_size, seed, sizes, compute_sampling_weights(sizes, 0.3))
    sampler = MixtureSampler(*arguments)
    batches = [sampler.get_batch(step_index) for step_index in range(23)]
    visit_counts = np.bincount(np.concatenate(batches), minlength=sizes.sum())
    assert {len(batch) for batch in batches} == {batch_size}
    assert visit_counts.tolist() == sampler.count_visits(23).tolist()
    assert all(np.ptp(counts) <= 1 for counts in np.split(visit_counts, sizes.cumsum()[:-1]))
    assert MixtureSampler(*arguments).get_batch(17).tolist() == batches[17].tolist()


def test_create_sampler_smooths_token_counts_regardless_of_document_length():
    lengths = np.array([100] * 1000 + [5] * 20)
    sequences = Sequences.from_documents(
        np.zeros(lengths.sum()), np.append(0, lengths.cumsum()), ([], []), 128, "whole"
    )
    token_counts = create_sampler(sequences, {"en": 1000, "is": 20}, 0.7, 32, 0).count_visits(2000) * lengths
    assert token_counts[:1000].sum() / token_counts[1000:].sum() == pytest.approx(125.9, abs=0.1)
