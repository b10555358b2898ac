"""The optimized inference backend of causal models, which computes a shared prefix only once.

The prompts form a trie of tokens. Each row of a batch holds a part of the trie, and the model's blocks run
on it with a mask under which a token attends only to its ancestors. The blocks' matrix multiplications use
the requested precision. The output layer runs only at each prompt's last token.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.precision import Precision
from ..nn.frozen_decoder import FrozenDecoder, supports_frozen_decoder
from ..nn.log_softmax import MixedPrecisionLogSoftmax
from ..nn.packing import to_device
from ..nn.weights import FrozenWeights
from ..system import ceil_div
from ..tokenization.cloze import Prompt
from .base import StateBackend
from .checks.inputs import MAX_CHECK_LENGTH
from .memory import create_optimized_batch_limit
from .reference_decoder import get_longrope_threshold
from .token_tree import TreeRow, build_ancestor_mask, build_tree_rows
from .tree_blocks import compute_row_states

ROW_TOKENS = 128  # attention is quadratic in a row's length, but each row recomputes its first prefix


def supports_prefix_tree(model: Any) -> bool:
    # The self-check takes a prefix's logits from a longer sequence, so both need the same frequencies.
    longrope_threshold = get_longrope_threshold(model.config) or math.inf
    return supports_frozen_decoder(model) and longrope_threshold >= MAX_CHECK_LENGTH


class PrefixTreeBackend(StateBackend):
    """Runs a causal model for which `supports_prefix_tree` is true.

    `for_scoring` selects one long row per batch, and a faster GELU. Both change the last bits of fp32 values,
    and with them int16's rounding and some ranks in the vocabulary, so `probe lama` does not use it.
    """

    def __init__(
        self,
        model: Any,
        token_ids: Tensor | None,
        device: torch.device,
        precision: Precision,
        *,
        for_scoring: bool = False,
    ) -> None:
        self._device = device
        self._decoder = FrozenDecoder(model, token_ids, FrozenWeights(device, precision))
        self._uses_long_rows = for_scoring
        if for_scoring:
            self._decoder.enable_gelu_kernel()
        self.log_softmax = MixedPrecisionLogSoftmax(
            model.get_output_embeddings(), device, precision, self._decoder.transform_logits
        )
        self._longrope_threshold = get_longrope_threshold(model.config) or math.inf
        self.batch_limit = create_optimized_batch_limit(device)

    def compute_logits(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        return map(self._decoder.compute_logits, self.compute_states(prompts, max_rows))

    def compute_states(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        run_batches = self._run_long_rows if self._uses_long_rows else self._run_short_rows
        # Under LongRoPE, the longest prompt of a batch selects the frequencies of all.
        for _, group in groupby(prompts, key=lambda prompt: len(prompt.ids) > self._longrope_threshold):
            for states in run_batches([prompt.ids for prompt in group]):
                yield from states.split(max_rows)

    def _run_long_rows(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        max_tokens = self.batch_limit.max_tokens
        # Each row recomputes its first prefix, so it needs room for new tokens after the longest.
        row_length = max(max_tokens, max(map(len, sequences)) + max_tokens // 2)
        for row in build_tree_rows(sequences, row_length):
            yield compute_row_states(self._decoder, row, self._device)

    def _run_short_rows(self, sequences: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        max_length = max(map(len, sequences))
        max_tokens = self.batch_limit.max_tokens
        row_length = ROW_TOKENS * ceil_div(max_length, ROW_TOKENS)
        if self.batch_limit.halving_count:  # even a single row of that length may not fit in memory
            row_length = min(row_length, max(max_length, max_tokens))
        rows = build_tree_rows(sequences, row_length)
        while batch := list(islice(rows, max(1, max_tokens // row_length))):
            yield self._compute_batch_states(batch, row_length)

    def _compute_batch_states(self, rows: Sequence[TreeRow], row_length: int) -> Tensor:
        """Return the last hidden state of each prompt in `rows`: [prompts, width]."""
        inputs = np.zeros((3, len(rows), row_length), np.int64)
        inputs[2] = np.arange(1, row_length + 1)  # a padding token attends to itself
        for index, row in enumerate(rows):
            inputs[:, index, : len(row.ids)] = row.ids, row.depths, row.subtree_ends
        ids, depths, subtree_ends = to_device(inputs, self._device)
        states = self._decoder.compute_states(ids, depths, build_ancestor_mask(subtree_ends))
        flat_indices = np.concatenate(
            [np.add(row.output_indices, index * row_length) for index, row in enumerate(rows)]
        )
        return states.flatten(0, 1)[to_device(flat_indices, self._device)]
