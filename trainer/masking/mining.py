"""Mines phrases from a corpus: frequent n-grams with a high normalized PMI at every split into two parts."""

from collections.abc import Iterator

import numpy as np

from ...core.data.ragged import RaggedArray
from ...core.data.samplers import RandomStream, compute_row_positions, create_rng
from ...core.data.sequences import Sequences
from .boundaries import TextBoundaries
from .hashing import extend_hashes, hash_words

MAX_SAMPLE_TOKENS = 2**23  # mining them takes about 1 GB
MIN_COUNT = 5
MIN_NORMALIZED_PMI = 0.5  # 0 for independent parts, 1 for parts that occur only together


def mine_phrases(sequences: Sequences, boundaries: TextBoundaries, max_words: int) -> RaggedArray:
    """Return the token ids of each phrase in a fixed sample of `sequences`, the most frequent first."""
    rows = _sample_rows(sequences)
    words, word_starts = hash_words(rows, boundaries)
    word_bounds = np.append(word_starts, len(rows.values))
    is_eligible = ~boundaries.is_delimiter[rows.values[word_starts]]

    counts_by_size: dict[int, np.ndarray] = {}
    phrase_tables = [np.zeros((3, 0), np.int64)]  # rows: count, start token, stop token
    for size, counts, first_words in _count_ngrams(words, is_eligible, max_words):
        counts_by_size[size] = counts
        if size > 1:
            selected = first_words[_has_high_pmi(counts_by_size, size, first_words)]
            phrase_tables.append(
                np.stack([counts[selected], word_bounds[selected], word_bounds[selected + size]])
            )

    phrase_counts, starts, stops = np.concatenate(phrase_tables, 1)
    order = np.argsort(-phrase_counts, kind="stable")
    lengths = (stops - starts)[order]
    return RaggedArray(rows.values[starts[order].repeat(lengths) + compute_row_positions(lengths)], lengths)


def _sample_rows(sequences: Sequences) -> RaggedArray:
    order = create_rng(0, RandomStream.SUBSET).permutation(len(sequences))
    sample = sequences.select(np.sort(order[sequences.lengths[order].cumsum() <= MAX_SAMPLE_TOKENS]))
    return RaggedArray(sample.concatenate_tokens().astype(np.int64), sample.lengths)


def _count_ngrams(
    words: RaggedArray, is_eligible: np.ndarray, max_words: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Count the n-grams of eligible words that occur at least `MIN_COUNT` times, for each size from 1.

    Yields:
        The size; the count of the n-gram that starts at each word, or 0 if it is infrequent; and the word
        index of each frequent n-gram's first occurrence.
    """
    remaining_words = words.lengths[words.row_indices] - words.positions
    word_indices = np.flatnonzero(is_eligible)
    hashes = words.values[word_indices]
    counts = np.zeros(0, np.int32)
    for size in range(1, max_words + 1):
        if size > 1:
            # An n-gram can be frequent only if the (n-1)-grams at its start and at its end both are.
            is_candidate = remaining_words[word_indices] >= size
            is_candidate[is_candidate] = counts[word_indices[is_candidate] + 1] > 0
            word_indices = word_indices[is_candidate]
            hashes = extend_hashes(hashes[is_candidate], words.values[word_indices + size - 1])
        if not len(word_indices):
            return
        _, first_indices, inverse_indices, unique_counts = np.unique(
            hashes, return_index=True, return_inverse=True, return_counts=True
        )
        first_words = word_indices[first_indices[unique_counts >= MIN_COUNT]]
        is_frequent = unique_counts[inverse_indices] >= MIN_COUNT
        word_indices = word_indices[is_frequent]
        hashes = hashes[is_frequent]
        counts = np.zeros(len(words.values), np.int32)
        counts[word_indices] = unique_counts[inverse_indices[is_frequent]]
        yield size, counts, first_words


def _has_high_pmi(counts_by_size: dict[int, np.ndarray], size: int, word_indices: np.ndarray) -> np.ndarray:
    """Return whether the n-gram at each of `word_indices` reaches `MIN_NORMALIZED_PMI` at every split."""
    total = len(counts_by_size[size])
    joint = counts_by_size[size][word_indices] / total
    independent = [
        counts_by_size[split][word_indices]
        / total
        * counts_by_size[size - split][word_indices + split]
        / total
        for split in range(1, size)
    ]
    return np.log(joint / np.max(independent, 0)) >= -MIN_NORMALIZED_PMI * np.log(joint)
