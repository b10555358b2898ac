"""Converts a weight to another dtype or device a chunk of rows at a time."""

import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# The elements of a weight that are converted at once. On a CPU they stay in the last-level cache.
CPU_CHUNK_ELEMENTS = 2**22
GPU_CHUNK_ELEMENTS = 2**26

_thread_state = threading.local()


def split_weight_rows(row_count: int, column_count: int, device: torch.device) -> Iterator[slice]:
    """Yield the chunks of a weight's rows that are converted at once on `device`."""
    chunk_elements = CPU_CHUNK_ELEMENTS if device.type == "cpu" else GPU_CHUNK_ELEMENTS
    chunk_rows = max(1, chunk_elements // column_count)
    for start in range(0, row_count, chunk_rows):
        yield slice(start, min(start + chunk_rows, row_count))


def convert_chunk(
    pieces: Sequence[Tensor], device: torch.device, dtype: torch.dtype, *, is_temporary: bool
) -> Tensor:
    """Return the concatenated rows of `pieces`. A temporary chunk is valid only until the next one."""
    row_counts, column_count = list(map(len, pieces)), pieces[0].shape[1]
    element_count = sum(row_counts) * column_count
    if is_temporary and device.type == "cpu":
        storage = _get_buffer(element_count * dtype.itemsize).view(dtype)
    else:
        storage = torch.empty(element_count, dtype=dtype, device=device)
    is_transposed = pieces[0].stride(1) != 1  # keeping the layout makes the copy sequential
    chunk = storage.view(column_count, -1).T if is_transposed else storage.view(-1, column_count)
    for target, piece in zip(chunk.split(row_counts), pieces, strict=True):
        target.copy_(piece.to(device))
    return chunk


def select_matmul_device(x: Tensor, stored_weight: Tensor) -> torch.device:
    """Return the device of `x`, or the GPU of `stored_weight` if using it transfers fewer elements."""
    row_count = x.numel() // x.shape[-1]
    has_smaller_activations = row_count * sum(stored_weight.shape) < stored_weight.numel()
    is_between_gpus = x.is_cuda and stored_weight.is_cuda
    return stored_weight.device if is_between_gpus and has_smaller_activations else x.device


def _get_buffer(byte_count: int) -> Tensor:
    """Return this thread's buffer. An allocation for each chunk would fault pages and fragment the heap."""
    if len(getattr(_thread_state, "buffer", ())) < byte_count:
        with torch.inference_mode(False):  # later calls may write to it outside that mode
            _thread_state.buffer = torch.empty(byte_count, dtype=torch.uint8, device="cpu")
    buffer: Tensor = _thread_state.buffer
    return buffer[:byte_count]
