"""A frozen linear layer and its activation, on the hardware's fastest matrix multiplication."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ..models.precision import Precision, has_cpu_feature
from .lazy_weight import LazyWeight
from .stored_matrix import CopyBudget, StoredMatrix
from .weight_chunks import convert_chunk, select_matmul_device, split_weight_rows

Layer = Callable[[Tensor], Tensor]

# transformers implements some of these classes as several operations; torch and oneDNN need only one.
_GELU_APPROXIMATIONS = {"GELUActivation": "none", "NewGELUActivation": "tanh", "GELUTanh": "tanh"}
_ONEDNN_ROW_COUNT_HINT = 1024  # the weight's layout is optimized for inputs of about this many rows


def get_matmul_dtype(precision: Precision) -> torch.dtype:
    """Return the dtype of a linear layer's input and output. The int16 kernel takes and returns fp32."""
    return torch.bfloat16 if precision == "bf16" else torch.float32


def get_gelu_approximation(activation: Layer | None) -> str | None:
    """Return the `approximate` argument of `F.gelu` that equals `activation`, or None if it is not GELU."""
    return _GELU_APPROXIMATIONS.get(type(activation).__name__)


def build_frozen_linear(
    matrix: StoredMatrix,
    bias: Tensor | None,
    activation: Layer | None,
    precision: Precision,
    budget: CopyBudget,
) -> Layer:
    """Return `activation(x @ matrix.T + bias)` as a function of x [rows, width], without gradients.

    `bias` must be fp32. The output has the dtype `get_matmul_dtype(precision)`. The converted matrix is kept
    if `budget` allows it, and is otherwise converted at each call, with exactly the same result.
    """
    gelu_approximation = get_gelu_approximation(activation)
    linear: Layer
    if precision == "int16":
        from .kernels.int16_frozen import FrozenInt16Matmul

        linear = FrozenInt16Matmul(matrix, bias, budget)
    elif _is_onednn_faster(matrix.parts[0].device, get_matmul_dtype(precision)):
        linear = _OneDnnMatmul(matrix, bias, get_matmul_dtype(precision), budget, gelu_approximation)
        if gelu_approximation:  # oneDNN has fused it
            return linear
    else:
        linear = _ChunkedMatmul(matrix, bias, get_matmul_dtype(precision), budget)

    if gelu_approximation:
        return lambda x: torch.ops.aten.gelu_(linear(x), approximate=gelu_approximation)
    return linear if activation is None else lambda x: activation(linear(x))


def _is_onednn_faster(device: torch.device, dtype: torch.dtype) -> bool:
    # F.linear repacks its weight at every call, and MKL does not use AVX-512 on AMD.
    if not (device.type == "cpu" and torch.backends.mkldnn.is_available() and has_cpu_feature("avx512_f")):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _ChunkedMatmul:
    """Multiplies in `dtype` by a chunk of the matrix's rows at a time. A part in `dtype` is not copied."""

    def __init__(
        self, matrix: StoredMatrix, bias: Tensor | None, dtype: torch.dtype, budget: CopyBudget
    ) -> None:
        self._matrix = matrix
        self._row_count = matrix.row_count
        self._bias = None if bias is None else bias.to(dtype)
        self._dtype = dtype
        self._budget = budget
        self._chunks: list[Tensor] | None = None
        if self._needs_conversion(matrix, matrix.parts[0].device):
            budget.reserve_bytes(matrix.row_count * matrix.column_count * dtype.itemsize)
        else:
            self._chunks = list(matrix.parts)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype)
        if self._chunks is None:
            matrix = self._matrix.load_parts()
            if not self._budget.allows_copies:
                device = select_matmul_device(x, matrix.parts[0])
                return self._multiply_chunks(x.to(device), self._convert_chunks(matrix, device)).to(x.device)
            self._chunks = list(self._convert_chunks(matrix, x.device))
        return self._multiply_chunks(x, self._chunks)

    def _needs_conversion(self, matrix: StoredMatrix, device: torch.device) -> bool:
        return matrix.row_indices is not None or any(
            isinstance(part, LazyWeight) or (part.dtype, part.device) != (self._dtype, device)
            for part in matrix.parts
        )

    def _convert_chunks(self, matrix: StoredMatrix, device: torch.device) -> Iterator[Tensor]:
        if not self._needs_conversion(matrix, device):
            yield from matrix.parts
            return
        for rows in split_weight_rows(matrix.row_count, matrix.column_count, device):
            yield self._convert_chunk(matrix.select_rows(rows), device)

    def _convert_chunk(self, pieces: list[Tensor], device: torch.device) -> Tensor:
        return convert_chunk(pieces, device, self._dtype, is_temporary=not self._budget.allows_copies)

    def _multiply_chunks(self, x: Tensor, chunks: Iterable[Tensor]) -> Tensor:
        output = None
        start = 0
        for chunk in chunks:
            columns = slice(start, start + chunk.shape[0])
            bias = None if self._bias is None else self._bias[columns].to(x.device)
            if chunk.shape[0] == self._row_count:
                return self._multiply_chunk(x, chunk, bias, None)
            output = x.new_empty(len(x), self._row_count) if output is None else output
            self._multiply_chunk(x, chunk, bias, output[:, columns])
            start = columns.stop
        assert output is not None
        return output

    def _multiply_chunk(self, x: Tensor, chunk: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        return torch.mm(x, chunk.T, out=out) if bias is None else torch.addmm(bias, x, chunk.T, out=out)


class _OneDnnMatmul(_ChunkedMatmul):
    """Uses the operators that `torch.compile` emits for frozen weights, without its startup time."""

    def __init__(
        self,
        matrix: StoredMatrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        budget: CopyBudget,
        gelu_approximation: str | None,
    ) -> None:
        super().__init__(matrix, bias, dtype, budget)
        self._fused_operation = "gelu" if gelu_approximation else "none"
        self._algorithm = gelu_approximation or ""

    def _needs_conversion(self, matrix: StoredMatrix, device: torch.device) -> bool:
        return True  # to oneDNN's blocked layout

    def _convert_chunk(self, pieces: list[Tensor], device: torch.device) -> Tensor:
        chunk, *other_pieces = pieces
        if other_pieces or (chunk.dtype, chunk.device) != (self._dtype, device):
            chunk = convert_chunk(pieces, device, self._dtype, is_temporary=True)
        return torch.ops.mkldnn._reorder_linear_weight(chunk.contiguous(), _ONEDNN_ROW_COUNT_HINT)

    def _multiply_chunk(self, x: Tensor, chunk: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise(
            x, chunk, bias, self._fused_operation, [], self._algorithm
        )
        return product if out is None else out.copy_(product)
