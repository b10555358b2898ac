"""The int16 matrix multiplication of a frozen layer, whose packed weight is kept or exists only in cache."""

import numpy as np
import torch
from numba import get_num_threads, njit, prange
from torch import Tensor

from ..stored_matrix import CopyBudget, StoredMatrix
from .int16 import (
    PANEL_TILES,
    QuantizedMatrix,
    get_block_shape,
    multiply_quantized,
    pad_bias,
    quantize_matrix,
    quantize_weight,
)
from .int16_packing import WeightRows, locate_rows, normalize_parts, pack_tiles
from .int16_tile import TILE_COLUMNS, TILE_ROWS, multiply_tile
from .llvm import get_address, sync_thread_count

_GROUP_TILES = 8  # weight tiles that are packed together, and share each read of a large input


class FrozenInt16Matmul:
    """Computes `x @ matrix.T + bias` exactly as `Int16Matmul` does on the fp32 values of `matrix`."""

    def __init__(self, matrix: StoredMatrix, bias: Tensor | None, budget: CopyBudget) -> None:
        sync_thread_count()
        budget.reserve_bytes(matrix.row_count * matrix.column_count * torch.int16.itemsize)
        self._matrix = matrix
        self._bias = pad_bias(bias, matrix.row_count)
        self._budget = budget
        self._weight: QuantizedMatrix | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1] != self._matrix.column_count:
            raise ValueError(f"x has {x.shape[1]} columns, expected {self._matrix.column_count}.")
        if self._weight is None and self._budget.allows_copies:
            self._weight = quantize_weight(self._matrix)
        if self._weight is not None:
            return multiply_quantized(x, self._weight, self._bias)
        matrix = normalize_parts(self._matrix)
        left = quantize_matrix(x, TILE_ROWS)
        out = torch.empty(left.scales.shape[1], len(self._bias), dtype=torch.float32)
        _pack_and_multiply(
            left.values,
            *left.strides,
            left.scales,
            locate_rows(matrix),
            get_block_shape(matrix.column_count)[1],
            self._bias,
            out.numpy(),
            get_num_threads(),
        )
        return out[: left.row_count, : matrix.row_count]


@njit(parallel=True, cache=True)
def _pack_and_multiply(
    x: np.ndarray,
    x_row_stride: int,
    x_pair_stride: int,
    x_scales: np.ndarray,
    rows: WeightRows,
    pair_count: int,
    bias: np.ndarray,
    out: np.ndarray,
    thread_count: int,
) -> None:
    """Write `x @ rows.T + bias` to `out`. Each thread packs a group of tiles, and uses it while in cache."""
    addresses, column_stride, weight_column_count, number_format, element_size = rows
    block_count = len(x)
    row_count, column_count = out.shape
    row_tile_count, tile_count = row_count // TILE_ROWS, column_count // TILE_COLUMNS
    group_size = _GROUP_TILES if row_tile_count > PANEL_TILES else 1
    for thread in prange(thread_count):
        thread_rows = WeightRows(addresses, column_stride, weight_column_count, number_format, element_size)
        weight = np.empty((block_count, group_size, pair_count, TILE_COLUMNS), np.int32)
        weight_scales = np.empty((block_count, group_size * TILE_COLUMNS), np.float32)
        stop_tile = (np.int64(thread) + 1) * tile_count // thread_count
        for first_tile in range(np.int64(thread) * tile_count // thread_count, stop_tile, group_size):
            group_tile_count = min(group_size, stop_tile - first_tile)
            pack_tiles(thread_rows, first_tile, first_tile + group_tile_count, weight, weight_scales, 0)
            for block in range(block_count):
                for panel_start in range(0, row_tile_count, PANEL_TILES):
                    for tile in range(group_tile_count):
                        column = (first_tile + tile) * TILE_COLUMNS
                        weight_row = (block * group_size + tile) * TILE_COLUMNS
                        for row_tile in range(panel_start, min(panel_start + PANEL_TILES, row_tile_count)):
                            row = row_tile * TILE_ROWS
                            target = get_address(out, row * column_count + column)
                            multiply_tile(
                                get_address(x, (block * row_count + row) * pair_count),
                                x_row_stride,
                                x_pair_stride,
                                get_address(x_scales, block * row_count + row),
                                get_address(weight, weight_row * pair_count),
                                get_address(weight_scales, weight_row),
                                pair_count,
                                target if block else get_address(bias, column),
                                column_count if block else 0,
                                target,
                                column_count,
                            )
