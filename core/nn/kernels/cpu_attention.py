"""Inference attention for CPUs with AVX-512: one call per packed batch, bf16 in and out, fp32 inside.

torch's kernel uses MKL, which does not use AVX-512 on AMD, and needs one call per sequence length. Here,
scores are stored as [keys, 16 queries], so that the softmax needs no horizontal vector reduction.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from .llvm import (
    EXP2_COEFFICIENTS,
    INT32,
    INT64,
    ROUNDING_CONSTANT,
    VectorMemory,
    get_address,
    sync_thread_count,
)

LANES = 16
_TILE_ROWS = 8
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT_VECTOR = ir.VectorType(INT32, LANES)


def attend_packed(qkv: Tensor, offsets: Tensor) -> Tensor:
    """Map `qkv` [tokens, 3, heads, head_size] to [tokens, heads * head_size].

    `offsets` are those of `PackedBatch`. The head size must be a multiple of `LANES`.
    """
    sync_thread_count()
    contexts = qkv.new_empty(len(qkv), *qkv.shape[2:])
    raw_bits = [tensor.view(torch.uint16).numpy() for tensor in (qkv.contiguous(), contexts)]
    _attend_parallel(*raw_bits, offsets.numpy(), int(offsets.diff().max()), numba.get_num_threads())
    return contexts.flatten(1)


@intrinsic
def _bf16_to_float(_typing: Any, _bits: Any) -> Any:
    def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.shl(builder.zext(arguments[0], INT32), INT32(16)), ir.FloatType())

    return types.float32(types.uint16), codegen


@intrinsic
def _float_to_bf16(_typing: Any, _value: Any) -> Any:
    """Round to the nearest bf16, with ties to even."""

    def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        raw_bits = builder.bitcast(arguments[0], INT32)
        rounding_bias = builder.add(builder.and_(builder.lshr(raw_bits, INT32(16)), INT32(1)), INT32(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(raw_bits, rounding_bias), INT32(16)), ir.IntType(16))

    return types.uint16(types.float32), codegen


def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"])


@intrinsic
def _multiply_tile(
    _typing: Any,
    a: Any,
    a_row_stride: Any,
    a_inner_stride: Any,
    b: Any,
    b_row_stride: Any,
    inner_size: Any,
    out: Any,
    out_row_stride: Any,
) -> Any:
    """Compute out [8, 16] = a [8, inner_size] @ b [inner_size, 16]. Arrays are passed as addresses."""

    def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        a, a_row_stride, a_inner_stride, b, b_row_stride, inner_size, out, out_row_stride = arguments
        memory = VectorMemory(builder)
        accumulators = [cgutils.alloca_once_value(builder, _FLOAT_VECTOR(0.0)) for _ in range(_TILE_ROWS)]
        with cgutils.for_range(builder, inner_size) as loop:
            right = memory.load(_FLOAT_VECTOR, b, builder.mul(loop.index, b_row_stride))
            for row, accumulator in enumerate(accumulators):
                left = memory.broadcast(
                    _FLOAT_VECTOR,
                    a,
                    builder.mul(INT64(row), a_row_stride),
                    builder.mul(loop.index, a_inner_stride),
                )
                builder.store(multiply_add(builder, left, right, builder.load(accumulator)), accumulator)
        for row, accumulator in enumerate(accumulators):
            memory.store(builder.load(accumulator), out, builder.mul(INT64(row), out_row_stride))

    return types.void(*[types.int64] * 8), codegen


@intrinsic
def exponentiate_scores(_typing: Any, scores: Any, key_count: Any, column_sums: Any) -> Any:
    """Replace `scores` [key_count, 16] with 2 ** (score - column maximum), and write `column_sums` [16].

    NaN is preserved.
    """

    def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        scores, key_count, column_sums = arguments
        memory = VectorMemory(builder)

        def select_max(left: Any, right: Any) -> Any:
            return builder.select(builder.fcmp_ordered("<", left, right), right, left)

        column_max = cgutils.alloca_once_value(builder, _FLOAT_VECTOR(-math.inf))
        column_sum = cgutils.alloca_once_value(builder, _FLOAT_VECTOR(0.0))
        with cgutils.for_range(builder, key_count) as loop:
            score = memory.load(_FLOAT_VECTOR, scores, builder.mul(loop.index, INT64(LANES)))
            builder.store(select_max(builder.load(column_max), score), column_max)
        with cgutils.for_range(builder, key_count) as loop:
            offset = builder.mul(loop.index, INT64(LANES))
            x = builder.fsub(memory.load(_FLOAT_VECTOR, scores, offset), builder.load(column_max))
            x = select_max(x, _FLOAT_VECTOR(-64.0))  # avoids denormal products, which are slow
            rounded = builder.fadd(x, _FLOAT_VECTOR(ROUNDING_CONSTANT))
            fraction = builder.fsub(x, builder.fsub(rounded, _FLOAT_VECTOR(ROUNDING_CONSTANT)))
            power = _FLOAT_VECTOR(EXP2_COEFFICIENTS[-1])
            for coefficient in EXP2_COEFFICIENTS[-2::-1]:
                power = multiply_add(builder, power, fraction, _FLOAT_VECTOR(coefficient))
            exponent = builder.shl(
                builder.add(builder.bitcast(rounded, _INT_VECTOR), _INT_VECTOR(127)), _INT_VECTOR(23)
            )
            power = builder.fmul(power, builder.bitcast(exponent, _FLOAT_VECTOR))
            memory.store(power, scores, offset)
            builder.store(builder.fadd(builder.load(column_sum), power), column_sum)
        memory.store(builder.load(column_sum), column_sums)

    return types.void(*[types.int64] * 3), codegen


@njit(parallel=True, cache=True, error_model="numpy")
def _attend_parallel(
    qkv: np.ndarray, contexts: np.ndarray, offsets: np.ndarray, max_length: int, thread_count: int
) -> None:
    head_count = qkv.shape[2]
    task_count = head_count * (len(offsets) - 1)
    for thread in prange(thread_count):
        _attend_in_thread(qkv, contexts, offsets, max_length, task_count, thread, thread_count)


@njit(cache=True, error_model="numpy")
def _attend_in_thread(
    qkv: np.ndarray,
    contexts: np.ndarray,
    offsets: np.ndarray,
    max_length: int,
    task_count: int,
    thread: int,
    thread_count: int,
) -> None:
    """Run every `thread_count`-th task, starting from `thread`. A task is one head of one sequence.

    Buffer rows that pad a tile hold stale values, and their results are not used.
    """
    head_count, head_size = qkv.shape[2:]
    keys = np.zeros((max_length + _TILE_ROWS, head_size), np.float32)
    values = np.zeros((max_length, head_size), np.float32)
    queries = np.zeros((head_size, LANES), np.float32)
    scores = np.zeros((max_length + _TILE_ROWS, LANES), np.float32)
    score_sums = np.zeros(LANES, np.float32)
    weighted_values = np.zeros((LANES, head_size), np.float32)
    scale = np.float32(math.log2(math.e) / math.sqrt(head_size))
    for task in range(np.int64(thread), task_count, thread_count):
        sequence, head = divmod(task, head_count)
        start, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        for row in range(length):
            key, value = qkv[start + row, 1, head], qkv[start + row, 2, head]
            for column in range(head_size):
                keys[row, column] = _bf16_to_float(key[column])
            for column in range(head_size):
                values[row, column] = _bf16_to_float(value[column])
        for first_query in range(0, length, LANES):
            query_count = min(LANES, length - first_query)
            for row in range(query_count):
                query = qkv[start + first_query + row, 0, head]
                for column in range(head_size):
                    queries[column, row] = _bf16_to_float(query[column]) * scale
            for row in range(0, length, _TILE_ROWS):
                left, out = get_address(keys, row * head_size), get_address(scores, row * LANES)
                _multiply_tile(left, head_size, 1, get_address(queries, 0), LANES, head_size, out, LANES)
            exponentiate_scores(get_address(scores, 0), length, get_address(score_sums, 0))
            for row in range(0, query_count, _TILE_ROWS):
                for column in range(0, head_size, LANES):
                    right = get_address(values, column)
                    out = get_address(weighted_values, row * head_size + column)
                    _multiply_tile(
                        get_address(scores, row), 1, LANES, right, head_size, length, out, head_size
                    )
            for row in range(query_count):
                context = contexts[start + first_query + row, head]
                normalizer = np.float32(1) / score_sums[row]
                for column in range(head_size):
                    context[column] = _float_to_bf16(weighted_values[row, column] * normalizer)
