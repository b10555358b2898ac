"""Attention with a mask or a bias, and cross-attention. Only this step pads; other layers stay packed."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.samplers import compute_row_positions
from .attention import attend_dense, to_additive_mask
from .packing import PackedBatch, pad_to_multiple, to_device


class PaddedLayout:
    """The mapping between packed rows and the slots of a padded [sequences, max_length] grid.

    `sequence_indices` has the sequence of each packed row, or -1 for a padding row.
    """

    def __init__(self, sequence_indices: np.ndarray, sequence_count: int, device: torch.device) -> None:
        row_count = len(sequence_indices)
        token_rows = np.flatnonzero(sequence_indices >= 0)
        token_rows = token_rows[np.argsort(sequence_indices[token_rows], kind="stable")]
        lengths = np.bincount(sequence_indices[token_rows], minlength=sequence_count)
        self.max_length = max(1, int(lengths.max()))
        self._shape = (sequence_count, self.max_length)
        self._device = device

        token_slots = sequence_indices[token_rows] * self.max_length + compute_row_positions(lengths)
        slot_by_row = np.zeros(row_count, np.int64)
        slot_by_row[token_rows] = token_slots
        self._row_by_slot = np.full(sequence_count * self.max_length, -1)
        self._row_by_slot[token_slots] = token_rows
        self._is_identity = np.array_equal(self._row_by_slot, np.arange(row_count))
        self._pad_indices = to_device(self._row_by_slot.clip(min=0), device)
        self._pack_indices = to_device(slot_by_row, device)
        self.is_token = self.pad_values(np.ones(row_count, bool), False)  # [sequences, max_length]

    @classmethod
    def from_batch(cls, batch: PackedBatch) -> PaddedLayout:
        sequence_count = len(batch.lengths)
        sequence_indices = np.arange(sequence_count).repeat(batch.lengths)
        return cls(pad_to_multiple(sequence_indices, len(batch.ids), -1), sequence_count, batch.ids.device)

    def pad_values(self, values: np.ndarray, pad_value: int) -> Tensor:
        """Map `values` [rows] on the host to [sequences, max_length] on the device."""
        return to_device(np.append(values, pad_value)[self._row_by_slot].reshape(self._shape), self._device)

    def pad_states(self, states: Tensor) -> Tensor:
        """Map [rows, heads, head_size] to [sequences, heads, max_length, head_size], in fp32 on a CPU.

        Padding slots repeat row 0.
        """
        states = states if self._is_identity else states.index_select(0, self._pad_indices)
        return (states.float() if states.is_cpu else states).unflatten(0, self._shape).transpose(1, 2)

    def pack_states(self, padded: Tensor) -> Tensor:
        """Map [sequences, heads, max_length, head_size] to [rows, heads * head_size]."""
        states = padded.transpose(1, 2).flatten(2).flatten(0, 1)
        return states if self._is_identity else states.index_select(0, self._pack_indices)


@dataclass(frozen=True)
class AttentionMask:
    """An additive mask, with the layouts of the queries and keys that it applies to."""

    query_layout: PaddedLayout
    key_layout: PaddedLayout
    bias: Tensor  # broadcasts to [sequences, heads, queries, keys]; -inf masks a key

    @classmethod
    def for_cross_attention(cls, query_layout: PaddedLayout, key_layout: PaddedLayout) -> AttentionMask:
        return cls(query_layout, key_layout, to_additive_mask(key_layout.is_token[:, None, None]))

    @classmethod
    def for_self_attention(
        cls, layout: PaddedLayout, position_bias: Tensor | None, *, is_causal: bool
    ) -> AttentionMask:
        is_visible = layout.is_token[:, None, None]
        if is_causal:  # padding is on the right, so the causal mask already excludes it
            is_visible = is_visible.new_ones(1, 1, layout.max_length, layout.max_length).tril()
        bias = to_additive_mask(is_visible)
        if position_bias is not None:
            # T5's bias has its heads innermost in memory, and fused GPU kernels need the keys innermost.
            bias = bias + position_bias.contiguous()
        return cls(layout, layout, bias)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, dropout_rate: float, scale: float | None
    ) -> Tensor:
        """Attend on packed [rows, heads, head_size] tensors, and return [query rows, heads * head_size]."""
        query = self.query_layout.pad_states(query)
        key = self.key_layout.pad_states(key)
        value = self.key_layout.pad_states(value)
        return self.query_layout.pack_states(attend_dense(query, key, value, self.bias, dropout_rate, scale))
