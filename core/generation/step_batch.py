"""The tensors of one step of continuous batching.

Consecutive tokens form blocks of queries. A block attends to the union of its tokens' keys under a mask, so
it reads a prefix that they share once, in a dense product.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..backends.padding import pad_sequences
from ..data.samplers import compute_row_positions
from ..nn.packing import pad_to_multiple, to_device
from .scheduler import TokenSpan

CPU_BLOCK_TOKENS = 16  # the lanes of the kernel
GPU_BLOCK_TOKENS = 64
_KEY_MULTIPLE = 48  # whole tiles of the CPU kernel, and aligned masks on a GPU
_MAX_GROUP_KEYS = 2**16  # bounds the keys and values that are gathered at once


class BlockGroup:
    """Consecutive blocks of queries, whose keys are padded to one length.

    Attributes:
        rows: The blocks' tokens in the step.
        key_slots: [blocks, keys].
        key_counts: [blocks] on the host, without padding.
    """

    def __init__(self, batch: StepBatch, rows: slice, block_keys: Sequence[np.ndarray]) -> None:
        self.rows = rows
        self.key_counts = np.array([keys.shape[1] for keys in block_keys])
        width = self.key_counts.max() + -self.key_counts.max() % _KEY_MULTIPLE
        # Padding repeats a block's first slot, since an unused one can hold NaN.
        keys = np.stack([keys[:, :1] for keys in block_keys], 1).repeat(width, 2)
        is_key = np.arange(width) < self.key_counts[:, None]
        keys[:, is_key] = np.hstack(block_keys)
        self.key_slots, key_positions, is_valid = to_device(np.stack([*keys, is_key]), batch.ids.device)
        self._key_positions = key_positions[:, :, None]
        self._query_positions = batch.positions[rows].view(len(block_keys), 1, -1)
        span_indices = batch.span_indices[rows].view(len(block_keys), 1, -1)
        self._is_visible = batch.slot_table[span_indices, self._key_positions] == self.key_slots[:, :, None]
        self._is_visible &= (self._key_positions <= self._query_positions) & is_valid.bool()[:, :, None]
        self._masks: dict[int | None, Tensor] = {}

    def get_mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the additive mask [blocks, keys, queries] of the layers with this sliding `window`."""
        if window not in self._masks:
            is_visible = self._is_visible
            if window is not None:
                is_visible = is_visible & (self._key_positions > self._query_positions - window)
            self._masks[window] = torch.where(is_visible, 0.0, -torch.inf).to(dtype)
        return self._masks[window]


class StepBatch:
    """The tokens of `spans` on `device`. Copies of the last one pad them to whole blocks.

    Attributes:
        ids, positions, slots, span_indices: [tokens].
        slot_table: [spans, max length], the slot at each position of a span's sequence, or -1.
        output_rows: The `output_count` tokens whose successors are needed, padded to whole blocks.
        groups: All blocks, in order.
    """

    def __init__(self, spans: Sequence[TokenSpan], device: torch.device) -> None:
        block_size = CPU_BLOCK_TOKENS if device.type == "cpu" else GPU_BLOCK_TOKENS
        token_counts = np.array([len(span.token_ids) for span in spans])
        lengths = np.array([len(span.slots) for span in spans])
        slot_table = pad_sequences(np.concatenate([span.slots for span in spans]), lengths, lengths.max(), -1)
        ids = np.fromiter(chain.from_iterable(span.token_ids for span in spans), np.int64)
        span_indices = np.arange(len(spans)).repeat(token_counts)
        positions = compute_row_positions(token_counts) + (lengths - token_counts)[span_indices]
        columns = np.stack([ids, positions, slot_table[span_indices, positions], span_indices])
        columns = np.pad(columns, ((0, 0), (0, -len(ids) % block_size)), "edge")
        self.ids, self.positions, self.slots, self.span_indices = to_device(columns, device)
        self.slot_table = to_device(slot_table.astype(np.int32), device)
        first_output_positions = lengths - [span.output_count for span in spans]
        output_rows = np.flatnonzero(positions >= first_output_positions[span_indices])
        self.output_count = len(output_rows)
        self.output_rows = to_device(pad_to_multiple(output_rows, block_size), device)

        _, block_positions, _, block_spans = columns.reshape(len(columns), -1, block_size)
        block_keys = [
            _find_distinct_keys(slot_table[indices[0] : indices[-1] + 1, : max_position + 1])
            for indices, max_position in zip(block_spans, block_positions.max(1), strict=True)
        ]
        self.groups = [
            BlockGroup(self, slice(blocks.start * block_size, blocks.stop * block_size), block_keys[blocks])
            for blocks in _group_blocks([keys.shape[1] for keys in block_keys])
        ]


def _find_distinct_keys(slot_table: np.ndarray) -> np.ndarray:
    """Return [2, keys]: each distinct slot of `slot_table` [sequences, positions], and its position."""
    is_candidate = slot_table >= 0
    is_candidate[1:] &= slot_table[1:] != slot_table[:-1]  # leaves little to sort
    slots, indices = np.unique(slot_table[is_candidate], return_index=True)
    return np.stack([slots, is_candidate.nonzero()[1][indices]])


def _group_blocks(key_counts: Sequence[int]) -> Iterator[slice]:
    """Yield slices of consecutive blocks in which at most half of the keys are padding."""
    start = total_count = max_count = 0
    for index, key_count in enumerate(key_counts):
        padded_count = max(max_count, key_count) * (index - start + 1)
        if index > start and padded_count > min(2 * (total_count + key_count), _MAX_GROUP_KEYS):
            yield slice(start, index)
            start, total_count, max_count = index, 0, 0
        total_count, max_count = total_count + key_count, max(max_count, key_count)
    yield slice(start, len(key_counts))
