"""Encodes texts and text pairs as model inputs, without padding and with each distinct text stored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from ..tokenization.prompt_encoders import CausalEncoder
from .samplers import compute_row_positions

_TOKENIZER_BATCH_SIZE = 2048


@dataclass(frozen=True)
class TokenizedTexts:
    """Texts without special tokens. Text i is the `counts[i]` elements of `ids` from `starts[i]` on."""

    ids: np.ndarray  # [tokens]
    starts: np.ndarray  # [texts]
    counts: np.ndarray  # [texts]
    offsets: np.ndarray  # [tokens, 2]: each token's character range in its text; empty unless requested

    @classmethod
    def encode(cls, texts: Sequence[str], tokenizer: Any, *, offsets: bool = False) -> TokenizedTexts:
        unique_texts = list(dict.fromkeys(texts))
        id_chunks, offset_chunks = [], []
        lengths: list[int] = []
        for start in range(0, len(unique_texts), _TOKENIZER_BATCH_SIZE):
            encoding = tokenizer(
                unique_texts[start : start + _TOKENIZER_BATCH_SIZE],
                add_special_tokens=False,
                split_special_tokens=True,
                return_offsets_mapping=offsets,
                return_attention_mask=False,
                return_token_type_ids=False,
                verbose=False,
            )
            lengths += map(len, encoding["input_ids"])
            id_chunks.append(np.fromiter(chain.from_iterable(encoding["input_ids"]), np.int32))
            offset_pairs = chain.from_iterable(encoding.get("offset_mapping", []))
            offset_chunks.append(np.fromiter(chain.from_iterable(offset_pairs), np.int32).reshape(-1, 2))
        unique_lengths = np.array(lengths)
        unique_starts = unique_lengths.cumsum() - unique_lengths
        index_by_text = {text: index for index, text in enumerate(unique_texts)}
        indices = [index_by_text[text] for text in texts]
        return cls(
            np.concatenate(id_chunks),
            unique_starts[indices],
            unique_lengths[indices],
            np.concatenate(offset_chunks),
        )


@dataclass(frozen=True)
class ModelInputs:
    """Sequences, each of which is a concatenation of segments of one token pool."""

    ids: np.ndarray  # [tokens]: the pool
    token_types: np.ndarray | None  # [tokens]
    starts: np.ndarray  # [sequences, segments]: each segment's index in the pool
    counts: np.ndarray  # [sequences, segments]: each segment's length

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.counts.sum(1)

    def pack(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Return the concatenated ids of the sequences `rows`, their lengths, and their token types."""
        segment_lengths = self.counts[rows].ravel()
        indices = self.starts[rows].ravel().repeat(segment_lengths) + compute_row_positions(segment_lengths)
        token_types = None if self.token_types is None else self.token_types[indices]
        return self.ids[indices], self.lengths[rows], token_types


class SpecialTokenTemplate:
    """The special tokens and token types that a tokenizer adds to one text or to a pair.

    Attributes:
        special_token_count: The number of special tokens in each sequence.
    """

    def __init__(self, tokenizer: Any, text_count: int, *, with_types: bool = True) -> None:
        example = tokenizer(*["a"] * text_count, return_special_tokens_mask=True)
        if example["special_tokens_mask"][-1] == 0 and tokenizer.eos_token_id is not None:
            example = _build_causal_example(tokenizer, text_count)
        is_special = np.array(example["special_tokens_mask"], bool)
        token_types = np.array(example.get("token_type_ids", [0]), np.int8)
        text_indices = np.split(np.flatnonzero(~is_special), text_count)
        self._example_ids = np.array(example["input_ids"], np.int32)
        self._example_types = token_types if with_types and token_types.any() else None
        self._text_ranges = [(indices[0], indices[-1] + 1) for indices in text_indices]
        self.special_token_count = int(is_special.sum())

    def join(
        self, texts: Sequence[TokenizedTexts], starts: Sequence[np.ndarray], counts: Sequence[np.ndarray]
    ) -> ModelInputs:
        """Fill the template once for each element of the arrays in `starts` and `counts`.

        These give the range of `texts[i].ids` that becomes segment 2i + 1. Even segments are special tokens.
        """
        pool = [self._example_ids]
        segment_starts: list[Any] = []
        segment_lengths: list[Any] = []
        special_start = 0
        for column, text_starts, text_lengths, (range_start, range_stop) in zip(
            texts, starts, counts, self._text_ranges, strict=True
        ):
            segment_starts += [special_start, text_starts + sum(map(len, pool))]
            segment_lengths += [range_start - special_start, text_lengths]
            pool.append(column.ids)
            special_start = range_stop
        segment_starts.append(special_start)
        segment_lengths.append(len(self._example_ids) - special_start)
        return ModelInputs(
            np.concatenate(pool),
            self._build_pool_types(texts),
            np.stack(np.broadcast_arrays(*segment_starts), 1),
            np.stack(np.broadcast_arrays(*segment_lengths), 1),
        )

    def _build_pool_types(self, texts: Sequence[TokenizedTexts]) -> np.ndarray | None:
        if self._example_types is None:
            return None
        text_types = self._example_types[[start for start, _ in self._text_ranges]]
        return np.append(self._example_types, text_types.repeat([len(column.ids) for column in texts]))


def _build_causal_example(tokenizer: Any, text_count: int) -> dict[str, list[int]]:
    """Return an encoding that ends each text with EOS, as in pretraining. The tokenizer adds no separator."""
    prefix_ids = CausalEncoder(tokenizer).prefix_ids
    return {
        "input_ids": [*prefix_ids, *[0, tokenizer.eos_token_id] * text_count],
        "special_tokens_mask": [1, *[0, 1] * text_count],
    }


def truncate_lengths(lengths: Sequence[np.ndarray], token_budget: int) -> list[np.ndarray]:
    """Return the lengths of one text or of a pair after truncation to `token_budget` tokens in total.

    The longer text loses tokens first, as in the `longest_first` strategy of the tokenizers library.
    """
    if len(lengths) == 1:
        return [lengths[0].clip(max=token_budget)]
    first, second = lengths
    shorter = np.minimum(first, second).clip(max=token_budget // 2)
    longer = np.maximum(first, second).clip(max=token_budget - shorter)
    return [np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)]
