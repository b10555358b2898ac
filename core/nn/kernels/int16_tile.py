"""The innermost loop of the int16 matrix multiplication, in LLVM IR."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .llvm import INT32, INT64, VectorMemory

TILE_ROWS, TILE_COLUMNS = 6, 16  # 12 accumulators, in the 16 vector registers of AVX2


@intrinsic
def multiply_tile(
    _typing: Any,
    x: Any,
    x_row_stride: Any,
    x_pair_stride: Any,
    x_scales: Any,
    weight: Any,
    weight_scales: Any,
    pair_count: Any,
    addend: Any,
    addend_stride: Any,
    out: Any,
    out_stride: Any,
) -> Any:
    """Compute `out = addend + scales * (x @ weight)` for one tile. Arrays are passed as addresses.

    LLVM does not find this register blocking by itself.
    """
    return types.void(*[types.int64] * 11), _generate_tile


def _generate_tile(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
    x, x_row_stride, x_pair_stride, x_scales, weight, weight_scales, pair_count, *output_arguments = arguments
    addend, addend_stride, out, out_stride = output_arguments
    memory = VectorMemory(builder)  # a pair of int16 counts as one element
    int32x8, int16x16 = ir.VectorType(INT32, 8), ir.VectorType(ir.IntType(16), 16)
    float32x8 = ir.VectorType(ir.FloatType(), 8)
    multiply_pairs = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(int32x8, [int16x16, int16x16]), "llvm.x86.avx2.pmadd.wd"
    )

    rows = [INT64(row) for row in range(TILE_ROWS)]
    columns = [INT64(column) for column in range(0, TILE_COLUMNS, 8)]
    accumulators = [[cgutils.alloca_once_value(builder, int32x8([0] * 8)) for _ in columns] for _ in rows]
    with cgutils.for_range(builder, pair_count) as loop:
        pair_offset = builder.mul(loop.index, INT64(TILE_COLUMNS))
        weight_vectors = [memory.load(int16x16, weight, pair_offset, column) for column in columns]
        for row, row_accumulators in zip(rows, accumulators, strict=True):
            offsets = builder.mul(row, x_row_stride), builder.mul(loop.index, x_pair_stride)
            pair = builder.bitcast(memory.broadcast(int32x8, x, *offsets), int16x16)
            for weight_vector, accumulator in zip(weight_vectors, row_accumulators, strict=True):
                products = builder.call(multiply_pairs, [pair, weight_vector])
                builder.store(builder.add(builder.load(accumulator), products), accumulator)
    for row, row_accumulators in zip(rows, accumulators, strict=True):
        for column, accumulator in zip(columns, row_accumulators, strict=True):
            scale = builder.fmul(
                memory.broadcast(float32x8, x_scales, row), memory.load(float32x8, weight_scales, column)
            )
            product = builder.fmul(builder.sitofp(builder.load(accumulator), float32x8), scale)
            result = builder.fadd(
                product, memory.load(float32x8, addend, builder.mul(row, addend_stride), column)
            )
            memory.store(result, out, builder.mul(row, out_stride), column)
