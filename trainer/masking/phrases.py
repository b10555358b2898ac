"""Phrase masking as in ERNIE: each occurrence of a phrase is one unit, and every other word is one."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.data.ragged import RaggedArray
from ...core.errors import InputError
from ...core.io.tables import clean_list_entry
from ...core.io.text import read_all_lines
from ...core.tokenization.encoding import encode_texts
from .boundaries import TextBoundaries
from .hashing import extend_hashes, hash_words
from .segmenters import Segmenter


def read_phrases(source: str | Path | Sequence[str]) -> list[str]:
    """Return the distinct phrases of a file with one on each line, or of a list, in sorted order."""
    lines: Sequence[str]
    if isinstance(source, str | Path):
        description, lines = str(source), read_all_lines(Path(source).expanduser())
    else:
        description, lines = "The list of phrases", source
    phrases = sorted({" ".join(clean_list_entry(line).split()) for line in lines} - {""})
    if not phrases:
        raise InputError(f"{description} is empty. Put one phrase on each line.")
    return phrases


def tokenize_phrases(phrases: Sequence[str], tokenizer: Any) -> RaggedArray:
    """Return the distinct tokenizations of `phrases`, both at the start of a text and after a space."""
    texts = [prefix + phrase for phrase in phrases for prefix in ("", " ")]
    rows = dict.fromkeys(map(tuple, encode_texts(tokenizer, texts, add_special_tokens=False)["input_ids"]))
    return RaggedArray(np.fromiter(chain.from_iterable(rows), np.int64), np.array(list(map(len, rows))))


class _TrieLevel(NamedTuple):
    """Sorted hashes of n-grams of one size."""

    phrase_hashes: np.ndarray
    prefix_hashes: np.ndarray  # of the n-grams with which longer phrases start


class PhraseSegmenter(Segmenter):
    """Segments text into `phrases` (token ids) and single words, by leftmost-longest match of whole words."""

    def __init__(self, boundaries: TextBoundaries, phrases: RaggedArray) -> None:
        self._boundaries = boundaries
        self._levels: list[_TrieLevel] = []  # for 2 words, 3 words and so on
        words, _ = hash_words(phrases, boundaries)
        # A phrase with the unknown token would match any unknown word, and could not be masked.
        special_counts = np.bincount(phrases.row_indices, boundaries.is_special[phrases.values], len(phrases))
        phrase_indices = np.flatnonzero((words.lengths > 1) & (special_counts == 0))
        hashes = words.values[words.offsets[phrase_indices]]
        while len(phrase_indices):
            size = len(self._levels) + 2
            hashes = extend_hashes(hashes, words.values[words.offsets[phrase_indices] + size - 1])
            is_prefix = words.lengths[phrase_indices] > size
            self._levels.append(_TrieLevel(np.unique(hashes[~is_prefix]), np.unique(hashes[is_prefix])))
            phrase_indices = phrase_indices[is_prefix]
            hashes = hashes[is_prefix]

    def find_unit_starts(self, rows: RaggedArray, rng: np.random.Generator) -> np.ndarray:
        word_starts, match_sizes = self._find_longest_matches(rows)
        is_start = np.zeros(len(rows.values), bool)
        is_start[word_starts] = True
        match_stop = 0
        for word_index in np.flatnonzero(match_sizes).tolist():
            if word_index >= match_stop:
                match_stop = word_index + match_sizes[word_index]
                is_start[word_starts[word_index + 1 : match_stop]] = False
        return is_start

    def count_covered_words(self, rows: RaggedArray) -> int:
        """Return the number of words that are inside an occurrence of a phrase."""
        _, match_sizes = self._find_longest_matches(rows)
        word_indices = np.arange(len(match_sizes))
        return int((np.maximum.accumulate(word_indices + match_sizes) > word_indices).sum())

    def _find_longest_matches(self, rows: RaggedArray) -> tuple[np.ndarray, np.ndarray]:
        """Return each word's first token index, and the word count of the longest phrase there, or 0."""
        words, word_starts = hash_words(rows, self._boundaries)
        remaining_words = words.lengths[words.row_indices] - words.positions
        match_sizes = np.zeros(len(word_starts), np.int64)
        word_indices = np.arange(len(word_starts))
        hashes = words.values
        for size, level in enumerate(self._levels, start=2):
            fits_row = remaining_words[word_indices] >= size
            word_indices = word_indices[fits_row]
            hashes = extend_hashes(hashes[fits_row], words.values[word_indices + size - 1])
            match_sizes[word_indices[_is_in_sorted(hashes, level.phrase_hashes)]] = size
            is_prefix = _is_in_sorted(hashes, level.prefix_hashes)
            word_indices = word_indices[is_prefix]
            hashes = hashes[is_prefix]
        return word_starts, match_sizes


def _is_in_sorted(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return sorted_values[np.searchsorted(sorted_values, values).clip(max=len(sorted_values) - 1)] == values
