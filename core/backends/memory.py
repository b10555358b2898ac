"""Batch limits for inference, and recovery from `torch.OutOfMemoryError` by halving them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ..errors import ModelError
from ..logs import get_logger
from ..models.precision import OUT_OF_MEMORY_REMEDY
from ..nn.packing import split_by_tokens

logger = get_logger(__name__)

CPU_BATCH_TOKENS = 1440  # the activations stay in the last-level cache
GPU_BATCH_TOKENS = 48_000
_REFERENCE_BATCH_TOKENS = 2048
_REFERENCE_BATCH_LOGITS = 2**26  # 256 MB; the reference computes the entire vocabulary at every position


@contextmanager
def require_weight_memory(device: torch.device) -> Iterator[None]:
    """Convert an out-of-memory error from copying weights to `device` into a `ModelError`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"The model's weights do not fit in the memory of {device}. {OUT_OF_MEMORY_REMEDY}"
        ) from error


class BatchLimit:
    """The maximum token count of a batch. Each out-of-memory error halves it permanently."""

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.max_tokens = max_tokens
        self.halving_count = 0
        self._device = device

    def halve(self, error: torch.OutOfMemoryError) -> None:
        """Halve `max_tokens`, or raise `ModelError` if it is already 1.

        Retry outside the `except` block, because the traceback of `error` holds the failed batch's tensors.
        """
        if self.max_tokens <= 1:
            raise ModelError(
                f"{self._device} ran out of memory with a batch of one sequence. {OUT_OF_MEMORY_REMEDY}"
            ) from error
        self.max_tokens //= 2
        self.halving_count += 1
        logger.debug(f"{self._device} ran out of memory. Retrying with max_tokens={self.max_tokens:,}.")

    def run_batches(self, lengths: Sequence[int], run_batch: Callable[[slice], None]) -> None:
        """Call `run_batch` on consecutive slices of `lengths`. A call that raises must have no effect."""
        start = 0
        while start < len(lengths):
            offset = start
            try:
                for span in split_by_tokens(lengths[offset:], self.max_tokens):
                    run_batch(slice(start, offset + span.stop))
                    start = offset + span.stop
            except torch.OutOfMemoryError as error:
                self.halve(error)


def create_optimized_batch_limit(device: torch.device) -> BatchLimit:
    return BatchLimit(CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS, device)


def create_reference_batch_limit(vocabulary_size: int, device: torch.device) -> BatchLimit:
    return BatchLimit(min(_REFERENCE_BATCH_TOKENS, _REFERENCE_BATCH_LOGITS // vocabulary_size), device)
