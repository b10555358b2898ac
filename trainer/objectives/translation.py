"""XLM's translation language modeling (Conneau and Lample 2019): a text and its translation are one input."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ...core.data.ragged import RaggedArray
from ...core.errors import ModelError
from ...core.models.precision import Precision
from ...core.training.bundle import ModelBundle
from .batch import TOKEN_LOSS, Batch
from .context import ObjectiveContext
from .mlm import TOKEN_TYPES, MaskedLM, MaskedLMCriterion

POSITION_IDS = "position_ids"  # a key of `Batch.extra`


class TranslationCriterion(MaskedLMCriterion):
    def __init__(self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False) -> None:
        super().__init__(bundle, precision, compiled=compiled)
        if not self.backend.output_head:
            raise ModelError(
                "--parallel needs a family that the optimized backend supports, such as BERT or XLM-R."
            )
        self._has_token_types = getattr(bundle.model.config, "type_vocab_size", 0) > 1

    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        inputs = batch.inputs
        token_types = batch.extra[TOKEN_TYPES].values if self._has_token_types else None
        packed = self.backend.pack_batch(inputs.values, inputs.lengths, batch.target_indices, token_types)
        packed.positions = self.to_padded_tensor(batch.extra[POSITION_IDS].values, len(packed.ids))
        return {TOKEN_LOSS: self.compute_token_loss(self.backend.get_encoder(training)(packed), batch)}


def build_translation_batch(
    context: ObjectiveContext, rows: RaggedArray, second_starts: np.ndarray, rng: np.random.Generator
) -> Batch:
    """Mask `rows`, in each of which a translation starts at the position in `second_starts`.

    The translation's position ids restart, and its token type stands for its language.
    """
    token_second_starts = second_starts[rows.row_indices]
    is_second = rows.positions >= token_second_starts
    position_ids = rows.positions - is_second * (token_second_starts - len(context.prefix_ids))
    extra = {
        TOKEN_TYPES: rows.with_values(is_second.astype(np.int64)),
        POSITION_IDS: rows.with_values(position_ids),
    }
    return replace(MaskedLM().mask_rows(context, rows, rng), extra=extra)
