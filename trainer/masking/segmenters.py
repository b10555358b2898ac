"""Segmenters divide text into masking units, whose tokens are selected together."""

from abc import ABC, abstractmethod

import numpy as np

from ...core.data.ragged import RaggedArray
from .boundaries import TextBoundaries


class Segmenter(ABC):
    """The units of one masking scheme. A special token is always a separate unit.

    Attributes:
        avoids_adjacent_units: Whether to avoid selecting adjacent units, which would form longer spans.
        corrupts_jointly: Whether a unit's tokens are all masked, all replaced or all left unchanged.
    """

    avoids_adjacent_units = False
    corrupts_jointly = False

    @abstractmethod
    def find_unit_starts(self, rows: RaggedArray, rng: np.random.Generator) -> np.ndarray:
        """Return a mask of the tokens that start a unit, shaped like `rows.values`."""


class TokenSegmenter(Segmenter):
    def find_unit_starts(self, rows: RaggedArray, rng: np.random.Generator) -> np.ndarray:
        return np.ones(len(rows.values), bool)


class WordSegmenter(Segmenter):
    def __init__(self, boundaries: TextBoundaries) -> None:
        self._boundaries = boundaries

    def find_unit_starts(self, rows: RaggedArray, rng: np.random.Generator) -> np.ndarray:
        return self._boundaries.find_word_starts(rows)


class SpanSegmenter(Segmenter):
    """Spans of n words with probability `length_probabilities[n - 1]`, truncated where the text ends."""

    avoids_adjacent_units = True

    def __init__(
        self, boundaries: TextBoundaries, length_probabilities: np.ndarray, *, corrupts_jointly: bool
    ) -> None:
        self._boundaries = boundaries
        self._cumulative_probabilities = length_probabilities.cumsum()[:-1]
        self.corrupts_jointly = corrupts_jointly

    def find_unit_starts(self, rows: RaggedArray, rng: np.random.Generator) -> np.ndarray:
        word_starts = np.flatnonzero(self._boundaries.find_word_starts(rows))
        # A segment is a special token, or the words between special tokens and row ends.
        is_special = self._boundaries.is_special[rows.values[word_starts]]
        is_row_start = rows.positions[word_starts] == 0
        segment_starts = np.flatnonzero(is_special | np.roll(is_special, 1) | is_row_start)
        segment_sizes = np.diff(segment_starts, append=len(word_starts))
        # Each segment draws one span length for each of its words, and uses the spans that start inside it.
        draws = rng.random(len(word_starts))
        span_lengths = 1 + np.searchsorted(self._cumulative_probabilities, draws, side="right")
        span_offsets = span_lengths.cumsum() - span_lengths
        span_offsets -= span_offsets[segment_starts].repeat(segment_sizes)
        is_inside = span_offsets < segment_sizes.repeat(segment_sizes)
        first_words = (segment_starts.repeat(segment_sizes) + span_offsets)[is_inside]
        is_start = np.zeros(len(rows.values), bool)
        is_start[word_starts[first_words]] = True
        return is_start
