"""GELU, gated SiLU and log-sum-exp for fp32 on a CPU, each in one vectorized loop.

torch's tanh GELU takes a fifth as long as GPT-2's int16 matrix multiplications. These kernels round
differently from torch's, by about 1e-7. NaN is preserved.
"""

import math

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from .llvm import EXP2_COEFFICIENTS, ROUNDING_CONSTANT, sync_thread_count

JIT_OPTIONS = {"cache": True, "fastmath": {"contract"}, "error_model": "numpy"}
_LOG2_E = np.float32(math.log2(math.e))
_MAX_EXPONENT = np.float32(64)  # avoids denormal results, which are slow
_ROUNDING_CONSTANT = np.float32(ROUNDING_CONSTANT)
_EXP2_COEFFICIENTS = tuple(map(np.float32, reversed(EXP2_COEFFICIENTS)))
_TANH_SCALE = np.float32(-2 * math.sqrt(2 / math.pi) * math.log2(math.e))
_TANH_CUBIC_COEFFICIENT = np.float32(0.044715)
_ONE = np.float32(1)


def apply_tanh_gelu(x: Tensor) -> Tensor:
    """Return `F.gelu(x, approximate="tanh")`. A contiguous `x` is overwritten."""
    sync_thread_count()
    x = x.contiguous()
    _apply_tanh_gelu(x.view(-1, x.shape[-1]).numpy())
    return x


def apply_gated_silu(gate: Tensor, value: Tensor) -> Tensor:
    """Return `F.silu(gate) * value`. A contiguous `gate` is overwritten."""
    sync_thread_count()
    gate = gate.contiguous()
    _apply_gated_silu(*(x.contiguous().view(-1, x.shape[-1]).numpy() for x in (gate, value)))
    return gate


def compute_log_sum_exp(x: Tensor) -> Tensor:
    """Return `x.logsumexp(1)` for `x` [rows, columns]. A contiguous `x` is overwritten."""
    sync_thread_count()
    maxima = x.amax(1)
    sums = torch.empty_like(maxima)
    _sum_exponentials(x.contiguous().numpy(), maxima.numpy(), sums.numpy())
    return sums.log_().add_(maxima)


@njit(**JIT_OPTIONS)
def compute_exp2(x: np.float32) -> np.float32:
    x = -_MAX_EXPONENT if x < -_MAX_EXPONENT else x
    x = _MAX_EXPONENT if x > _MAX_EXPONENT else x
    rounded = np.float32(x + _ROUNDING_CONSTANT)
    fraction = x - (rounded - _ROUNDING_CONSTANT)
    power = np.float32(0)
    for coefficient in _EXP2_COEFFICIENTS:
        power = power * fraction + coefficient
    return power * np.int32((rounded.view(np.int32) + 127) << 23).view(np.float32)


@njit(parallel=True, **JIT_OPTIONS)
def _apply_tanh_gelu(matrix: np.ndarray) -> None:
    for row in prange(len(matrix)):
        values = matrix[row]
        for column in range(len(values)):
            x = values[column]
            exponent = _TANH_SCALE * x * (_ONE + _TANH_CUBIC_COEFFICIENT * x * x)
            values[column] = x / (_ONE + compute_exp2(exponent))


@njit(parallel=True, **JIT_OPTIONS)
def _apply_gated_silu(gate_matrix: np.ndarray, value_matrix: np.ndarray) -> None:
    for row in prange(len(gate_matrix)):
        gates, values = gate_matrix[row], value_matrix[row]
        for column in range(len(gates)):
            gates[column] = gates[column] * values[column] / (_ONE + compute_exp2(-_LOG2_E * gates[column]))


@njit(parallel=True, **JIT_OPTIONS)
def _sum_exponentials(matrix: np.ndarray, maxima: np.ndarray, sums: np.ndarray) -> None:
    for row in prange(len(matrix)):
        values, maximum = matrix[row], maxima[row]
        for column in range(len(values)):
            values[column] = compute_exp2((values[column] - maximum) * _LOG2_E)
        sums[row] = _sum_values(values)


@njit(cache=True, fastmath={"reassoc"})  # apart from `compute_exp2`, whose rounding this flag would remove
def _sum_values(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index]
    return total
