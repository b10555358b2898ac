"""Causal language modeling: every token is predicted from the tokens before it."""

from typing import Any

import numpy as np
from torch import Tensor
lazy from transformers import GPT2Config, GPT2LMHeadModel

from ...core.backends.reference_decoder import check_causal
from ...core.backends.trainable import EncoderTrainingBackend
from ...core.errors import InputError, ModelError
from ...core.models.kinds import get_model_kind
from ...core.models.precision import Precision
from ...core.tokenization.encoding import get_special_token_ids
from ...core.tokenization.prompt_encoders import find_start_token_id
from ...core.training.bundle import ModelBundle
from ..config import MAX_POSITIONS, Arm, ModelDimensions
from ..masking_config import MaskingConfig
from .base import Objective, build_vocabulary_config
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .criterion import Criterion


class CausalLMCriterion(Criterion[EncoderTrainingBackend]):
    def __init__(self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False) -> None:
        check_causal(bundle.model)
        super().__init__(EncoderTrainingBackend(bundle.model, bundle.tokenizer, precision, compiled=compiled))

    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        input_ids = batch.inputs.values
        outputs = self.backend(input_ids, batch.inputs.lengths, np.arange(len(input_ids)), training=training)
        return {TOKEN_LOSS: self.compute_token_loss(outputs, batch)}


class CausalLM(Objective):
    criterion_class = CausalLMCriterion
    description = "Every token is predicted from a start token and the tokens before it."
    architecture_name = "GPT-2"
    supported_models = "a causal language model"
    auto_class = "AutoModelForCausalLM"
    is_masked_lm = False
    relative_cost = (1, 1)

    def resolve_masking(self, arm: Arm, masking: MaskingConfig) -> MaskingConfig:
        reason = "A causal model predicts every token and masks none"
        if arm not in ("uu", "uw"):
            raise InputError(f"{reason}, so {arm} has no meaning. Use uu or uw.")
        if masking.has_masking_options or masking.noise:
            raise InputError(f"{reason}, so omit the options for masking and noise.")
        return masking.select(MaskingConfig)

    def prepare_tokenizer(self, tokenizer: Any, length: int, *, from_scratch: bool) -> None:
        for name, ids in zip(("bos_token", "eos_token"), get_special_token_ids(tokenizer), strict=True):
            if from_scratch and ids and getattr(tokenizer, name) is None:
                setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(ids[0]))
        if find_start_token_id(tokenizer, None) is None:
            raise ModelError(f"{tokenizer.name_or_path} has no start or end token for a text to follow.")

    def init_model(self, dimensions: ModelDimensions, tokenizer: Any, dropout: float) -> ModelBundle:
        arguments: dict[str, Any] = build_vocabulary_config(tokenizer) | {
            "n_embd": dimensions.width,
            "n_layer": dimensions.layers,
            "n_head": dimensions.heads,
            "n_positions": MAX_POSITIONS,
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
            **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout),
        }
        return ModelBundle(GPT2LMHeadModel(GPT2Config(**arguments)), tokenizer)

    def supports_model(self, config: Any) -> bool:
        return get_model_kind(config) == "causal"

    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        assert context.start_token_id is not None
        # The end token is not a target, because most sequences stop in the middle of their document.
        targets = text.rows.repeat(context.find_text_tokens(text.rows))
        return Batch(
            inputs=targets.shift_right(context.start_token_id),
            targets=targets,
            weights={TOKEN_LOSS: context.get_loss_weights(targets)},
        )
