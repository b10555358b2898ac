"""The numba loops over a shard's tokens. Counts are 64-bit integers, so their sums do not depend on order.

A shard covers `tokens[start:stop]`; the rest of `tokens` is context on both sides. `document_offsets` are
the boundaries of the documents that overlap the shard, relative to `tokens[0]`. Indices are cast to `uint64`
so that numba omits its check for negative ones.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

_PREFETCH_DISTANCE = 4  # occurrences, each of which is a random memory access
_CACHE_LINE_BYTES = 64


@njit(cache=True, nogil=True)
def count_marginals(
    tokens: np.ndarray,
    start: int,
    stop: int,
    document_offsets: np.ndarray,
    window: int,
    counts: np.ndarray,
    marginals: np.ndarray,
) -> None:
    """Add each token's occurrences to `counts`, and their number of neighbors to `marginals`.

    That number is the token's row sum in the co-occurrence matrix.
    """
    for document in range(len(document_offsets) - 1):
        document_start, document_stop = document_offsets[document], document_offsets[document + 1]
        for position in range(max(document_start, start), min(document_stop, stop)):
            token = tokens[np.uint64(position)]
            counts[token] += 1
            marginals[token] += min(window, position - document_start) + min(
                window, document_stop - 1 - position
            )


@njit(cache=True, nogil=True)
def index_occurrences(
    tokens: np.ndarray,
    start: int,
    stop: int,
    document_offsets: np.ndarray,
    id_to_column: np.ndarray,
    column_to_slot: np.ndarray,
    slot_offsets: np.ndarray,
    occurrences: np.ndarray,
) -> None:
    """Convert `tokens` from ids to columns in place, and counting-sort the occurrences of those with a slot.

    Slot s gets `occurrences[slot_offsets[s] : slot_offsets[s + 1]]`, each packed as `document << 32 |
    position`. `slot_offsets` must start as zeros, and have two more elements than there are slots.
    """
    for position in range(len(tokens)):
        column = tokens[position] = id_to_column[tokens[position]]
        if column_to_slot[column] >= 0 and start <= position < stop:
            slot_offsets[column_to_slot[column] + 2] += 1
    for slot in range(2, len(slot_offsets)):
        slot_offsets[slot] += slot_offsets[slot - 1]
    for document in range(len(document_offsets) - 1):
        for position in range(
            max(document_offsets[document], start), min(document_offsets[document + 1], stop)
        ):
            slot = column_to_slot[tokens[np.uint64(position)]]
            if slot >= 0:
                occurrences[slot_offsets[slot + 1]] = document << 32 | position
                slot_offsets[slot + 1] += 1


@njit(cache=True, nogil=True)
def count_cooccurrences(
    tokens: np.ndarray,
    document_offsets: np.ndarray,
    occurrences: np.ndarray,
    window: int,
    segment: int,
    row: np.ndarray,
) -> None:
    """Add to `row` [2, columns] the tokens in the windows and segments of one token's `occurrences`."""
    window_counts, segment_counts = row[0], row[1]
    repeat_count = 0  # a segment is read once, however often the token occurs in it
    for index in range(len(occurrences)):
        if index + _PREFETCH_DISTANCE < len(occurrences):
            upcoming = occurrences[index + _PREFETCH_DISTANCE]
            prefetch_start = upcoming & 0xFFFFFFFF
            prefetch_start -= (prefetch_start - document_offsets[upcoming >> 32]) % segment
            for offset in range(0, min(segment, 128) + 1, _CACHE_LINE_BYTES // tokens.itemsize):
                _prefetch(tokens, prefetch_start + offset)
        document, position = occurrences[index] >> 32, occurrences[index] & 0xFFFFFFFF
        document_start, document_stop = document_offsets[document], document_offsets[document + 1]
        for neighbor in range(
            max(document_start, position - window), min(document_stop, position + window + 1)
        ):
            window_counts[tokens[np.uint64(neighbor)]] += 1
        segment_start = position - (position - document_start) % segment
        segment_stop = min(document_stop, segment_start + segment)
        repeat_count += 1
        if index + 1 == len(occurrences) or occurrences[index + 1] & 0xFFFFFFFF >= segment_stop:
            for neighbor in range(segment_start, segment_stop):
                segment_counts[tokens[np.uint64(neighbor)]] += repeat_count
            repeat_count = 0
    if len(occurrences):  # an occurrence does not co-occur with itself
        column = tokens[occurrences[0] & 0xFFFFFFFF]
        window_counts[column] -= len(occurrences)
        segment_counts[column] -= len(occurrences)


@njit(cache=True, nogil=True)
def sum_pmi(row: np.ndarray, log_scale: float, log_marginals: np.ndarray) -> float:
    """Return the sum of a token's PMI with every other position of its segments.

    `log_scale` is ln(the matrix's total / the token's marginal).
    """
    total = 0.0
    for column in range(row.shape[1]):
        pair_count = row[0, column]
        if pair_count > 0:
            log_pair_count = np.log(pair_count) if pair_count > 1 else 0.0
            total += row[1, column] * (log_pair_count + log_scale - log_marginals[column])
    return total


@intrinsic
def _prefetch(_typing_context: Any, array: Any, _index: Any) -> Any:
    """Emit `llvm.prefetch` for `array[index]`. It is only a hint, so an index out of bounds is harmless."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        int32, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), pointer)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        read_access, max_locality, data_cache = int32(0), int32(3), int32(1)
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type),
            [address, read_access, max_locality, data_cache],
        )

    return types.void(array, types.int64), generate_code
