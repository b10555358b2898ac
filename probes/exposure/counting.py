"""Counts every fact's subject, object and evidence in one pass over a corpus."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, starmap
from typing import NamedTuple

import numpy as np
from numba import njit

from ...core.data.sequences import Sequences
from ...core.system import prefetch
from ...core.terminal import ProgressCallback
from ...core.tokenization.text_tokenizer import TextTokenizer
from .word_hashing import BREAK, WordHasher, WordStream

BLOCK_TOKENS = 2**20
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PREFIX = -1  # the hash table's value for words that only start a phrase


class FactCounts(NamedTuple):
    """For each fact, the number of sequences that contain each of its phrases."""

    subject: np.ndarray
    object: np.ndarray
    together: np.ndarray  # both subject and object
    evidence: np.ndarray


class FactCounter:
    """Counts each (subject, object, evidence) in a text. A phrase with an unknown token never matches."""

    def __init__(
        self, text: Sequences, tokenizer: TextTokenizer, facts: Sequence[tuple[str, str, str]]
    ) -> None:
        self._text = text
        self._is_continuation = text.find_continuations()
        self._hasher = WordHasher(tokenizer)
        phrase_ids = {phrase: index for index, phrase in enumerate(set(chain.from_iterable(facts)))}
        self._phrase_count = len(phrase_ids)
        self._hash_table, canonical_ids = _build_phrase_table(list(phrase_ids), tokenizer, self._hasher)
        self._fact_phrases = canonical_ids[[[phrase_ids[phrase] for phrase in fact] for fact in facts]].T

    def split_span(self, span: slice, token_count: int) -> list[slice]:
        """Split a span of sequences after about every `token_count` tokens, but never within a passage."""
        lengths = self._text.lengths[span]
        passage_starts = np.flatnonzero(~self._is_continuation[span])
        block_indices = (lengths.cumsum() - lengths)[passage_starts] // token_count
        block_starts = span.start + passage_starts[np.unique(block_indices, return_index=True)[1]]
        return list(starmap(slice, pairwise([*block_starts.tolist(), span.stop])))

    def count_span(self, span: slice, on_progress: ProgressCallback) -> FactCounts:
        """Count in the sequences of `span`, which starts with a passage. `on_progress` counts tokens."""
        subjects, objects, evidences = self._fact_phrases
        order = subjects.argsort()
        subject_offsets = np.searchsorted(subjects[order], np.arange(self._phrase_count + 1))
        phrase_counts, pair_counts = np.zeros(self._phrase_count, np.int64), np.zeros(len(order), np.int64)
        for words, token_count in prefetch(self._iterate_blocks(span)):
            _count_phrases(
                *words, *self._hash_table, subject_offsets, objects[order], phrase_counts, pair_counts
            )
            on_progress(token_count)
        return FactCounts(
            phrase_counts[subjects],
            phrase_counts[objects],
            pair_counts[order.argsort()],
            phrase_counts[evidences],
        )

    def _iterate_blocks(self, span: slice) -> Iterator[tuple[WordStream, int]]:
        """Yield each block's words and token count."""
        for block in self.split_span(span, BLOCK_TOKENS):
            tokens = self._text.select(block).concatenate_tokens()
            words = self._hasher.hash_words(tokens, self._text.lengths[block], self._is_continuation[block])
            yield words, len(tokens)


def _build_phrase_table(
    phrases: list[str], tokenizer: TextTokenizer, hasher: WordHasher
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Return a hash table's keys and values, and for each phrase the id of the first with the same words."""
    encodings = tokenizer.backend.encode_batch_fast(
        [f" {phrase}" for phrase in phrases], add_special_tokens=False
    )
    token_ids = [encoding.ids for encoding in encodings]
    lengths = np.array(list(map(len, token_ids)))
    words = hasher.hash_words(np.fromiter(chain(*token_ids), np.int32), lengths, np.zeros(len(phrases), bool))
    slot_count = 2 ** len(words.hashes).bit_length() * 2
    keys, values = np.zeros(slot_count, np.uint64), np.full(slot_count, _PREFIX, np.int32)
    offsets = np.searchsorted(words.sequence_indices, np.arange(len(phrases) + 1))
    return (keys, values), _insert_phrases(words.hashes, offsets, keys, values)


@njit(cache=True, nogil=True)
def _extend_hash(key: np.uint64, word: np.uint64) -> np.uint64:
    key = (key ^ word) * _HASH_MULTIPLIER
    return key ^ (key >> np.uint64(32))


@njit(cache=True, nogil=True)
def _find_slot(keys: np.ndarray, key: np.uint64) -> int:
    """Return the slot of `key`, or an empty one for it. numba's typed dictionary is four times as slow."""
    slot = np.int64(key >> np.uint64(1)) & (len(keys) - 1)
    while keys[slot] and keys[slot] != key:
        slot = (slot + 1) & (len(keys) - 1)
    return int(slot)


@njit(cache=True)
def _insert_phrases(
    words: np.ndarray, offsets: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Insert each phrase and its prefixes, and return for each the id of the first with the same words."""
    canonical_ids = np.arange(len(offsets) - 1)
    for phrase in range(len(canonical_ids)):
        key, slot = np.uint64(0), -1
        for word in words[offsets[phrase] : offsets[phrase + 1] - 1]:
            if word == BREAK:
                slot = -1
                break
            key = _extend_hash(key, word)
            slot = _find_slot(keys, key)
            keys[slot] = key
        if slot >= 0:
            if values[slot] == _PREFIX:
                values[slot] = phrase
            canonical_ids[phrase] = values[slot]
    return canonical_ids


@njit(cache=True, nogil=True)
def _count_phrases(
    words: np.ndarray,
    sequence_indices: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    subject_offsets: np.ndarray,  # by phrase, the range of the facts whose subject it is
    objects: np.ndarray,
    phrase_counts: np.ndarray,
    pair_counts: np.ndarray,
) -> None:
    """Add to `phrase_counts`, by phrase, and to `pair_counts`, by fact in the order of their subjects."""
    last_sequences = np.full(len(phrase_counts), -1)
    matches, match_count = np.empty(len(phrase_counts), np.int64), 0  # in the current sequence
    for start in range(len(words)):
        key, sequence = np.uint64(0), sequence_indices[start]
        for word in words[start:]:
            key = _extend_hash(key, word)
            slot = _find_slot(keys, key)
            if word == BREAK or not keys[slot]:
                break
            phrase = values[slot]
            if phrase != _PREFIX and last_sequences[phrase] != sequence:
                last_sequences[phrase], matches[match_count] = sequence, phrase
                match_count += 1
        if start + 1 == len(words) or sequence_indices[start + 1] != sequence:
            for phrase in matches[:match_count]:
                phrase_counts[phrase] += 1
                for fact in range(subject_offsets[phrase], subject_offsets[phrase + 1]):
                    pair_counts[fact] += last_sequences[objects[fact]] == sequence
            match_count = 0
