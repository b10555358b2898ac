"""Quantizes a weight in fp32, bf16 or fp16 into the interleaved tiles of the int16 matrix multiplication.

Values are widened to fp32 first, so the result does not depend on the stored dtype or layout.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic

from ..stored_matrix import StoredMatrix
from .int16_tile import TILE_COLUMNS
from .llvm import INT32, INT64, VectorMemory, get_address

ROW_NORM = 32_700.0  # under 2**15, so every element fits int16 and every sum fits int32
MAX_BLOCK_COLUMNS = 768  # columns that share a scale; a tile's weights then fit a 32 KB L1 cache
EPSILON = np.float32(1e-36)  # avoids a norm of 0; near fp32's limit, since gradients are small
# These flags let sums be vectorized but preserve NaN and infinity, which reach the output through the scale.
QUANTIZE_JIT_OPTIONS = {"cache": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}

_FP32, _BF16, _FP16 = range(3)
_FORMATS = {torch.float32: _FP32, torch.bfloat16: _BF16, torch.float16: _FP16}
_LANE_COUNT = 8
_SCRATCH_PADDING = 16  # elements; without it, the rows of a tile would map to the same cache sets


class WeightRows(NamedTuple):
    """The location of a matrix's values. Its tensors must outlive every use of `addresses`."""

    addresses: np.ndarray  # [rows], of each row's first element
    column_stride: int  # in elements
    column_count: int
    number_format: int
    element_size: int  # in bytes


def normalize_parts(matrix: StoredMatrix) -> StoredMatrix:
    """Return `matrix` with parts on the CPU that share a supported dtype and a column stride."""
    parts = [part.cpu() for part in matrix.load_parts().parts]
    if len({(part.dtype, part.stride(1)) for part in parts}) > 1 or parts[0].dtype not in _FORMATS:
        parts = [part.float().contiguous() for part in parts]
    return StoredMatrix(parts, matrix.row_indices)


def locate_rows(matrix: StoredMatrix) -> WeightRows:
    """Return the location of a result of `normalize_parts`."""
    addresses = np.concatenate(
        [part.data_ptr() + np.arange(len(part)) * (part.stride(0) * part.itemsize) for part in matrix.parts]
    )
    if matrix.row_indices is not None:
        addresses = addresses[matrix.row_indices.numpy()]
    first_part = matrix.parts[0]
    return WeightRows(
        addresses, first_part.stride(1), matrix.column_count, _FORMATS[first_part.dtype], first_part.itemsize
    )


def _define_widening_copy(lane_count: int) -> Any:
    """Return an intrinsic that converts `lane_count` consecutive values at an address to fp32 at another."""

    def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        source, number_format, target = arguments
        fp32, fp16, int16, int32 = (
            ir.VectorType(element_type, lane_count)
            for element_type in (ir.FloatType(), ir.HalfType(), ir.IntType(16), INT32)
        )
        store = VectorMemory(builder).store

        def load(vector_type: Any) -> Any:
            return builder.load(builder.inttoptr(source, vector_type.as_pointer()), align=1)

        with builder.if_then(builder.icmp_signed("==", number_format, INT64(_FP32))):
            store(load(fp32), target)
        with builder.if_then(builder.icmp_signed("==", number_format, INT64(_FP16))):
            store(builder.fpext(load(fp16), fp32), target)
        with builder.if_then(builder.icmp_signed("==", number_format, INT64(_BF16))):
            store(builder.shl(builder.zext(load(int16), int32), int32([16] * lane_count)), target)

    @intrinsic
    def copy_values(_typing: Any, _source: Any, _number_format: Any, _target: Any) -> Any:
        return types.void(*[types.int64] * 3), codegen

    return copy_values


_widen_value = _define_widening_copy(1)
_widen_vector = _define_widening_copy(TILE_COLUMNS)


@intrinsic
def _transpose_square(
    _typing: Any, _source: Any, _source_stride: Any, _target: Any, _target_stride: Any
) -> Any:
    """Transpose 8 x 8 values of 32 bits, between two addresses. LLVM would use scalar moves."""

    def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        source, source_stride, target, target_stride = arguments
        memory, int32x8 = VectorMemory(builder), ir.VectorType(INT32, _LANE_COUNT)
        rows = [memory.load(int32x8, source, builder.mul(INT64(row), source_stride)) for row in range(8)]
        # Each round exchanges lanes between rows `distance` apart, with one AVX2 instruction per result.
        for distance, low_lanes, lane_offset in [
            (2, [0, 8, 1, 9, 4, 12, 5, 13], 2),
            (1, [0, 8, 1, 9, 4, 12, 5, 13], 2),
            (4, [0, 1, 2, 3, 8, 9, 10, 11], 4),
        ]:
            masks = int32x8(low_lanes), int32x8([lane + lane_offset for lane in low_lanes])
            for row in (row for row in range(8) if not row & distance):
                first, second = rows[row], rows[row + distance]
                rows[row], rows[row + distance] = (builder.shuffle_vector(first, second, m) for m in masks)
        for index, row in enumerate(rows):
            memory.store(row, target, builder.mul(INT64(index), target_stride))

    return types.void(*[types.int64] * 4), codegen


@njit(**QUANTIZE_JIT_OPTIONS)
def quantize_row(source: np.ndarray, target: np.ndarray) -> Any:
    """Write fp32 `source` to int16 `target`, padded with zeros, and return the scale."""
    square_sum = EPSILON
    for column in range(len(source)):
        square_sum += source[column] * source[column]
    scale = np.sqrt(square_sum) / np.float32(ROW_NORM)
    factor = np.float32(1) / scale
    for column in range(len(source)):
        target[column] = np.int32(np.rint(source[column] * factor))
    for column in range(len(source), len(target)):
        target[column] = 0
    return scale


@njit(cache=True)
def _widen_row(rows: WeightRows, address: int, start: int, target: np.ndarray) -> None:
    """Fill `target` from column `start` of the contiguous row at `address`."""
    vector_length = len(target) & -TILE_COLUMNS
    source = address + start * rows.element_size
    for column in range(0, vector_length, TILE_COLUMNS):
        _widen_vector(source + column * rows.element_size, rows.number_format, get_address(target, column))
    for column in range(vector_length, len(target)):
        _widen_value(source + column * rows.element_size, rows.number_format, get_address(target, column))


@njit(cache=True)
def _widen_strided_rows(
    rows: WeightRows, addresses: np.ndarray, start: int, columns: np.ndarray, target: np.ndarray
) -> None:
    """Fill `target` from column `start` of the rows at `addresses`, through `columns` [columns, rows]."""
    is_vector = len(addresses) == TILE_COLUMNS
    for row in range(1, len(addresses)):
        is_vector &= addresses[row] - addresses[row - 1] == rows.element_size
    for column in range(len(columns)):
        offset = (start + column) * rows.column_stride * rows.element_size
        index = column * TILE_COLUMNS
        if is_vector:
            _widen_vector(addresses[0] + offset, rows.number_format, get_address(columns, index))
        else:
            for row in range(len(addresses)):
                _widen_value(addresses[row] + offset, rows.number_format, get_address(columns, index + row))
    _transpose_matrix(columns, target)


@njit(cache=True)
def pack_tiles(
    rows: WeightRows, first_tile: int, stop_tile: int, values: np.ndarray, scales: np.ndarray, offset: int
) -> None:
    """Quantize tiles `first_tile` to `stop_tile` of `rows` into those from `offset` on of the outputs.

    `values` is [blocks, tiles, pairs, `TILE_COLUMNS`], and `scales` is [blocks, tiles * `TILE_COLUMNS`].
    """
    block_count, _, pair_count, _ = values.shape
    is_strided = rows.column_stride != 1
    widened = np.empty((TILE_COLUMNS, 2 * pair_count + _SCRATCH_PADDING), np.float32)
    columns = np.empty((2 * pair_count, TILE_COLUMNS), np.float32)
    quantized = np.empty((block_count, TILE_COLUMNS, 2 * pair_count), np.int16)
    for tile in range(first_tile, stop_tile):
        addresses = rows.addresses[tile * TILE_COLUMNS : (tile + 1) * TILE_COLUMNS]
        target_tile = offset + tile - first_tile
        tile_scales = scales[:, target_tile * TILE_COLUMNS : (target_tile + 1) * TILE_COLUMNS]
        tile_scales[:, len(addresses) :] = 0
        quantized[:, len(addresses) :] = 0
        for task in range(block_count * len(addresses)):
            # Both orders read memory sequentially: along a row, or across the rows of a transposed view.
            if is_strided:
                block, row = divmod(task, len(addresses))
            else:
                row, block = divmod(task, block_count)
            start = min(2 * pair_count * block, rows.column_count)
            length = min(2 * pair_count, rows.column_count - start)
            source = widened[row if is_strided else 0, :length]
            if not is_strided:
                _widen_row(rows, addresses[row], start, source)
            elif row == 0:
                _widen_strided_rows(rows, addresses, start, columns[:length], widened)
            tile_scales[block, row] = quantize_row(source, quantized[block, row])
        for block in range(block_count):
            _transpose_matrix(quantized[block].view(np.int32), values[block, target_tile])


@njit(cache=True)
def _transpose_matrix(source: np.ndarray, target: np.ndarray) -> None:
    """Write the transpose of `source` to the first columns of `target`. Both are contiguous and 32-bit."""
    row_count, column_count = source.shape
    target_stride = target.shape[1]
    vector_rows, vector_columns = row_count & -_LANE_COUNT, column_count & -_LANE_COUNT
    for row in range(0, vector_rows, _LANE_COUNT):
        for column in range(0, vector_columns, _LANE_COUNT):
            source_address = get_address(source, row * column_count + column)
            target_address = get_address(target, column * target_stride + row)
            _transpose_square(source_address, column_count, target_address, target_stride)
    for row in range(row_count):
        for column in range(vector_columns if row < vector_rows else 0, column_count):
            target[column, row] = source[row, column]


@njit(parallel=True, cache=True)
def pack_weight(rows: WeightRows, values: np.ndarray, scales: np.ndarray, thread_count: int) -> None:
    """Quantize every tile of `rows`."""
    addresses, column_stride, column_count, number_format, element_size = rows
    tile_count = values.shape[1]
    for thread in prange(thread_count):
        first_tile = np.int64(thread) * tile_count // thread_count
        stop_tile = (np.int64(thread) + 1) * tile_count // thread_count
        thread_rows = WeightRows(addresses, column_stride, column_count, number_format, element_size)
        pack_tiles(thread_rows, first_tile, stop_tile, values, scales, first_tile)
