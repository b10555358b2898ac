"""Chooses the optimized inference backend that supports a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..models.precision import Precision
from ..nn.families import get_encoder_spec, get_seq2seq_specs
from .base import InferenceBackend
from .checks.prediction import PredictionCheck
from .checks.seq2seq_prediction import Seq2SeqPredictionCheck
from .packed import PackedBackend
from .packed_seq2seq import Seq2SeqInferenceBackend
from .prefix_tree import PrefixTreeBackend, supports_prefix_tree


def get_backend_builder(
    model: Any,
    token_ids: Tensor | None,
    device: torch.device,
    precision: Precision,
    *,
    for_scoring: bool = False,
) -> Callable[[], InferenceBackend] | None:
    """Return a function that builds the model's optimized backend, or None if it has none."""
    if spec := get_encoder_spec(model):
        return partial(PackedBackend, spec, token_ids, device, precision)
    if specs := get_seq2seq_specs(model):
        return partial(Seq2SeqInferenceBackend, specs, token_ids, device, precision)
    if supports_prefix_tree(model):
        return partial(PrefixTreeBackend, model, token_ids, device, precision, for_scoring=for_scoring)
    return None


def get_check_class(model: Any) -> type[PredictionCheck]:
    """Return the self-check of the model's optimized backend."""
    return Seq2SeqPredictionCheck if getattr(model.config, "is_encoder_decoder", False) else PredictionCheck
