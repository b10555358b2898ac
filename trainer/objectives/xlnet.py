"""XLNet (Yang et al. 2019): the selected tokens are predicted last, one by one in a random order."""

from typing import Any

import numpy as np
from torch import Tensor
lazy from transformers import XLNetConfig, XLNetLMHeadModel

from ...core.backends.xlnet import XLNetBackend
from ...core.models.kinds import is_xlnet
from ...core.models.precision import Precision
from ...core.models.tokenizer_validation import check_mask_token
from ...core.tokenization.encoding import get_special_token_ids
from ...core.training.bundle import ModelBundle
from ..config import ModelDimensions
from ..masking_config import MaskingConfig
from .base import Objective, build_vocabulary_config, check_special_tokens
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .criterion import Criterion

# A key of `Batch.extra`: each target's 1-based rank in its row's factorization order.
PREDICTION_ORDER = "prediction_order"


class PermutationLMCriterion(Criterion[XLNetBackend]):
    def __init__(self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False) -> None:
        super().__init__(XLNetBackend(bundle.model, precision, compiled=compiled))

    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        prediction_order = np.zeros(len(batch.inputs.values), np.int64)
        prediction_order[batch.target_indices] = batch.extra[PREDICTION_ORDER].values
        states = self.backend(batch.inputs, prediction_order, training=training)
        return {TOKEN_LOSS: self.compute_token_loss(states, batch)}


class PermutationLM(Objective):
    criterion_class = PermutationLMCriterion
    description = (
        "The selected tokens are predicted in a random order, each from the rest and from those before it."
    )
    architecture_name = "XLNet"
    supported_models = "XLNet"
    auto_class = "AutoModelForCausalLM"
    is_masked_lm = False
    default_masking = MaskingConfig(masking="ngram", max_span=5)
    relative_cost = (1.3, 0.18)

    def prepare_tokenizer(self, tokenizer: Any, length: int, *, from_scratch: bool) -> None:
        check_mask_token(tokenizer, tokenizer.name_or_path)  # only the probes use it
        # A target with no visible token would attend to itself.
        check_special_tokens(tokenizer, "xlnet", needs_prefix=False)

    def init_model(self, dimensions: ModelDimensions, tokenizer: Any, dropout: float) -> ModelBundle:
        prefix_ids, suffix_ids = get_special_token_ids(tokenizer)
        arguments: dict[str, Any] = build_vocabulary_config(tokenizer) | {
            "d_model": dimensions.width,
            "n_layer": dimensions.layers,
            "n_head": dimensions.heads,
            "d_inner": 4 * dimensions.width,
            "dropout": dropout,
            "mem_len": None,
            "use_mems_eval": False,
            "summary_type": "first" if prefix_ids else "last",
            "bos_token_id": prefix_ids[0] if prefix_ids else None,
            "eos_token_id": suffix_ids[0],
        }
        return ModelBundle(XLNetLMHeadModel(XLNetConfig(**arguments)), tokenizer)

    def supports_model(self, config: Any) -> bool:
        return is_xlnet(config)

    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        rows = text.rows
        is_selected = context.masker.select(rows, rng).is_selected
        targets = rows.repeat(is_selected)
        permutation = np.lexsort((rng.random(len(targets.values)), targets.row_indices))
        prediction_order = np.empty(len(targets.values), np.int64)
        prediction_order[permutation] = targets.positions + 1
        return Batch(
            inputs=rows,
            targets=targets,
            target_positions=targets.with_values(rows.positions[is_selected]),
            weights={TOKEN_LOSS: context.get_loss_weights(targets)},
            extra={PREDICTION_ORDER: targets.with_values(prediction_order)},
            counts=context.masker.count_selection(rows, is_selected),
        )

    def describe_example(self, example: Batch) -> str:
        order = " ".join(map(str, example.extra[PREDICTION_ORDER].values))
        return order and f"The targets' prediction order is {order}. Each is visible only to later ones."
