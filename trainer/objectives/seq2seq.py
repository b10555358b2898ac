"""The base of T5's and BART's objectives: the encoder reads the inputs, the decoder predicts the targets."""

from torch import Tensor

from ...core.backends.seq2seq import Seq2SeqBackend
from ...core.models.precision import Precision
from ...core.training.bundle import ModelBundle
from .base import Objective
from .batch import TOKEN_LOSS, Batch
from .criterion import Criterion


class Seq2SeqCriterion(Criterion[Seq2SeqBackend]):
    def __init__(self, bundle: ModelBundle, precision: Precision, *, compiled: bool = False) -> None:
        super().__init__(Seq2SeqBackend(bundle.model, precision, compiled=compiled))

    def compute_losses(self, batch: Batch, *, training: bool) -> dict[str, Tensor]:
        decoder_inputs = batch.targets.shift_right(self.backend.start_id)
        states = self.backend(batch.inputs, decoder_inputs, training=training)
        return {TOKEN_LOSS: self.compute_token_loss(states, batch)}


class Seq2SeqObjective(Objective):
    criterion_class = Seq2SeqCriterion
    auto_class = "AutoModelForSeq2SeqLM"
    is_masked_lm = False
