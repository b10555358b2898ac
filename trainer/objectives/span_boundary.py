"""SpanBERT (Joshi et al. 2020): each masked token is also predicted from the two tokens around its span."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy from safetensors.torch import load_model

from ...core.errors import ModelError
from ...core.models.layout import WEIGHTS_FILE
from ...core.models.loading import handle_load_errors
from ...core.models.precision import Precision
from ...core.models.source import ModelSource
from ...core.nn.families import get_encoder_spec
from ...core.training.bundle import ModelBundle
from ..config import ModelDimensions
from ..masking_config import MaskingConfig
from .base import check_special_tokens
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .mlm import MaskedLM, MaskedLMCriterion

BOUNDARY_LOSS = "boundary"
HEAD_DIRECTORY = "boundary"

_MAX_SPAN_POSITIONS = 128  # later tokens of a span share the last position
_POSITION_EMBEDDING_SIZE = 200
# The names under which checkpoints store the head's tensors.
_STORED_EMBEDDINGS_NAME, _STORED_MLP_NAME = "places", "steps"


class BoundaryHead(nn.Module):
    """Maps a span's boundary states and a position in the span to an input of the model's output layer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        width, output_width = model.config.hidden_size, model.get_output_embeddings().in_features
        embeddings = nn.Embedding(_MAX_SPAN_POSITIONS, _POSITION_EMBEDDING_SIZE)
        first_linear = nn.Linear(2 * width + _POSITION_EMBEDDING_SIZE, width)
        second_linear = nn.Linear(width, output_width)
        for layer in (embeddings, first_linear, second_linear):
            nn.init.normal_(layer.weight, std=0.02)
        mlp = nn.Sequential(
            first_linear, nn.GELU(), nn.LayerNorm(width), second_linear, nn.GELU(), nn.LayerNorm(output_width)
        )
        self.add_module(_STORED_EMBEDDINGS_NAME, embeddings)
        self.add_module(_STORED_MLP_NAME, mlp)

    @property
    def position_embeddings(self) -> nn.Embedding:
        return getattr(self, _STORED_EMBEDDINGS_NAME)

    @property
    def mlp(self) -> nn.Sequential:
        return getattr(self, _STORED_MLP_NAME)


class SpanBoundaryCriterion(MaskedLMCriterion):
    def __init__(self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False) -> None:
        super().__init__(bundle, precision, compiled=compiled)
        self._head = bundle.auxiliary_modules[HEAD_DIRECTORY]

    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        target_indices = batch.target_indices
        is_span_start = np.diff(target_indices, prepend=-2) > 1
        is_span_end = np.diff(target_indices, append=target_indices[-1] + 2) > 1
        span_starts, span_ends = target_indices[is_span_start], target_indices[is_span_end]
        token_loss, boundary_states = self.compute_loss_and_states(
            batch, np.append(span_starts - 1, span_ends + 1), training=training
        )

        span_indices = is_span_start.cumsum() - 1
        positions = (target_indices - span_starts[span_indices]).clip(max=_MAX_SPAN_POSITIONS - 1)
        padded_size = len(self.backend.pad_positions(target_indices, len(batch.inputs.values)))
        left_indices = self.to_padded_tensor(span_indices, padded_size)
        right_indices = self.to_padded_tensor(span_indices + len(span_starts), padded_size)
        features = [
            boundary_states.index_select(0, left_indices),
            boundary_states.index_select(0, right_indices),
            self._head.position_embeddings(self.to_padded_tensor(positions, padded_size)),
        ]
        states = torch.cat(features, 1)
        for layer in self._head.mlp:
            states = self.backend.get_layer(layer)(states)
        return {TOKEN_LOSS: token_loss, BOUNDARY_LOSS: self.compute_token_loss(states, batch, BOUNDARY_LOSS)}


class SpanBoundary(MaskedLM):
    criterion_class = SpanBoundaryCriterion
    description = f"{MaskedLM.description} Each is also predicted from the boundaries of its span."
    default_masking = MaskingConfig(masking="span")
    relative_cost = (1.1, 0.36)

    def prepare_tokenizer(self, tokenizer: Any, length: int, *, from_scratch: bool) -> None:
        super().prepare_tokenizer(tokenizer, length, from_scratch=from_scratch)
        check_special_tokens(tokenizer, "mlm+sbo", needs_prefix=True)

    def init_model(self, dimensions: ModelDimensions, tokenizer: Any, dropout: float) -> ModelBundle:
        bundle = super().init_model(dimensions, tokenizer, dropout)
        return replace(bundle, auxiliary_modules={HEAD_DIRECTORY: BoundaryHead(bundle.model)})

    def adapt_model(self, source: ModelSource, model: Any, tokenizer: Any) -> ModelBundle:
        if not get_encoder_spec(model):
            raise ModelError(
                f"mlm+sbo needs a family that the optimized backend supports, such as BERT, "
                f"not {source.label}."
            )
        head = BoundaryHead(model)
        if weights_path := source.get_saved_file(HEAD_DIRECTORY, WEIGHTS_FILE):
            with handle_load_errors(f"Cannot read {weights_path}"):
                load_model(head, weights_path)
        return ModelBundle(model, tokenizer, {HEAD_DIRECTORY: head})

    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        batch = super().build_batch(context, text, rng)
        return replace(batch, weights=batch.weights | {BOUNDARY_LOSS: batch.weights[TOKEN_LOSS]})
