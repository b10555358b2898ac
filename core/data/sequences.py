"""A tokenized corpus, split into training sequences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from xxhash import xxh3_64_intdigest

from ..corpus.versions import LEGACY_TEXT_VERSION, TEXT_VERSION
from ..errors import InputError
from ..training.config import Truncation
from .held_out import select_held_out
from .ragged import RaggedArray
from .samplers import compute_row_positions

# Defaults of the held-out split: 256 sequences, but at most 1 in 50.
DEFAULT_HELD_OUT = 256
_MIN_SEQUENCES_PER_HELD_OUT = 50
_MAX_COPY_FRACTION = 0.1  # of the corpus, for the copies of one held-out sequence
_BLOCK_SEQUENCES = 2**14


@dataclass(frozen=True, kw_only=True)
class Sequences:
    """Sequence i is `prefix_ids`, then the `lengths[i]` tokens from `starts[i]` on, then `suffix_ids`."""

    tokens: np.ndarray  # the entire corpus, which selections share
    starts: np.ndarray  # [sequences]
    lengths: np.ndarray  # [sequences], without special tokens
    documents: np.ndarray  # [sequences]: document indices, ascending
    is_first: np.ndarray  # [sequences]: whether it starts its document
    prefix_ids: list[int]
    suffix_ids: list[int]

    @classmethod
    def from_documents(
        cls,
        tokens: np.ndarray,
        offsets: np.ndarray,
        special_token_ids: tuple[list[int], list[int]],
        max_length: int,
        truncation: Truncation,
    ) -> Sequences:
        """Split each document into consecutive sequences, of which the last may be shorter.

        Args:
            offsets: [documents + 1], the boundaries of the documents in `tokens`.
            special_token_ids: The prefix and the suffix of every sequence. They count in `max_length`.
            truncation: "first" keeps only the first sequence of each document.
        """
        prefix_ids, suffix_ids = special_token_ids
        token_budget = max_length - len(prefix_ids) - len(suffix_ids)
        sequence_counts = (np.diff(offsets) + token_budget - 1) // token_budget
        if truncation == "first":
            sequence_counts = sequence_counts.clip(max=1)
        document_indices = np.arange(len(sequence_counts)).repeat(sequence_counts)
        starts = offsets[document_indices] + compute_row_positions(sequence_counts) * token_budget
        return cls(
            tokens=tokens,
            starts=starts,
            lengths=(offsets[document_indices + 1] - starts).clip(max=token_budget),
            documents=document_indices,
            is_first=starts == offsets[document_indices],
            prefix_ids=prefix_ids,
            suffix_ids=suffix_ids,
        )

    def __len__(self) -> int:
        return len(self.starts)

    def select(self, index: np.ndarray | slice) -> Sequences:
        """Return the sequences at `index`, which is a mask, an array of indices or a slice."""
        return replace(
            self,
            starts=self.starts[index],
            lengths=self.lengths[index],
            documents=self.documents[index],
            is_first=self.is_first[index],
        )

    def split(
        self, held_out_count: int | None, text_version: int = TEXT_VERSION
    ) -> tuple[Sequences, Sequences]:
        """Return the training split, and a held-out split of at most `held_out_count` sequences.

        The splits share no sequence (see `select_held_out`), except under `LEGACY_TEXT_VERSION`, which does
        not detect copies.
        """
        max_copies: float = len(self) - 1
        if held_out_count is None:
            held_out_count = min(DEFAULT_HELD_OUT, len(self) // _MIN_SEQUENCES_PER_HELD_OUT)
            max_copies = _MAX_COPY_FRACTION * len(self)
        if held_out_count >= len(self):
            raise InputError(
                f"--held-out {held_out_count} leaves none of the corpus's {len(self):,} sequences."
            )
        if not held_out_count:
            return self, self.select(slice(0))
        is_legacy = text_version == LEGACY_TEXT_VERSION
        hashes = np.arange(len(self), dtype=np.uint64) if is_legacy else self.compute_hashes()
        is_held_out = select_held_out(hashes, self.documents, held_out_count, max_copies)
        return self.select(~is_held_out), self.select(np.flatnonzero(is_held_out)[:held_out_count])

    def compute_hashes(self) -> np.ndarray:
        """Return a 64-bit hash of each sequence's tokens."""
        buffer = np.ascontiguousarray(self.tokens).data
        hashes = np.empty(len(self), np.uint64)
        for block in self.iterate_blocks():
            ranges = zip(self.starts[block].tolist(), self.lengths[block].tolist(), strict=True)
            hashes[block] = [xxh3_64_intdigest(buffer[start : start + length]) for start, length in ranges]
        return hashes

    def concatenate_tokens(self) -> np.ndarray:
        """Return the tokens of all sequences, without special tokens."""
        return self.tokens[self.starts.repeat(self.lengths) + compute_row_positions(self.lengths)]

    def find_continuations(self) -> np.ndarray:
        """Return a mask of the sequences that continue the previous sequence within one document."""
        is_same_document = np.diff(self.documents) == 0
        is_adjacent = self.starts[1:] == (self.starts + self.lengths)[:-1]
        return np.append(False, is_same_document & is_adjacent)[: len(self)]

    def iterate_blocks(self) -> Iterator[slice]:
        """Yield slices that cover the sequences, to process a large corpus in bounded memory."""
        return (slice(start, start + _BLOCK_SEQUENCES) for start in range(0, len(self), _BLOCK_SEQUENCES))

    def count_tokens(self, visit_counts: np.ndarray, vocabulary_size: int) -> np.ndarray:
        """Return the frequency of each token id if sequence i occurs `visit_counts[i]` times."""
        counts = np.zeros(vocabulary_size)
        for block in self.iterate_blocks():
            weights = visit_counts[block].repeat(self.lengths[block])
            counts += np.bincount(self.select(block).concatenate_tokens(), weights, vocabulary_size)
        return counts

    def sort_by_length(self) -> Sequences:
        """Return the sequences in descending order of length."""
        return self.select(np.argsort(-self.lengths, kind="stable"))

    def add_special_tokens(self) -> RaggedArray:
        """Return a row for each sequence, with its prefix and suffix."""
        return self._wrap_rows(self.concatenate_tokens(), self.lengths)

    def pack(self, max_length: int, separator_id: int) -> RaggedArray:
        """Return rows with special tokens, of which all but the last have `max_length` tokens.

        Full sequences come first. The others are joined by `separator_id` and split again.
        """
        token_budget = max_length - len(self.prefix_ids) - len(self.suffix_ids)
        rows = RaggedArray(self.concatenate_tokens().astype(np.int64), self.lengths)
        is_short = self.lengths < token_budget
        is_in_short_row = is_short[rows.row_indices]
        separator_rows = np.flatnonzero(is_short)[:-1]
        short_rows = rows.repeat(is_in_short_row).insert(
            separator_rows, self.lengths[separator_rows], separator_id
        )
        ids = np.concatenate([rows.values[~is_in_short_row], short_rows.values])
        return self._wrap_rows(ids, np.diff([*range(0, len(ids), token_budget), len(ids)]))

    def _wrap_rows(self, text_ids: np.ndarray, text_lengths: np.ndarray) -> RaggedArray:
        """Return rows of `text_ids`, each between `prefix_ids` and `suffix_ids`."""
        lengths = text_lengths + len(self.prefix_ids) + len(self.suffix_ids)
        stops = lengths.cumsum()
        ids = np.full(lengths.sum(), -1)
        ids[(stops - lengths)[:, None] + np.arange(len(self.prefix_ids))] = self.prefix_ids
        ids[stops[:, None] + np.arange(-len(self.suffix_ids), 0)] = self.suffix_ids
        ids[ids < 0] = text_ids
        return RaggedArray(ids, lengths)
