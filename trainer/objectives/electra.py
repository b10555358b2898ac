"""ELECTRA (Clark et al. 2020): a small generator fills the masks, and a discriminator detects its samples."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor
lazy from transformers import ElectraConfig, ElectraForMaskedLM, ElectraForPreTraining

from ...core.backends.checks.training import LossSample
from ...core.backends.trainable import EncoderTrainingBackend
from ...core.errors import ModelError
from ...core.models.kinds import is_discriminator
from ...core.models.layout import GENERATOR_DIRECTORY
from ...core.models.precision import Precision
from ...core.models.source import ModelSource
from ...core.system import ceil_div
from ...core.training.bundle import ModelBundle
from ..config import HEAD_SIZE, ModelDimensions
from ..sharing import share_weights
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .mlm import MaskedLM, MaskedLMCriterion, build_bert_config

DETECTION_LOSS = "detection"
# Keys of `Batch.extra`: the uncorrupted rows, and for each target the quantile at which to sample.
ORIGINAL_IDS, SAMPLE_QUANTILES = "original_ids", "sample_quantiles"


class ElectraCriterion(MaskedLMCriterion):
    """`backend` runs the discriminator."""

    loss_coefficients: ClassVar = {DETECTION_LOSS: 50}

    def __init__(self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False) -> None:
        super().__init__(bundle, precision, compiled=compiled)
        self._generator = EncoderTrainingBackend(
            bundle.auxiliary_modules[GENERATOR_DIRECTORY], bundle.tokenizer, precision, compiled=compiled
        )

    def build_loss_sample(self, batch: Batch) -> LossSample | None:
        # Rounding would give the two backends different samples. A quantile above 1 takes the last token.
        quantiles = batch.targets.with_values(np.full(len(batch.targets.values), 2.0))
        return super().build_loss_sample(replace(batch, extra=batch.extra | {SAMPLE_QUANTILES: quantiles}))

    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        assert self.backend.output_head
        original_rows, target_indices = batch.extra[ORIGINAL_IDS], batch.target_indices
        packed = self.backend.pack_batch(original_rows.values, original_rows.lengths, None)
        original_ids = packed.ids
        losses = {}
        if target_count := len(target_indices):
            losses[TOKEN_LOSS], sampled_ids = self._run_generator(batch, target_indices, training=training)
            indices = self.to_padded_tensor(target_indices, target_count)
            packed.ids = original_ids.index_put((indices,), sampled_ids[:target_count])

        logits = self.backend.output_head.compute_logits(self.backend.get_encoder(training)(packed))[:, 0]
        weights = self.to_padded_tensor(batch.weights[DETECTION_LOSS].values, len(logits))
        is_replaced = (packed.ids != original_ids).float()  # a correct sample counts as original
        losses[DETECTION_LOSS] = F.binary_cross_entropy_with_logits(
            logits, is_replaced, weights, reduction="sum"
        )
        return losses

    def _run_generator(
        self, batch: Batch, target_indices: np.ndarray, *, training: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the generator's masked-LM loss, and its sample for each target followed by padding."""
        assert self._generator.output_head
        states = self._generator(batch.inputs.values, batch.inputs.lengths, target_indices, training=training)
        labels, weights, quantiles = (
            self.to_padded_tensor(array.values, len(states))
            for array in (batch.targets, batch.weights[TOKEN_LOSS], batch.extra[SAMPLE_QUANTILES])
        )
        return self._generator.output_head.compute_loss_and_samples(states, labels, weights, quantiles)


class Electra(MaskedLM):
    criterion_class = ElectraCriterion
    description = (
        "Of the selected tokens, 85% become the mask token and 15% stay. The model in the folder `generator` "
        "predicts them. This one is the discriminator, which tells its samples from the original tokens."
    )
    architecture_name = "ELECTRA"
    supported_models = "a run of --objective electra"
    supports_albert = False
    auto_class = "AutoModelForPreTraining"
    relative_cost = (1.3, 0.05)
    corruption_probabilities = (0.85, 0.0)

    def init_model(self, dimensions: ModelDimensions, tokenizer: Any, dropout: float) -> ModelBundle:
        def build_config(width: int) -> Any:
            arguments = build_bert_config(dimensions._replace(width=width), tokenizer, dropout)
            return ElectraConfig(**arguments, embedding_size=dimensions.width)

        # A third of the heads at base size, as in the paper. Otherwise a quarter, rounded up.
        generator_heads = ceil_div(dimensions.heads, 3 if dimensions.heads % 3 == 0 else 4)
        discriminator = ElectraForPreTraining(build_config(dimensions.width))
        generator = ElectraForMaskedLM(build_config(HEAD_SIZE * generator_heads))
        return _tie_embeddings(discriminator, generator, tokenizer)

    def supports_model(self, config: Any) -> bool:
        return is_discriminator(config)

    def adapt_model(self, source: ModelSource, model: Any, tokenizer: Any) -> ModelBundle:
        discriminator = replace(source, as_discriminator=True).load_model()
        if not model.get_input_embeddings().weight.equal(discriminator.get_input_embeddings().weight):
            raise ModelError(
                f"{source.label} and its generator have different embeddings, which training ties."
            )
        return _tie_embeddings(discriminator, model, tokenizer)

    def get_language_model(self, bundle: ModelBundle) -> Any:
        return bundle.auxiliary_modules[GENERATOR_DIRECTORY]

    def build_batch(self, context: ObjectiveContext, text: TextBatch, rng: np.random.Generator) -> Batch:
        batch = super().build_batch(context, text, rng)
        quantiles = batch.targets.with_values(rng.random(len(batch.targets.values)))
        return replace(
            batch,
            weights=batch.weights | {DETECTION_LOSS: context.get_loss_weights(text.rows)},
            extra={ORIGINAL_IDS: text.rows, SAMPLE_QUANTILES: quantiles},
        )

    def describe_example(self, example: Batch) -> str:
        return "The discriminator then reads the text with the generator's samples at these positions."


def _tie_embeddings(discriminator: Any, generator: Any, tokenizer: Any) -> ModelBundle:
    share_weights(generator.electra.embeddings, discriminator.electra.embeddings)
    generator.generator_lm_head.weight = discriminator.get_input_embeddings().weight
    return ModelBundle(discriminator, tokenizer, {GENERATOR_DIRECTORY: generator})
