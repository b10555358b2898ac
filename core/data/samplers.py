"""Seeded random streams, the examples of each batch, and their division among ranks and micro-batches."""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise

import numpy as np

from ..distributed import DistributedContext
from ..system import ceil_div


class RandomStream(IntEnum):
    """The independent uses of one seed. Drawing from one stream does not shift another."""

    ORDER = 1
    CORRUPTION = 2
    DROPOUT = 3
    HELD_OUT = 4
    GRADIENT = 5
    CANDIDATES = 6
    LABEL_WORDS = 7
    SUBSET = 8
    BOOTSTRAP = 9
    FEWSHOT = 10


def create_rng(seed: int, stream: RandomStream, *key: int) -> np.random.Generator:
    """Return a generator that depends only on the arguments, so that a checkpoint needs no random state.

    `key` identifies the use within `stream`, such as a step index and a rank.
    """
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *key)))


@dataclass(frozen=True)
class BatchSampler:
    """Samples every example once per epoch, in a new order. An epoch's last batch may be smaller."""

    example_count: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(self.example_count, self.batch_size)

    def get_batch(self, step_index: int) -> np.ndarray:
        """Return the example indices of the 0-based `step_index`."""
        epoch, batch_index = divmod(step_index, self.steps_per_epoch)
        start = batch_index * self.batch_size
        return _shuffle_examples(self.example_count, self.seed, epoch)[start : start + self.batch_size]

    def count_visits(self, step_count: int) -> np.ndarray:
        """Return how often each example is sampled in the first `step_count` steps."""
        epoch, batch_count = divmod(step_count, self.steps_per_epoch)
        permutation = _shuffle_examples(self.example_count, self.seed, epoch)
        visit_counts = np.full(self.example_count, epoch)
        visit_counts[permutation[: batch_count * self.batch_size]] += 1
        return visit_counts


@lru_cache(maxsize=1)
def _shuffle_examples(example_count: int, seed: int, epoch: int) -> np.ndarray:
    return create_rng(seed, RandomStream.ORDER, epoch).permutation(example_count)


def compute_row_positions(lengths: np.ndarray) -> np.ndarray:
    """Return each element's index within its row, for concatenated rows: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)


def split_micro_batches(
    lengths: np.ndarray, distributed: DistributedContext, micro_batch_count: int | None, max_tokens: int
) -> list[slice]:
    """Return this rank's micro-batches: non-empty slices of a batch with about equal token counts.

    Args:
        lengths: The token count of each example in the batch.
        micro_batch_count: The maximum number for each rank. If None, it is the number that keeps each
            micro-batch to about `max_tokens`.
    """
    total_tokens = lengths.sum()
    if not micro_batch_count:
        micro_batch_count = ceil_div(int(total_tokens), distributed.world_size * max_tokens)
    micro_batch_count = min(micro_batch_count, len(lengths))
    token_bounds = np.linspace(0, total_tokens, distributed.world_size * micro_batch_count + 1)
    midpoints = lengths.cumsum() - lengths / 2
    example_bounds = np.searchsorted(midpoints, token_bounds).tolist()
    first_index = distributed.rank * micro_batch_count
    rank_bounds = example_bounds[first_index : first_index + micro_batch_count + 1]
    return [slice(start, stop) for start, stop in pairwise(rank_bounds) if start < stop]
