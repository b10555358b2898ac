"""Helpers of the CPU kernels: addresses and vector loads in LLVM IR, and the thread count."""

import math
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

INT32, INT64 = ir.IntType(32), ir.IntType(64)
# The Taylor series of 2**x around 0.
EXP2_COEFFICIENTS = [math.log(2) ** degree / math.factorial(degree) for degree in range(7)]
ROUNDING_CONSTANT = 1.5 * 2**23  # adding it leaves the nearest integer in a float's lowest bits


def sync_thread_count() -> None:
    """Give numba as many threads as torch has."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    # When numba first starts, it resets OpenMP's thread count, which is also torch's.
    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)


@intrinsic
def get_address(_typing: Any, array: Any, _offset: Any) -> Any:
    """Return the address of the element at a flat offset into a contiguous array."""

    def codegen(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.ptrtoint(builder.gep(data, [arguments[1]]), INT64)

    return types.int64(array, types.int64), codegen


class VectorMemory:
    """Emits loads and stores at an address plus offsets, which count 4-byte elements."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def load(self, value_type: Any, address: Any, *offsets: Any) -> Any:
        return self._builder.load(self._get_pointer(value_type, address, offsets), align=4)

    def broadcast(self, value_type: Any, address: Any, *offsets: Any) -> Any:
        """Load one element into every lane of a vector."""
        scalar = self.load(value_type.element, address, *offsets)
        undefined = value_type(ir.Undefined)
        vector = self._builder.insert_element(undefined, scalar, INT32(0))
        lane_indices = ir.VectorType(INT32, value_type.count)([0] * value_type.count)
        return self._builder.shuffle_vector(vector, undefined, lane_indices)

    def store(self, value: Any, address: Any, *offsets: Any) -> None:
        self._builder.store(value, self._get_pointer(value.type, address, offsets), align=4)

    def _get_pointer(self, value_type: Any, address: Any, offsets: tuple[Any, ...]) -> Any:
        pointer = self._builder.inttoptr(address, INT32.as_pointer())
        for offset in offsets:
            pointer = self._builder.gep(pointer, [offset])
        return self._builder.bitcast(pointer, value_type.as_pointer())
