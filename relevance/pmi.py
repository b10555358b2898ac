"""PMI from co-occurrence counts: each token's relevance, and the matrix of a few tokens."""

from collections.abc import Sequence

import numpy as np

from ..core.distributed import DistributedContext
from .counting import CooccurrenceCounter
from .kernels import sum_pmi


def compute_token_relevance(counter: CooccurrenceCounter, distributed: DistributedContext) -> np.ndarray:
    """Return, by id, a token's summed PMI with the rest of its segment, averaged over its occurrences.

    A token that does not occur gets 0.
    """
    totals = np.zeros(len(counter.counts))

    def store_total(column: int, row: np.ndarray) -> None:
        log_scale = counter.log_total - counter.log_marginals[column]
        totals[counter.column_to_id[column]] = sum_pmi(row, log_scale, counter.log_marginals)

    rank_columns = np.arange(distributed.rank, len(counter.column_to_id), distributed.world_size)
    counter.visit_rows(rank_columns, store_total)
    distributed.all_reduce_sum(totals)  # exact, since each token is nonzero on at most one rank
    return totals / counter.counts.clip(min=1)


def compute_pmi_matrix(counter: CooccurrenceCounter, ids: Sequence[int]) -> np.ndarray:
    """Return the PMI [len(ids), len(ids)], with 0 on the diagonal and for pairs that never co-occur."""
    is_seen = counter.counts[ids] > 0
    columns, inverse_indices = np.unique(counter.id_to_column[ids][is_seen], return_inverse=True)
    pair_counts = np.zeros((len(columns), len(columns)))

    def store_pair_counts(column: int, row: np.ndarray) -> None:
        pair_counts[np.searchsorted(columns, column)] = row[0, columns]

    counter.visit_rows(columns, store_pair_counts)
    log_marginals = counter.log_marginals[columns]
    pmi = np.log(pair_counts.clip(min=1)) + counter.log_total - log_marginals - log_marginals[:, None]
    pmi = np.where(pair_counts > 0, pmi, 0)
    matrix = np.zeros((len(ids), len(ids)))
    matrix[np.ix_(is_seen, is_seen)] = pmi[np.ix_(inverse_indices, inverse_indices)]
    np.fill_diagonal(matrix, 0)
    return matrix
