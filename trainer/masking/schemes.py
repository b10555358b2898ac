"""Builds the segmenter and the phrase list of a masking scheme from its config."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.data.ragged import RaggedArray
from ...core.data.sequences import Sequences
from ...core.errors import InputError
from ..masking_config import MaskingConfig
from .boundaries import TextBoundaries
from .mining import MIN_COUNT, mine_phrases
from .phrases import PhraseSegmenter, read_phrases, tokenize_phrases
from .segmenters import Segmenter, SpanSegmenter, TokenSegmenter, WordSegmenter
from .span_lengths import compute_geometric_probabilities, compute_harmonic_probabilities

# From the mean and the maximum length of a span to the probability of each length.
SpanLengthDistribution = Callable[[float, int], np.ndarray]


def create_segmenter(
    config: MaskingConfig,
    get_boundaries: Callable[[], TextBoundaries],
    phrases: RaggedArray | None,
    span_distribution: SpanLengthDistribution = compute_geometric_probabilities,
) -> Segmenter:
    """Return the segmenter for `config`, whose defaults must be resolved.

    `get_boundaries` decodes the vocabulary, so it is called only if the scheme needs words.
    """
    if phrases is not None:
        return PhraseSegmenter(get_boundaries(), phrases)
    if config.span_length and config.max_span:
        probabilities = span_distribution(config.span_length, config.max_span)
        return SpanSegmenter(get_boundaries(), probabilities, corrupts_jointly=True)
    if config.max_span:
        probabilities = compute_harmonic_probabilities(config.max_span)
        return SpanSegmenter(get_boundaries(), probabilities, corrupts_jointly=False)
    return WordSegmenter(get_boundaries()) if config.masking == "word" else TokenSegmenter()


def load_phrases(
    config: MaskingConfig, tokenizer: Any, boundaries: TextBoundaries, sequences: Sequences
) -> RaggedArray:
    """Return the token ids of `config.phrases` or, if that is None, of phrases mined from `sequences`.

    Raises:
        InputError: If no phrase occurs in `sequences`.
    """
    if config.phrases is None:
        mined_phrases = mine_phrases(sequences, boundaries, config.max_span or 0)
        if not len(mined_phrases):
            raise InputError(
                f"No phrase occurs {MIN_COUNT} times in this text with a high PMI. Pass a list to "
                "--phrases, or use --masking word."
            )
        return mined_phrases
    texts = read_phrases(config.phrases)
    phrases = tokenize_phrases(texts, tokenizer)
    segmenter = PhraseSegmenter(boundaries, phrases)
    blocks = (sequences.select(block).add_special_tokens() for block in sequences.iterate_blocks())
    if not any(segmenter.count_covered_words(rows) for rows in blocks):
        raise InputError(
            f"None of the {len(texts):,} phrases, such as {texts[0][:60]!r}, occurs in the training text. "
            "Put one phrase of two or more words on each line, in the text's letter case."
        )
    return phrases


def describe_scheme(config: MaskingConfig) -> str:
    """Return the unit of masking as a noun phrase, for a run's metadata."""
    if config.masking == "phrase":
        origin = "mined from the text by PMI" if config.phrases is None else "from a list"
        return f"phrase ({origin}) or other word"
    if config.masking == "span":
        return f"span (with a span length of {config.span_length:g} words, and {config.max_span} at most)"
    if config.masking == "ngram":
        return f"n-gram of up to {config.max_span} words"
    return str(config.masking)
