"""Packed batches: sequences are concatenated, so that none is padded to the length of another."""

from collections.abc import Iterator, Sequence
from itertools import chain, compress, groupby

import numpy as np
import torch
from torch import Tensor

from ..data.samplers import compute_row_positions
from ..system import ceil_div
from ..tokenization.cloze import Prompt

# oneDNN compiles and caches a kernel for each shape, which costs time and, over a full LAMA run, 450 MB.
# Padding each batch to a multiple limits the number of shapes, for about 1% more work.
ROW_MULTIPLE = 48
_MAX_LENGTH_MULTIPLE = 128  # compiled code is specialized on `PackedBatch.max_length`


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`. On a GPU, the copy is from pinned memory, so it does not synchronize."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class PackedBatch:
    """Concatenated sequences on a device, followed by one sequence of padding.

    Attributes:
        ids, positions, token_types: [tokens], padded to a multiple. Positions restart in each sequence.
        target_positions: The indices into `ids` at which the model predicts, padded to a multiple. None
            stands for every token.
        target_count: The number of targets without padding.
        lengths: [sequences] on the host, without the padding sequence.
        offsets: The start of each sequence, including the padding sequence, and then the token count.
        max_length: An upper bound on the sequence lengths.
        length_groups: (length, count) for each group of consecutive sequences of equal length.
    """

    def __init__(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        target_positions: np.ndarray | None,
        device: torch.device,
        multiple: int = ROW_MULTIPLE,
        token_types: np.ndarray | None = None,
    ) -> None:
        def pad_and_copy(values: np.ndarray) -> Tensor:
            return to_device(pad_to_multiple(values, multiple), device)

        self.lengths = lengths
        self.target_count = len(ids if target_positions is None else target_positions)
        self.ids = pad_and_copy(ids)
        self.positions = pad_and_copy(compute_row_positions(lengths))
        self.target_positions = None if target_positions is None else pad_and_copy(target_positions)
        self.token_types = None if token_types is None else pad_and_copy(token_types)
        all_lengths = lengths.tolist()
        if padding_length := len(self.ids) - len(ids):
            all_lengths.append(padding_length)
        self.offsets = to_device(np.cumsum([0, *all_lengths], dtype=np.int32), device)
        self.max_length = _MAX_LENGTH_MULTIPLE * ceil_div(max(all_lengths), _MAX_LENGTH_MULTIPLE)
        self.length_groups = [(length, len(list(group))) for length, group in groupby(all_lengths)]

    @classmethod
    def from_prompts(cls, prompts: Sequence[Prompt], device: torch.device) -> PackedBatch:
        """Pack `prompts` with one target each. Consecutive prompts with equal ids share a sequence."""
        token_counts = np.array(count_new_tokens(prompts))
        sequences = (prompt.ids for prompt in compress(prompts, token_counts))
        ids = np.fromiter(chain.from_iterable(sequences), np.int64)
        target_positions = token_counts.cumsum() + [prompt.position - len(prompt.ids) for prompt in prompts]
        return cls(ids, token_counts[token_counts > 0], target_positions, device)


def count_new_tokens(prompts: Sequence[Prompt]) -> list[int]:
    """Return each prompt's length, or 0 if its ids equal those of the previous prompt."""
    return [
        0 if index and prompt.ids == prompts[index - 1].ids else len(prompt.ids)
        for index, prompt in enumerate(prompts)
    ]


def pad_to_multiple(values: np.ndarray, multiple: int, pad_value: int = 0) -> np.ndarray:
    """Return `values` as int64, extended with `pad_value` to a length that `multiple` divides."""
    return np.concatenate([values, np.full(-len(values) % multiple, pad_value)], dtype=np.int64)


def split_by_tokens(lengths: Sequence[int], max_tokens: int) -> Iterator[slice]:
    """Yield consecutive slices of `lengths` whose sums are as large as `max_tokens` allows.

    A sequence longer than `max_tokens` gets a slice to itself. A length of 0 never starts a new slice.
    """
    start = token_count = 0
    for index, length in enumerate(lengths):
        if token_count and length and token_count + length > max_tokens:
            yield slice(start, index)
            start, token_count = index, 0
        token_count += length
    yield slice(start, len(lengths))
