"""Matrix multiplication in 16-bit integers, for x86 CPUs that have AVX2 and no bf16 units.

One AVX2 instruction computes sixteen int16 products, against eight in fp32. Each row of both matrices is
scaled to a fixed Euclidean norm, one block of columns at a time, and rounded. By Cauchy-Schwarz, the int32
sums then cannot overflow. They are exact, so a row's result does not depend on the other rows. The
quantization error is several times smaller than bf16's rounding error.

The jitted functions write ceiling division as `-(-a // b)`, because numba cannot call `ceil_div`.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numba import get_num_threads, njit, prange
from torch import Tensor

from ...system import ceil_div
from ..stored_matrix import StoredMatrix
from .int16_packing import (
    EPSILON,
    MAX_BLOCK_COLUMNS,
    QUANTIZE_JIT_OPTIONS,
    ROW_NORM,
    locate_rows,
    normalize_parts,
    pack_weight,
    quantize_row,
)
from .int16_tile import TILE_COLUMNS, TILE_ROWS, multiply_tile
from .llvm import get_address, sync_thread_count

PANEL_TILES = 20  # row tiles that stay in the L2 cache while the weights are streamed
_STRIP_ROWS = 192  # rows of a column-major matrix quantized together; a multiple of both tile sizes


class QuantizedMatrix(NamedTuple):
    """A matrix in tiles of rows. Each int32 holds a pair of int16 values from adjacent columns."""

    values: np.ndarray  # [blocks, tiles, tile rows, pairs]
    scales: np.ndarray  # [blocks, rows]; 0 for the rows that pad the last tile
    row_count: int
    is_interleaved: bool  # whether the last two axes of `values` are swapped

    @property
    def strides(self) -> tuple[int, int]:
        """The distances between a left operand's rows and between its pairs, within a tile."""
        return (1, TILE_ROWS) if self.is_interleaved else (self.values.shape[3], 1)


class Int16Matmul:
    """Computes `x @ weight.T + bias`, with fp32 input and output. Either matrix may be a transposed view."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        sync_thread_count()
        self._weight = quantize_matrix(weight, TILE_COLUMNS)
        self._bias = pad_bias(bias, len(weight))

    def __call__(self, x: Tensor) -> Tensor:
        return multiply_quantized(x, self._weight, self._bias)


class Int16Linear(torch.autograd.Function):
    """`F.linear`, with the backward pass's matrix multiplications in int16 too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return Int16Matmul(weight, bias)(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_grad_x, needs_grad_weight, needs_grad_bias = ctx.needs_input_grad
        return (
            Int16Matmul(weight.T)(grad_output) if needs_grad_x else None,
            Int16Matmul(x.T)(grad_output.T) if needs_grad_weight else None,
            grad_output.sum(0) if needs_grad_bias else None,
        )


def pad_bias(bias: Tensor | None, row_count: int) -> np.ndarray:
    """Return `bias`, or zeros, padded to whole tiles of a weight with `row_count` rows."""
    bias = torch.zeros(row_count, dtype=torch.float32) if bias is None else bias.detach()
    return F.pad(bias, (0, -row_count % TILE_COLUMNS)).numpy()


def multiply_quantized(x: Tensor, weight: QuantizedMatrix, padded_bias: np.ndarray) -> Tensor:
    left = quantize_matrix(x, TILE_ROWS)
    out = torch.empty(left.scales.shape[1], len(padded_bias), dtype=torch.float32)
    _multiply_matrices(
        left.values, *left.strides, left.scales, weight.values, weight.scales, padded_bias, out.numpy()
    )
    return out[: left.row_count, : weight.row_count]


def get_block_shape(column_count: int) -> tuple[int, int]:
    """Return the number of blocks that a row is split into, and the pairs of columns in each."""
    block_count = ceil_div(column_count, MAX_BLOCK_COLUMNS)
    return block_count, ceil_div(column_count, 2 * block_count)


def quantize_weight(matrix: StoredMatrix) -> QuantizedMatrix:
    """Quantize a right operand in any floating-point dtype and layout."""
    matrix = normalize_parts(matrix)
    result = _allocate_matrix(matrix.row_count, matrix.column_count, TILE_COLUMNS, is_interleaved=True)
    pack_weight(locate_rows(matrix), result.values, result.scales, get_num_threads())
    return result


def quantize_matrix(matrix: Tensor, tile_size: int) -> QuantizedMatrix:
    """Quantize an fp32 right operand (`tile_size` is `TILE_COLUMNS`) or left operand (`TILE_ROWS`).

    A right operand is always interleaved. A left operand is interleaved if its strides make that cheaper.
    """
    matrix = matrix.detach()
    is_transposed = matrix.stride(1) != 1 and matrix.stride(0) == 1
    if tile_size == TILE_COLUMNS and not is_transposed:
        return quantize_weight(StoredMatrix([matrix]))
    result = _allocate_matrix(len(matrix), matrix.shape[1], tile_size, is_interleaved=is_transposed)
    source = matrix.T if is_transposed else matrix
    source = source if source.stride(1) == 1 else source.clone(memory_format=torch.contiguous_format)
    # With a flat array and a stride, non-contiguous rows need no copy and the loops are still vectorized.
    flat = source.as_strided([(len(source) - 1) * source.stride(0) + source.shape[1]], [1]).numpy()
    quantize = _quantize_column_major if is_transposed else _quantize_row_major
    quantize(flat, source.stride(0), *matrix.shape, result.values, result.scales)
    return result


def _allocate_matrix(
    row_count: int, column_count: int, tile_size: int, *, is_interleaved: bool
) -> QuantizedMatrix:
    block_count, pair_count = get_block_shape(column_count)
    tile_count = ceil_div(row_count, tile_size)
    tile_shape = (pair_count, tile_size) if is_interleaved else (tile_size, pair_count)
    values = torch.empty((block_count, tile_count, *tile_shape), dtype=torch.int32).numpy()
    scales = np.zeros((block_count, tile_count * tile_size), np.float32)
    return QuantizedMatrix(values, scales, row_count, is_interleaved)


@njit(parallel=True, cache=True)
def _quantize_row_major(
    matrix: np.ndarray, stride: int, row_count: int, column_count: int, values: np.ndarray, scales: np.ndarray
) -> None:
    """Fill `values` and `scales` from the flat `matrix`, whose rows are `stride` elements apart."""
    block_count, tile_count, tile_size, pair_count = values.shape
    for tile in prange(tile_count):
        for block in range(block_count):
            start = min(2 * pair_count * block, column_count)
            stop = min(2 * pair_count * (block + 1), column_count)
            for row_in_tile in range(min(tile_size, row_count - tile * tile_size)):
                row = tile * tile_size + row_in_tile
                source = matrix[row * stride + start : row * stride + stop]
                scales[block, row] = quantize_row(source, values[block, tile, row_in_tile].view(np.int16))


@njit(parallel=True, **QUANTIZE_JIT_OPTIONS)
def _quantize_column_major(
    matrix: np.ndarray, stride: int, row_count: int, column_count: int, values: np.ndarray, scales: np.ndarray
) -> None:
    """Fill interleaved `values` and `scales` from `matrix`, whose columns are `stride` elements apart."""
    block_count, _, pair_count, tile_size = values.shape
    strip_count = -(-row_count // _STRIP_ROWS)
    for task in prange(block_count * strip_count):
        block, strip = divmod(int(np.int64(task)), strip_count)
        first_row, stop_column = strip * _STRIP_ROWS, min(2 * pair_count * (block + 1), column_count)
        strip_row_count = min(_STRIP_ROWS, row_count - first_row)
        square_sums = np.full(strip_row_count, EPSILON)
        for column in range(2 * pair_count * block, stop_column):
            source = matrix[column * stride + first_row :]
            for row in range(strip_row_count):
                square_sums[row] += source[row] * source[row]
        strip_scales = scales[block, first_row:]
        factors = np.empty(strip_row_count, np.float32)
        for row in range(strip_row_count):
            strip_scales[row] = np.sqrt(square_sums[row]) / np.float32(ROW_NORM)
            factors[row] = np.float32(1) / strip_scales[row]
        packed_pairs = np.zeros(_STRIP_ROWS, np.int32)
        zeros = np.zeros(strip_row_count, np.float32)
        strip_tiles = values[block, first_row // tile_size :]
        for pair in range(pair_count):
            column = 2 * (pair_count * block + pair)
            low_column = matrix[column * stride + first_row :] if column < stop_column else zeros
            high_column = matrix[(column + 1) * stride + first_row :] if column + 1 < stop_column else zeros
            for row in range(strip_row_count):
                low, high = np.rint(low_column[row] * factors[row]), np.rint(high_column[row] * factors[row])
                packed_pairs[row] = (np.int32(low) & 0xFFFF) | (np.int32(high) << 16)
            for tile in range(-(-strip_row_count // tile_size)):
                if tile_size == TILE_ROWS:  # a loop with a constant count is unrolled
                    for row in range(TILE_ROWS):
                        strip_tiles[tile, pair, row] = packed_pairs[tile * TILE_ROWS + row]
                else:
                    for row in range(TILE_COLUMNS):
                        strip_tiles[tile, pair, row] = packed_pairs[tile * TILE_COLUMNS + row]


@njit(parallel=True, cache=True)
def _multiply_matrices(
    x: np.ndarray,
    x_row_stride: int,
    x_pair_stride: int,
    x_scales: np.ndarray,
    weight: np.ndarray,
    weight_scales: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write `x @ weight.T + bias` to `out`. The first block adds to `bias`, and later blocks to `out`."""
    block_count, column_tile_count, pair_count, _ = weight.shape
    row_count, column_count = out.shape
    row_tile_count = row_count // TILE_ROWS
    panel_count = -(-row_tile_count // PANEL_TILES)
    for block in range(block_count):
        for task in prange(panel_count * column_tile_count):
            panel, column_tile = divmod(np.int64(task), column_tile_count)
            column = column_tile * TILE_COLUMNS
            for row_tile in range(
                panel * row_tile_count // panel_count, (panel + 1) * row_tile_count // panel_count
            ):
                row = row_tile * TILE_ROWS
                target = get_address(out, row * column_count + column)
                multiply_tile(
                    get_address(x, (block * row_count + row) * pair_count),
                    x_row_stride,
                    x_pair_stride,
                    get_address(x_scales, block * row_count + row),
                    get_address(weight, (block * column_count + column) * pair_count),
                    get_address(weight_scales, block * column_count + column),
                    pair_count,
                    target if block else get_address(bias, column),
                    column_count if block else 0,
                    target,
                    column_count,
                )
