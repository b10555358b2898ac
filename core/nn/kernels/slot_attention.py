"""Attention in fp32 on a CPU, of blocks of 16 queries to any slots of a key-value cache, without a copy.

As in `cpu_attention`, scores are stored as [keys, 16 queries]. Keys and values enter the products one
broadcast element at a time, so their rows need not be adjacent.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import get_num_threads, njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from .cpu_attention import LANES, exponentiate_scores, multiply_add
from .elementwise import JIT_OPTIONS, compute_exp2
from .llvm import INT32, INT64, VectorMemory, get_address, sync_thread_count

_TILE_ROWS = 6  # 12 accumulators, in the 16 vector registers of AVX2
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_LOG2_E = math.log2(math.e)


def attend_slots(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    key_slots: np.ndarray,
    key_counts: np.ndarray,
    mask: Tensor,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    """Write the context of `query` [blocks * 16, heads, head_size] to `out`, which is contiguous.

    Args:
        keys, values: [key heads, slots, head_size], contiguous.
        key_slots: [blocks, keys], padded with valid slots to a multiple of 6 keys.
        key_counts: [blocks], without padding.
        mask: [blocks, keys, 16], additive.
        sinks: [heads], an extra logit in each softmax.
    """
    sync_thread_count()
    sink_logits = np.full(query.shape[1], -np.inf, np.float32) if sinks is None else sinks.detach().numpy()
    _attend_parallel(
        query.contiguous().numpy(),
        keys.numpy(),
        values.numpy(),
        (key_slots * keys.shape[2]).astype(np.int32),
        key_counts,
        mask.flatten(1).numpy(),
        np.float32(scale * _LOG2_E),
        np.float32((soft_cap or 0) * _LOG2_E),
        sink_logits * np.float32(_LOG2_E),
        out.numpy(),
        get_num_threads(),
    )


@intrinsic
def _multiply_tile(
    _typing: Any, a: Any, row_offsets: Any, inner_offsets: Any, inner_size: Any, b: Any, out: Any
) -> Any:
    """Compute out [6, 16] = A @ b [inner_size, 16], where A[i, j] is a[row_offsets[i] + inner_offsets[j]].

    Arrays are passed as addresses, and the offsets are int32.
    """

    def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        a, row_offsets, inner_offsets, inner_size, b, out = arguments
        memory = VectorMemory(builder)

        def load_offset(offsets: Any, index: Any) -> Any:
            return builder.sext(memory.load(INT32, offsets, index), INT64)

        rows = [load_offset(row_offsets, INT64(row)) for row in range(_TILE_ROWS)]
        accumulators = [cgutils.alloca_once_value(builder, _FLOAT_VECTOR(0.0)) for _ in rows]
        with cgutils.for_range(builder, inner_size) as loop:
            right = memory.load(_FLOAT_VECTOR, b, builder.mul(loop.index, INT64(LANES)))
            inner_offset = load_offset(inner_offsets, loop.index)
            for row, accumulator in zip(rows, accumulators, strict=True):
                left = memory.broadcast(_FLOAT_VECTOR, a, row, inner_offset)
                builder.store(multiply_add(builder, left, right, builder.load(accumulator)), accumulator)
        for row, accumulator in enumerate(accumulators):
            memory.store(builder.load(accumulator), out, INT64(row * LANES))

    return types.void(*[types.int64] * 6), codegen


@njit(parallel=True, **JIT_OPTIONS)
def _attend_parallel(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    key_offsets: np.ndarray,
    key_counts: np.ndarray,
    mask: np.ndarray,
    scale: np.float32,
    soft_cap: np.float32,
    sinks: np.ndarray,
    out: np.ndarray,
    thread_count: int,
) -> None:
    block_count, head_count = len(key_counts), query.shape[1]
    group_size = head_count // len(keys)
    for thread in prange(thread_count):
        # A thread keeps to one key head for as long as possible, so that a shared prefix stays in its cache.
        task_count = block_count * len(keys)
        for task in range(np.int64(thread), task_count, thread_count):
            key_head, block = divmod(task, block_count)
            rows = slice(block * LANES, (block + 1) * LANES)
            for head in range(key_head * group_size, (key_head + 1) * group_size):
                _attend_block(
                    query[rows],
                    keys[key_head],
                    values[key_head],
                    key_offsets[block],
                    key_counts[block],
                    mask[block],
                    scale,
                    soft_cap,
                    sinks[head],
                    head,
                    out[rows],
                )


@njit(**JIT_OPTIONS)
def _attend_block(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    key_offsets: np.ndarray,
    key_count: int,
    mask: np.ndarray,
    scale: np.float32,
    soft_cap: np.float32,
    sink: np.float32,
    head: int,
    out: np.ndarray,
) -> None:
    """Compute one head of one block. `scale`, `soft_cap` and `sink` are for logits in base 2."""
    head_size = query.shape[2]
    # The last tile of a head repeats its last column.
    columns = np.minimum(np.arange(head_size + _TILE_ROWS), head_size - 1).astype(np.int32)
    transposed = np.empty((head_size + _TILE_ROWS, LANES), np.float32)  # the queries, and then the contexts
    scores = np.empty((key_count + _TILE_ROWS) * LANES, np.float32)
    sums = np.empty(LANES, np.float32)
    for lane in range(LANES):
        for column in range(head_size):
            transposed[column, lane] = query[lane, head, column] * scale
    for key in range(0, key_count, _TILE_ROWS):
        left = get_address(keys, 0), get_address(key_offsets, key), get_address(columns, 0)
        _multiply_tile(*left, head_size, get_address(transposed, 0), get_address(scores, key * LANES))
    if soft_cap:
        factor = np.float32(2 * _LOG2_E) / soft_cap
        for index in range(key_count * LANES):
            power = compute_exp2(scores[index] * factor)
            scores[index] = soft_cap * (power - np.float32(1)) / (power + np.float32(1))
    for index in range(key_count * LANES):
        scores[index] += mask[index]
    scores[key_count * LANES :] = sink
    exponentiate_scores(get_address(scores, 0), key_count + 1, get_address(sums, 0))
    for column in range(0, head_size, _TILE_ROWS):
        left = get_address(values, 0), get_address(columns, column), get_address(key_offsets, 0)
        _multiply_tile(*left, key_count, get_address(scores, 0), get_address(transposed, column * LANES))
    for lane in range(LANES):
        normalizer = np.float32(1) / sums[lane]
        for column in range(head_size):
            out[lane, head, column] = transposed[column, lane] * normalizer
