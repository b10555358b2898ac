"""Selects held-out sequences so that no copy of one remains in the training split."""

import numpy as np
from xxhash import xxh3_64_intdigest

from .samplers import RandomStream, create_rng


def select_held_out(
    hashes: np.ndarray, document_indices: np.ndarray, count: int, max_copies: float
) -> np.ndarray:
    """Return a mask of the sequences to withhold from training. The seed is fixed.

    Entire documents are selected, or single sequences if documents cannot make up half of `count`. Either
    is selected together with all of its copies. The mask exceeds `count` only if every sequence has more
    copies than that.

    Args:
        hashes: [sequences], equal for copies.
        document_indices: [sequences], ascending.
        max_copies: The size above which a mask that exceeds `count` is left empty.
    """
    rng = create_rng(0, RandomStream.HELD_OUT)
    first_copies = _find_first_occurrences(hashes)
    is_held_out = _select_documents(first_copies, document_indices, count, rng)
    if is_held_out.sum() < count / 2:
        return _select_sequences(first_copies, count, max_copies, rng)
    return is_held_out


def _find_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each value, the index at which it first occurs."""
    _, first_indices, inverse_indices = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[inverse_indices]


def _select_documents(
    first_copies: np.ndarray, document_indices: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of `count` sequences at most. `first_copies` has the index of each one's first copy."""
    _, starts, sizes = np.unique(document_indices, return_index=True, return_counts=True)
    document_hashes = np.fromiter(
        (
            xxh3_64_intdigest(first_copies.data[start : start + size])
            for start, size in zip(starts, sizes, strict=True)
        ),
        np.uint64,
    )
    groups = _find_first_occurrences(document_hashes).repeat(sizes)  # equal for copies of a document
    # Documents that differ may still share a sequence, such as a header. They stay in training.
    is_shared = np.zeros(len(first_copies), bool)
    is_shared[first_copies[groups != groups[first_copies]]] = True
    group_sizes = np.bincount(groups)
    group_sizes[groups[is_shared[first_copies]]] = 0
    order = rng.permutation(np.flatnonzero((group_sizes > 0) & (group_sizes <= count // 2 + 1)))
    return np.isin(groups, order[group_sizes[order].cumsum() <= count])


def _select_sequences(
    first_copies: np.ndarray, count: int, max_copies: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask of `count` sequences at most or, if all have more copies, of the one with the fewest."""
    copy_counts = np.bincount(first_copies)
    distinct = np.flatnonzero(copy_counts)
    candidates = distinct[copy_counts[distinct] <= count]
    if not len(candidates):
        rarest = distinct[copy_counts[distinct].argmin()]
        return (first_copies == rarest) & (copy_counts[rarest] <= max_copies)
    order = candidates[rng.choice(len(candidates), min(count, len(candidates)), replace=False)]
    return np.isin(first_copies, order[copy_counts[order].cumsum() <= count])
