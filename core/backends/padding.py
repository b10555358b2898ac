"""Conversions between packed sequences and the right-padded batches that transformers models take."""

import numpy as np
import torch
from torch import Tensor

from ..data.ragged import RaggedArray
from ..nn.packing import to_device


def pad_sequences(
    values: np.ndarray | int, lengths: np.ndarray, width: int, pad_value: int = 0
) -> np.ndarray:
    """Return int64 [sequences, width] from concatenated `values`, or from one value for all tokens."""
    padded = np.full((len(lengths), width), pad_value, np.int64)
    padded[np.arange(width) < lengths[:, None]] = values
    return padded


def pad_rows(rows: RaggedArray, device: torch.device, pad_value: int = 0) -> Tensor:
    """Return [rows, max_length]."""
    return to_device(pad_sequences(rows.values, rows.lengths, rows.lengths.max(), pad_value), device)


def build_attention_mask(rows: RaggedArray, device: torch.device) -> Tensor:
    """Return [rows, max_length], with 1 for a token and 0 for padding."""
    return to_device(pad_sequences(1, rows.lengths, rows.lengths.max()), device)


def unpad_rows(padded: Tensor, rows: RaggedArray) -> Tensor:
    """Map [rows, max_length, width] to [len(rows.values), width]."""
    indices = to_device(rows.row_indices * padded.shape[1] + rows.positions, padded.device)
    return padded.flatten(0, 1).index_select(0, indices)
