"""Converts token ids to word hashes, so that a phrase matches however the tokenizer split it."""

import re
from typing import NamedTuple

import numpy as np
from numba import njit

from ...core.tokenization.text_tokenizer import TextTokenizer

BREAK = 0  # the hash after a passage, and of an unknown token; no phrase matches across it
_SPACE, _UNKNOWN = ord(" "), 0  # code points
_PUNCTUATION = re.compile(r"[^\w\s]|_")  # each is a separate word
_FNV_OFFSET, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


class WordStream(NamedTuple):
    hashes: np.ndarray
    sequence_indices: np.ndarray  # of the sequence in which each word starts


class WordHasher:
    """Holds each token's characters, in lower case and with a space at each word boundary."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        prefix = tokenizer.model.get("continuing_subword_prefix") or ""
        spellings = []
        for id_, (token, is_suffix) in enumerate(
            zip(tokenizer.tokens, tokenizer.get_continuation_flags(), strict=True)
        ):
            text = token.removeprefix(prefix) if is_suffix and prefix else tokenizer.decode_token(token)
            if id_ in tokenizer.special_ids:
                text = chr(_UNKNOWN)
            elif "\N{REPLACEMENT CHARACTER}" in text:
                text = token if is_suffix else token[1:]  # a partial character, represented by its bytes
            else:
                text = " ".join(_PUNCTUATION.sub(r" \g<0> ", f"a{text}a").casefold().split())[1:-1] or " "
            spellings.append(text if is_suffix else f" {text}")
        self._characters = np.frombuffer("".join(spellings).encode("utf-32-le"), np.uint32)
        self._offsets = np.cumsum([0, *map(len, spellings)])

    def hash_words(self, tokens: np.ndarray, lengths: np.ndarray, is_continuation: np.ndarray) -> WordStream:
        """Hash the concatenated sequences `tokens`, with a BREAK after each that no sequence continues."""
        max_count = int(np.diff(self._offsets)[tokens].sum()) + len(lengths)
        words = WordStream(np.empty(max_count, np.uint64), np.empty(max_count, np.int32))
        count = _hash_words(
            tokens.astype(np.int32), lengths, is_continuation, self._characters, self._offsets, *words
        )
        return WordStream(words.hashes[:count], words.sequence_indices[:count])


@njit(cache=True, nogil=True)
def _hash_words(
    tokens: np.ndarray,
    lengths: np.ndarray,
    is_continuation: np.ndarray,
    characters: np.ndarray,
    offsets: np.ndarray,
    hashes: np.ndarray,
    sequence_indices: np.ndarray,
) -> int:
    """Write FNV-1a hashes to `hashes` and `sequence_indices`, and return their number."""
    count, start, in_word = 0, 0, False
    for sequence in range(len(lengths)):
        for token in tokens[start : start + lengths[sequence]]:
            for character in characters[offsets[token] : offsets[token + 1]]:
                if character == _SPACE:
                    in_word = False
                    continue
                if not in_word or character == _UNKNOWN:
                    hashes[count], sequence_indices[count] = _FNV_OFFSET, sequence
                    count += 1
                in_word = character != _UNKNOWN
                hashes[count - 1] = (
                    (hashes[count - 1] ^ character) * _FNV_PRIME if in_word else np.uint64(BREAK)
                )
        start += lengths[sequence]
        if sequence + 1 == len(lengths) or not is_continuation[sequence + 1]:
            hashes[count], sequence_indices[count], in_word = BREAK, sequence, False
            count += 1
    return count
