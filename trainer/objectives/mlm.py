"""Masked language modeling (Devlin et al. 2019), with new masks at every step (Liu et al. 2019)."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor
lazy import transformers

from ...core.backends.trainable import EncoderTrainingBackend
from ...core.data.ragged import RaggedArray
from ...core.models.kinds import get_model_kind, is_discriminator, is_xlnet
from ...core.models.precision import Precision
from ...core.models.tokenizer_validation import check_mask_token
from ...core.training.bundle import ModelBundle
from ..config import MAX_POSITIONS, ModelDimensions
from ..masking.masker import BERT_CORRUPTION_PROBABILITIES
from .base import Objective, build_vocabulary_config
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .criterion import Criterion

TOKEN_TYPES = "token_types"  # a key of `Batch.extra`

_MAX_ALBERT_EMBEDDING_SIZE = 128


def build_bert_config(dimensions: ModelDimensions, tokenizer: Any, dropout: float) -> dict[str, Any]:
    """Return the arguments of a `BertConfig`, which ALBERT and ELECTRA take too."""
    return build_vocabulary_config(tokenizer) | {
        "hidden_size": dimensions.width,
        "num_hidden_layers": dimensions.layers,
        "num_attention_heads": dimensions.heads,
        "intermediate_size": 4 * dimensions.width,
        "max_position_embeddings": MAX_POSITIONS,
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
    }


class MaskedLMCriterion(Criterion[EncoderTrainingBackend]):
    def __init__(self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False) -> None:
        super().__init__(EncoderTrainingBackend(bundle.model, bundle.tokenizer, precision, compiled=compiled))

    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        inputs = batch.inputs
        outputs = self.backend(inputs.values, inputs.lengths, batch.target_indices, training=training)
        return {TOKEN_LOSS: self.compute_token_loss(outputs, batch)}

    def compute_loss_and_states(
        self, batch: Batch, state_indices: np.ndarray, *, training: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the masked-LM loss, and the last hidden states at `state_indices` followed by padding."""
        inputs, token_types = batch.inputs, batch.extra.get(TOKEN_TYPES)
        encoder = self.backend.get_encoder(training)
        target_indices = self.backend.pad_positions(batch.target_indices, len(inputs.values))
        packed = self.backend.pack_batch(
            inputs.values,
            inputs.lengths,
            np.append(target_indices, state_indices),
            token_types.values if token_types else None,
        )
        target_states, other_states = encoder.run_body(packed).tensor_split([len(target_indices)])
        if not len(target_indices):
            return target_states.sum(), other_states
        return self.compute_token_loss(encoder.run_head(target_states), batch), other_states


class MaskedLM(Objective):
    """BERT's objective.

    Attributes:
        corruption_probabilities: The probabilities that a selected token becomes the mask token, and that
            it becomes a random token. Otherwise it is unchanged.
    """

    criterion_class: ClassVar[type[Any]] = MaskedLMCriterion
    description = "Of the selected tokens, 80% become the mask token, 10% become a random token and 10% stay."
    architecture_name = "BERT"
    supported_models = "a masked language model"
    supports_albert = True
    corruption_probabilities: ClassVar[tuple[float, float]] = BERT_CORRUPTION_PROBABILITIES

    def prepare_tokenizer(self, tokenizer: Any, length: int, *, from_scratch: bool) -> None:
        check_mask_token(tokenizer, tokenizer.name_or_path)

    def init_model(self, dimensions: ModelDimensions, tokenizer: Any, dropout: float) -> ModelBundle:
        arguments = build_bert_config(dimensions, tokenizer, dropout)
        if dimensions.architecture == "albert":
            arguments |= {
                "embedding_size": min(_MAX_ALBERT_EMBEDDING_SIZE, dimensions.width // 2),
                "bos_token_id": None,
                "eos_token_id": None,
            }
        config = transformers.AutoConfig.for_model(dimensions.architecture, **arguments)
        return ModelBundle(getattr(transformers, self.auto_class).from_config(config), tokenizer)

    def supports_model(self, config: Any) -> bool:
        if is_xlnet(config) or is_discriminator(config):
            return False
        return get_model_kind(config) in ("masked", None)

    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        return self.mask_rows(context, text.rows, rng)

    def mask_rows(self, context: ObjectiveContext, rows: RaggedArray, rng: np.random.Generator) -> Batch:
        """Return a batch whose targets are the tokens selected from `rows`."""
        input_ids, is_selected = context.masker.corrupt(rows, rng, self.corruption_probabilities)
        targets = rows.repeat(is_selected)
        return Batch(
            inputs=rows.with_values(input_ids),
            targets=targets,
            target_positions=targets.with_values(rows.positions[is_selected]),
            weights={TOKEN_LOSS: context.get_loss_weights(targets)},
            counts=context.masker.count_selection(rows, is_selected),
        )
