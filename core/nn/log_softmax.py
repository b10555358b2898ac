"""Log-probabilities of given tokens, without an fp32 matrix multiplication over the vocabulary.

A target's logit is computed in fp32, and the other terms of the partition function in the blocks' precision.
Their rounding errors partly average out, and matter less the more probable the target is.
"""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.precision import Precision
from .lazy_weight import LazyWeight, upcast_weight
from .linear import Layer
from .packing import ROW_MULTIPLE, to_device
from .specs import Linear, LinearView
from .weights import MAX_OUTPUT_COPY_BYTES, FrozenWeights

CHUNK_COLUMNS = 4096
# A chunk of logits stays in a CPU's last-level cache, and takes 256 MB on a GPU.
_CPU_MAX_ROWS = 768
_GPU_MAX_ROWS = 16_384


class MixedPrecisionLogSoftmax:
    """The log-softmax of `transform(layer(states))`. `transform` is elementwise, and may work in place.

    Nothing is prepared before the first call.

    Attributes:
        max_rows: The most states that a call should get.
    """

    def __init__(
        self, layer: Linear, device: torch.device, precision: Precision, transform: Layer = lambda x: x
    ) -> None:
        self._layer = layer
        self._weights = FrozenWeights(device, precision, MAX_OUTPUT_COPY_BYTES)
        self._transform = transform
        self.max_rows = _CPU_MAX_ROWS if device.type == "cpu" else _GPU_MAX_ROWS

    def __call__(self, states: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """Return the log-probability of token `columns[i]` after `states[rows[i]]`, on the device."""
        row_indices, column_indices = (to_device(array, states.device) for array in (rows, columns))
        log_partitions, rounded_logits = self._compute_rounded_terms(states, row_indices, column_indices)
        logits = self.compute_exact_logits(states[row_indices], column_indices)
        # The exact term replaces the target's rounded one, so no probability exceeds 1.
        other_fractions = -(rounded_logits - log_partitions).clamp(max=0).expm1()
        return F.logsigmoid(logits - log_partitions - other_fractions.log())

    def compute_exact_logits(self, states: Tensor, token_ids: Tensor) -> Tensor:
        """Return the fp32 logits of `token_ids` [...] after `states`, which broadcast to [..., width]."""
        logits = torch.linalg.vecdot(states, F.embedding(token_ids, self._weight))
        if self._bias is not None:
            logits += self._bias[token_ids]
        return self._transform(logits)

    def compute_rounded_logits(self, states: Tensor) -> Iterator[Tensor]:
        """Yield the logits [rows, up to `CHUNK_COLUMNS`] of each chunk, in the blocks' precision."""
        row_multiple = 1 if self._weights.precision == "int16" else ROW_MULTIPLE  # only oneDNN needs it
        padded_states = F.pad(states, (0, 0, 0, -len(states) % row_multiple))
        mean_logits = (states @ self._mean_weight_row)[:, None]
        for layer in self._centered_layers:
            yield self._transform(layer(padded_states)[: len(states)].float().add_(mean_logits))

    def _compute_rounded_terms(self, states: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-partition and the logit for each pair of `rows` and `columns`."""
        chunk_indices, chunk_columns = columns // CHUNK_COLUMNS, columns % CHUNK_COLUMNS
        target_logits = states.new_zeros(len(rows))
        log_sums = []
        for index, logits in enumerate(self.compute_rounded_logits(states)):
            candidates = logits[rows, chunk_columns.clamp(max=logits.shape[1] - 1)]
            target_logits = candidates.where(chunk_indices == index, target_logits)
            log_sums.append(compute_row_log_sum_exp(logits))
        return torch.stack(log_sums).logsumexp(0)[rows], target_logits

    @cached_property
    def _weight(self) -> Tensor:
        return upcast_weight(self._layer.weight, self._weights.device)

    @cached_property
    def _bias(self) -> Tensor | None:
        return self._weights.get_optional_tensor(self._layer.bias)

    @cached_property
    def _chunks(self) -> list[slice]:
        return [slice(start, start + CHUNK_COLUMNS) for start in range(0, len(self._weight), CHUNK_COLUMNS)]

    @cached_property
    def _mean_weight_row(self) -> Tensor:
        return torch.stack([self._weight[chunk].sum(0) for chunk in self._chunks]).sum(0) / len(self._weight)

    @cached_property
    def _centered_layers(self) -> list[Layer]:
        """Return a layer for each chunk of the vocabulary, without the mean weight row.

        GPT-2's logits are about -100, where bf16 has steps of 0.5.
        """
        views = [
            LinearView(
                partial(_center_rows, self._weight[chunk], self._mean_weight_row),
                None if self._bias is None else self._bias[chunk],
            )
            for chunk in self._chunks
        ]
        return [self._weights.build_linear([view], self._weights.precision) for view in views]


def _center_rows(rows: Tensor, mean_row: Tensor) -> Tensor:
    """Return `rows - mean_row`, which is computed only when the layer converts its weight."""
    return LazyWeight(lambda: rows - mean_row, rows, rows.device, rows.dtype)


def compute_row_log_sum_exp(logits: Tensor) -> Tensor:
    """Return `logits.logsumexp(1)`. `logits` may be overwritten."""
    if not logits.is_cpu:
        return logits.logsumexp(1)
    from .kernels.elementwise import compute_log_sum_exp

    return compute_log_sum_exp(logits)
