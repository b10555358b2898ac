"""Finds the starts of words and sentences from token ids alone."""

import re
import string
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...core.data.ragged import RaggedArray
from ...core.tokenization.encoding import get_all_special_ids
from ...core.tokenization.text_tokenizer import TextTokenizer

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han put no spaces between words, so each token counts as one.
_UNSPACED_SCRIPTS = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")
# The leading bytes of those scripts, in the alphabet of a byte-level vocabulary.
_UNSPACED_SCRIPT_BYTES = re.compile("[\xe3-\xe9]|\xe0[\xb8-\xbf]|\xe1[\u0122-\u0124\u0140\u0141]")
# Closing brackets and quotation marks. ASCII quotes are separate, since they may also open a quotation.
_CLOSING_PUNCTUATION = ")]\N{RIGHT SINGLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}»」』"
_ASCII_QUOTES = "\"'"
# Sentence terminators that need a space after them, and those that do not.
_SPACED_TERMINATORS = (".", "!", "?")
_UNSPACED_TERMINATORS = ("\n", "。", "\uff01", "\uff1f", "।")
_NEVER_SENTENCE_INITIAL = tuple(",;:.!?)]\n」』")
_END_OF_ALPHABETS = "\u0530"  # Latin, Greek and Cyrillic, whose single letters are initials, precede it
_ABBREVIATIONS = {
    "mr",
    "mrs",
    "ms",
    "dr",
    "st",
    "jr",
    "sr",
    "no",
    "vs",
    "mt",
    "inc",
    "ltd",
    "co",
    "ca",
    "prof",
}


@dataclass(frozen=True, kw_only=True)
class _SentenceFeatures:
    """Boolean arrays by token id."""

    is_spaced_terminator: np.ndarray
    is_unspaced_terminator: np.ndarray
    is_period: np.ndarray
    is_abbreviation: np.ndarray
    is_double_quote: np.ndarray
    is_closing: np.ndarray
    is_space: np.ndarray
    is_digit: np.ndarray
    can_start_sentence: np.ndarray


class TextBoundaries:
    """The word and sentence boundaries of a tokenizer's text. Punctuation and special tokens count as words.

    Attributes:
        is_special: By token id: whether it is a special token.
        is_delimiter: By token id: whether it is special, or starts with punctuation or whitespace.
        can_follow_space: By token id: whether it can start a word in the middle of a text. A
            byte-level vocabulary uses other tokens where no space precedes the word.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = TextTokenizer.load(tokenizer)
        subword_prefix = self._tokenizer.model.get("continuing_subword_prefix") or ""
        decoder = self._tokenizer.backend.decoder
        pieces = [token.removeprefix(subword_prefix) or token for token in self._tokenizer.tokens]
        self._token_texts = [(decoder.decode([piece]) if decoder else piece).lstrip(" ") for piece in pieces]
        self._is_continuation = np.array(self._tokenizer.get_continuation_flags())

        is_unspaced = self._match_tokens(_UNSPACED_SCRIPTS.match)
        if any(step["type"] == "ByteLevel" for step in self._tokenizer.pre_tokenizers):
            is_unspaced |= np.array([bool(_UNSPACED_SCRIPT_BYTES.match(piece)) for piece in pieces])
        self.is_special = np.isin(np.arange(len(pieces)), list(get_all_special_ids(tokenizer)))
        self.is_delimiter = self._match_tokens(lambda text: _is_delimiter(text[:1])) | self.is_special
        self.can_follow_space = ~self._is_continuation | is_unspaced
        self._joins_left = self._is_continuation & ~is_unspaced & ~self.is_delimiter
        self._joins_right = ~self._match_tokens(lambda text: _is_delimiter(text[-1:])) & ~self.is_special

    def find_word_starts(self, rows: RaggedArray) -> np.ndarray:
        """Return a mask of the tokens that start a word."""
        is_start = ~self._joins_left.take(rows.values)
        is_start[1:] |= ~self._joins_right.take(rows.values[:-1])
        is_start[rows.offsets[:-1][rows.lengths > 0]] = True
        return is_start

    def find_sentence_starts(self, rows: RaggedArray) -> np.ndarray:
        """Return a mask of the tokens that follow the end of a sentence in the same row.

        The period of an initial, an abbreviation or a decimal number does not end a sentence.
        """
        features = self._sentence_features
        ids = rows.values
        previous_ids = np.roll(ids, 1)
        second_previous_ids = np.roll(ids, 2)
        has_two_previous = rows.positions > 1

        is_word_start = self.find_word_starts(rows) | features.is_space[previous_ids]
        is_abbreviation = features.is_abbreviation[second_previous_ids] & np.roll(is_word_start, 2)
        is_decimal = features.is_digit[second_previous_ids] & features.is_digit[ids]
        follows_inner_period = (
            features.is_period[previous_ids] & (is_abbreviation | is_decimal) & has_two_previous
        )
        follows_terminator = features.is_spaced_terminator[previous_ids] & ~follows_inner_period

        is_quote = features.is_double_quote[ids]
        is_closing = features.is_closing[ids] | (is_quote & (rows.row_cumsum(is_quote) % 2 == 0))
        follows_closed_sentence = (
            np.roll(is_closing, 1) & features.is_spaced_terminator[second_previous_ids] & has_two_previous
        )

        follows_end = (follows_terminator | follows_closed_sentence) & ~self._is_continuation[ids]
        follows_end |= features.is_unspaced_terminator[previous_ids]
        return follows_end & features.can_start_sentence[ids] & ~is_closing & (rows.positions > 0)

    def is_sentence_end(self, ids: np.ndarray) -> np.ndarray:
        """Return whether each of `ids` ends a sentence if it is the last token of a text."""
        features = self._sentence_features
        return features.is_spaced_terminator[ids] | features.is_unspaced_terminator[ids]

    @cached_property
    def _sentence_features(self) -> _SentenceFeatures:
        is_cased = self._tokenizer.encode("A") != self._tokenizer.encode("a")
        trailing = _ASCII_QUOTES + _CLOSING_PUNCTUATION
        match = self._match_tokens

        def can_start_sentence(text: str) -> bool:
            return not (is_cased and text[:1].islower()) and not text.startswith(_NEVER_SENTENCE_INITIAL)

        return _SentenceFeatures(
            is_spaced_terminator=match(lambda text: text.rstrip(trailing).endswith(_SPACED_TERMINATORS)),
            is_unspaced_terminator=match(lambda text: text.rstrip(trailing).endswith(_UNSPACED_TERMINATORS)),
            is_period=match(lambda text: text == "."),
            is_abbreviation=match(_is_abbreviation),
            is_double_quote=match(lambda text: text == '"'),
            is_closing=match(lambda text: len(text) == 1 and text in _CLOSING_PUNCTUATION),
            is_space=match(lambda text: not text),
            is_digit=match(str.isdigit),
            can_start_sentence=match(can_start_sentence) & ~self.is_special,
        )

    def _match_tokens(self, predicate: Callable[[str], object]) -> np.ndarray:
        """Return `predicate` of each token's text, by token id."""
        return np.array([bool(predicate(text)) for text in self._token_texts])


def _is_abbreviation(text: str) -> bool:
    is_initial = len(text) == 1 and text.isalpha() and text < _END_OF_ALPHABETS
    return is_initial or text.lower() in _ABBREVIATIONS


def _is_delimiter(char: str) -> bool:
    return bool(char) and (
        char in string.punctuation or char.isspace() or unicodedata.category(char)[0] == "P"
    )
