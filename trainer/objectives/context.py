"""The tokenizer, masking and loss weights with which an objective builds a run's batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.data.ragged import RaggedArray
from ...core.data.sequences import Sequences
from ..masking.boundaries import TextBoundaries
from ..masking.masker import Masker
from ..masking_config import MaskingConfig
from .batch import TextBatch


@dataclass(frozen=True, kw_only=True)
class ObjectiveContext:
    """Everything that is constant over a run's batches.

    Attributes:
        tokenizer: The model's tokenizer, after `Objective.prepare_tokenizer`.
        masking: The masking options, with the objective's defaults filled in.
        masker: Selects tokens at the arm's rates.
        token_weights: The arm's loss weight of each token id.
        get_boundaries: Returns the word and sentence boundary detector, which is built on first use.
        languages: The number of documents in each language. Empty for a corpus without languages.
        length: The maximum number of tokens in a sequence.
        max_positions: The maximum number of tokens that the model accepts.
        prefix_ids: The special tokens before a text.
        suffix_ids: The special tokens after a text.
        start_token_id: The token with which the probes start a causal model's prompt.
        sentinel_ids: T5's sentinel tokens, in order.
    """

    tokenizer: Any
    masking: MaskingConfig
    masker: Masker
    token_weights: np.ndarray
    get_boundaries: Callable[[], TextBoundaries]
    languages: Mapping[str, int]
    length: int
    max_positions: int
    prefix_ids: Sequence[int]
    suffix_ids: Sequence[int]
    start_token_id: int | None
    sentinel_ids: np.ndarray

    @property
    def special_token_count(self) -> int:
        return len(self.prefix_ids) + len(self.suffix_ids)

    def select_text(self, corpus: Sequences, indices: np.ndarray) -> TextBatch:
        """Return the sequences at `indices`, sorted by length and, with `--pack`, packed into full rows."""
        sequences = corpus.select(indices).sort_by_length()
        if not self.masking.pack:
            return TextBatch(sequences.add_special_tokens(), sequences, corpus)
        separator_id = self.suffix_ids[0] if self.suffix_ids else self.tokenizer.eos_token_id
        return TextBatch(sequences.pack(self.length, separator_id), sequences, corpus)

    def find_text_tokens(self, rows: RaggedArray) -> np.ndarray:
        """Return a mask over `rows.values` that is false for the special tokens around each row."""
        ends = (rows.lengths - len(self.suffix_ids))[rows.row_indices]
        return (len(self.prefix_ids) <= rows.positions) & (rows.positions < ends)

    def get_loss_weights(self, tokens: RaggedArray) -> RaggedArray:
        return tokens.with_values(self.token_weights[tokens.values])
