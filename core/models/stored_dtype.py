"""Loading weight matrices in the 16-bit dtype of their files, so that they stay memory-mapped."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
lazy from unittest.mock import patch

lazy import torch
lazy from transformers import PreTrainedModel


@contextmanager
def disable_weight_casts() -> Iterator[None]:
    """Make `from_pretrained(dtype=torch.float32)` leave each weight in the dtype of its file.

    Requesting a 16-bit dtype instead would round the fp32 tensors of a mixed checkpoint, and the buffers that
    a model computes itself. transformers has no public argument for its dtypes by weight name.
    """

    def get_dtype_plan(model: Any, _dtype: Any) -> dict[str, None]:
        return {rf"\.{name.rpartition('.')[2]}$": None for name, _ in model.named_parameters()}

    with patch.object(PreTrainedModel, "_get_dtype_plan", get_dtype_plan):
        yield


def is_16_bit(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def upcast_weights(weights: Iterable[torch.Tensor]) -> None:
    """Convert floating-point `weights` to fp32 in place, so that tied ones stay tied."""
    for weight in weights:
        if weight.is_floating_point():
            weight.data = weight.data.float()


def upcast_all_but_matrices(model: Any) -> None:
    """Convert the norms, biases and buffers to fp32, and any matrix that is not in 16 bits."""
    upcast_weights(model.buffers())
    upcast_weights(weight for weight in model.parameters() if weight.ndim < 2 or not is_16_bit(weight))
