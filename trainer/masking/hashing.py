"""64-bit hashes of words and of word n-grams, with which phrases are matched and counted in bulk."""

import numpy as np

from ...core.data.ragged import RaggedArray
from .boundaries import TextBoundaries


def hash_words(rows: RaggedArray, boundaries: TextBoundaries) -> tuple[RaggedArray, np.ndarray]:
    """Return the word hashes of each row, and the index in `rows.values` at which each word starts."""
    is_start = boundaries.find_word_starts(rows)
    word_starts = np.flatnonzero(is_start)
    positions_in_word = np.arange(len(is_start)) - word_starts[is_start.cumsum() - 1]
    token_hashes = _mix_bits((rows.values + 1 + (positions_in_word << 32)).astype(np.uint64))
    word_counts = np.bincount(rows.row_indices[word_starts], minlength=len(rows))
    return RaggedArray(np.add.reduceat(token_hashes, word_starts), word_counts), word_starts


def extend_hashes(ngram_hashes: np.ndarray, word_hashes: np.ndarray) -> np.ndarray:
    """Return the hash of each n-gram followed by one more word. A 1-gram's hash is that of its word."""
    return _mix_bits(ngram_hashes) + word_hashes


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the finalizer of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
