import numpy as np
import pytest

from factlab.core.data.samplers import BatchSampler, split_micro_batches
from factlab.core.distributed import DistributedContext


def sample_epoch(sampler, epoch):
    first_step = epoch * sampler.steps_per_epoch
    return np.concatenate([sampler.get_batch(first_step + index) for index in range(sampler.steps_per_epoch)])


@pytest.mark.parametrize("seed", range(10))
def test_batch_sampler_visits_every_example_once_per_epoch(seed):
    example_count, batch_size, step_count = np.random.default_rng(seed).integers([20, 1, 0], [60, 70, 40])
    sampler = BatchSampler(example_count, batch_size, seed)
    first_epoch, second_epoch = sample_epoch(sampler, 0), sample_epoch(sampler, 1)
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(example_count))
    assert (first_epoch != second_epoch).any()
    visited = [example for index in range(step_count) for example in sampler.get_batch(index)]
    expected_counts = [visited.count(example) for example in range(example_count)]
    assert sampler.count_visits(step_count).tolist() == expected_counts


@pytest.mark.parametrize("micro_batch_count", [None, 1, 3, 10**9])
@pytest.mark.parametrize("seed", range(10))
def test_split_micro_batches_balances_tokens_across_ranks(seed, micro_batch_count):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 50, rng.integers(1, 40))
    world_size = rng.integers(1, 6)
    covered_rows = []
    for rank in range(world_size):
        slices = split_micro_batches(lengths, DistributedContext(rank, world_size), micro_batch_count, 100)
        covered_rows += [row for rows in slices for row in range(rows.start, rows.stop)]
        token_counts = [lengths[rows].sum() for rows in slices]
        assert abs(sum(token_counts) - lengths.sum() / world_size) <= lengths.max()
        if micro_batch_count is None:
            assert max(token_counts, default=0) <= 150
        else:
            assert len(slices) <= micro_batch_count
    assert covered_rows == list(range(len(lengths)))
