"""The interface of the inference backends, and the rule for a backend's path and precision."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Final, Literal, Protocol

from torch import Tensor

from ..models.precision import Precision
from ..nn.log_softmax import MixedPrecisionLogSoftmax
from ..tokenization.cloze import Prompt
from .memory import BatchLimit

# These values are stored in results (`provenance.path`) and in checkpoints.
BackendPath = Literal["tuned", "plain"]
OPTIMIZED_PATH: Final = "tuned"
REFERENCE_PATH: Final = "plain"


class InferenceBackend(Protocol):
    """An algorithm that computes a frozen model's logits for `Predictor`. It never modifies the model."""

    batch_limit: BatchLimit

    def compute_logits(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        """Yield fp32 logits on the device, one row per prompt in order, in chunks of at most `max_rows`.

        A chunk is [rows, columns]; the columns are the backend's `token_ids`, or the entire vocabulary. The
        caller may overwrite it.

        `prompts` must not be empty. They share the most computation when sorted: by length and then by ids
        for a masked model, and by ids for any other. Run the iterator with gradients disabled.

        Batches stay within `batch_limit`. After a `torch.OutOfMemoryError`, the caller halves that limit
        and calls again with the remaining prompts.
        """


class StateBackend(InferenceBackend, ABC):
    """A backend that exposes its output layer's input, from which `log_softmax` scores given tokens."""

    log_softmax: MixedPrecisionLogSoftmax  # over the entire vocabulary

    @abstractmethod
    def compute_states(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        """Yield the output layer's fp32 input [rows, width], under the contract of `compute_logits`."""


def resolve_path_and_precision(
    requested: Precision, *, is_optimized: bool, allows_autocast: bool = False
) -> tuple[BackendPath, Precision]:
    """Return the path and the effective precision of a backend.

    The reference path runs in fp32. With `allows_autocast` it can also run in bf16, but never in int16.
    """
    if is_optimized:
        return OPTIMIZED_PATH, requested
    return REFERENCE_PATH, requested if allows_autocast and requested != "int16" else "fp32"
