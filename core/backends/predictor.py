"""`Predictor`: a language model's logits for prompts, on whichever backend supports the model."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ModelError
from ..models.kinds import get_model_kind, is_discriminator
from ..models.precision import (
    EffectivePrecision,
    Precision,
    describe_quantized_precision,
    disable_mixed_precision,
    is_quantized,
    resolve_precision,
)
from ..nn.module_views import remove_device_map
from ..nn.packing import to_device
from ..result_schemas import BackendProvenance
from ..tokenization.cloze import Prompt
from .base import InferenceBackend, StateBackend
from .reference import ReferenceBackend
from .reference_decoder import ReferenceDecoderBackend
from .registry import get_backend_builder, get_check_class
from .selection import select_backend

# Logits per yielded chunk. On a CPU, larger chunks exceed the cache and fragment the heap.
CPU_CHUNK_LOGITS = 2**21
GPU_CHUNK_LOGITS = 2**26
MIN_CHUNK_ROWS = 32  # the output layer reads its entire weight for each chunk
_MIN_SCORING_CHUNK_ROWS = 128


class Predictor:
    """Computes logits at each prompt's position, for `token_ids` in order or for the entire vocabulary.

    It never modifies the model. `use_reference` forces the reference path. `for_scoring` selects
    `MixedPrecisionLogSoftmax`, and a causal model's faster layout, which `PrefixTreeBackend` describes.

    Attributes:
        path: `OPTIMIZED_PATH` or `REFERENCE_PATH`.
        precision: The effective precision, which is fp32 on the reference path unless the model is quantized.
        fallback_reason: Why the optimized backend failed its self-check, or None.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        device: torch.device,
        precision: Precision = "auto",
        token_ids: Sequence[int] | None = None,
        use_reference: bool = False,
        for_scoring: bool = False,
    ) -> None:
        precision = resolve_precision(precision, device)
        self.device = device
        model = remove_device_map(model, device)
        use_reference = use_reference or is_quantized(model)
        self._is_masked = get_model_kind(model.config) not in ("causal", "text-to-text")
        chunk_logits = CPU_CHUNK_LOGITS if device.type == "cpu" else GPU_CHUNK_LOGITS
        column_count = len(tokenizer if token_ids is None else token_ids)
        self._max_rows = max(MIN_CHUNK_ROWS, chunk_logits // column_count)
        columns = None if token_ids is None else to_device(np.array(token_ids, np.int64), device)

        def build_reference() -> InferenceBackend:
            backend_class = ReferenceBackend if self._is_masked else ReferenceDecoderBackend
            return backend_class(model, tokenizer, columns, device)

        build_optimized = get_backend_builder(model, columns, device, precision, for_scoring=for_scoring)
        self._uses_mixed_precision_softmax = (
            for_scoring and precision != "fp32" and token_ids is None and not is_discriminator(model)
        )
        selection = select_backend(
            build_optimized=None if use_reference else build_optimized,
            build_check=partial(
                get_check_class(model),
                model,
                tokenizer,
                token_ids,
                device,
                precision,
                for_scoring=for_scoring,
                checks_log_softmax=self._uses_mixed_precision_softmax,
            ),
            build_reference=build_reference,
            device=device,
            precision=precision,
        )
        self._backend = selection.backend
        self.path: str = selection.path
        self.precision: EffectivePrecision = selection.precision
        if is_quantized(model):
            self.precision = describe_quantized_precision(model)
        self.fallback_reason = selection.fallback_reason

    def describe_backend(self) -> BackendProvenance:
        """Return the backend's entries of a result's provenance."""
        return {"path": self.path, "fallback": self.fallback_reason}

    @torch.no_grad()
    def compute_logits(self, prompts: Sequence[Prompt]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield indices into `prompts` [rows] with their fp32 logits [rows, columns] on the device.

        Each index is yielded once, in no particular order. Duplicate prompts are computed once. This method
        does not synchronize with the device.
        """
        chunks = self._process_chunks(
            prompts, self._backend.compute_logits, self._max_rows, lambda *chunk: chunk
        )
        for indices, rows, logits in chunks:
            for start in range(0, len(indices), self._max_rows):
                span = slice(start, start + self._max_rows)
                yield indices[span], logits.index_select(0, to_device(rows[span], self.device))

    @torch.no_grad()
    def compute_log_probabilities(self, prompts: Sequence[Prompt], columns: Sequence[int]) -> Tensor:
        """Return the log-probability of column `columns[i]` for each `prompts[i]`: [prompts] on the CPU.

        Raises:
            ModelError: If a value is NaN or infinite.
        """
        log_probabilities = torch.empty(len(prompts), device=self.device)
        target_columns = np.array(columns, np.int64)
        compute_chunks, max_rows = self._backend.compute_logits, max(self._max_rows, _MIN_SCORING_CHUNK_ROWS)
        select_targets: Callable[[Tensor, np.ndarray, np.ndarray], Tensor] = _select_log_probabilities
        if isinstance(self._backend, StateBackend) and self._uses_mixed_precision_softmax:
            compute_chunks, max_rows = self._backend.compute_states, self._backend.log_softmax.max_rows
            select_targets = self._backend.log_softmax

        def write_chunk(indices: np.ndarray, rows: np.ndarray, chunk: Tensor) -> None:
            log_probabilities[to_device(indices, self.device)] = select_targets(
                chunk, rows, target_columns[indices]
            )

        deque(self._process_chunks(prompts, compute_chunks, max_rows, write_chunk), maxlen=0)
        return check_finite(log_probabilities.cpu())

    def _process_chunks[Result](
        self,
        prompts: Sequence[Prompt],
        compute_chunks: Callable[[Sequence[Prompt], int], Iterator[Tensor]],
        max_rows: int,
        process_chunk: Callable[[np.ndarray, np.ndarray, Tensor], Result],
    ) -> Iterator[Result]:
        """Run the unique prompts, and yield `process_chunk(indices into prompts, the row of each, chunk)`.

        After an out-of-memory error in either function, the remaining prompts run in smaller batches.
        """
        if not prompts:
            return
        # Masked backends batch prompts of equal length, and the others share common prefixes.
        sort_key = (lambda prompt: (len(prompt.ids), prompt)) if self._is_masked else None
        unique_prompts = sorted(set(prompts), key=sort_key)
        row_by_prompt = {prompt: row for row, prompt in enumerate(unique_prompts)}
        rows = np.array([row_by_prompt[prompt] for prompt in prompts])
        order = rows.argsort(kind="stable")
        rows = rows[order]

        batch_limit = self._backend.batch_limit
        chunks = None
        start_row = 0
        while start_row < len(unique_prompts):
            if chunks is None:
                reduced_max_rows = max(1, max_rows >> batch_limit.halving_count)
                chunks = compute_chunks(unique_prompts[start_row:], reduced_max_rows)
            try:
                with disable_mixed_precision(self.device):
                    chunk = next(chunks)
                    span = slice(*np.searchsorted(rows, [start_row, start_row + len(chunk)]))
                    result = process_chunk(order[span], rows[span] - start_row, chunk)
            except torch.OutOfMemoryError as error:
                batch_limit.halve(error)
                chunks = None
                continue
            yield result
            start_row += len(chunk)


def _select_log_probabilities(logits: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    """Return the log-softmax of `logits`, which is overwritten, at each pair of `rows` and `columns`."""
    if logits.shape[1] == 1:  # a discriminator's logit for "replaced"; column 0 becomes "original"
        logits = F.pad(logits, (1, 0))
    torch.log_softmax(logits, 1, out=logits)
    return logits[to_device(rows, logits.device), to_device(columns, logits.device)]


def check_finite(values: Tensor) -> Tensor:
    """Return `values`, or raise `ModelError` if any is NaN or infinite."""
    if not values.isfinite().all():
        raise ModelError("The model's output has NaN or infinite values. Its weights may have diverged.")
    return values
