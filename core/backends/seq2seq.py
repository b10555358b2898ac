"""The training backend of seq2seq models."""

from typing import Any

from torch import Tensor

from ..data.ragged import RaggedArray
from ..errors import ModelError
from ..models.precision import Precision
from ..nn.families import get_seq2seq_specs
from ..nn.output_head import OutputHead
from .padding import build_attention_mask, pad_rows, unpad_rows
from .reference import compute_output_layer_input
from .trainable import TrainingBackend


class Seq2SeqBackend(TrainingBackend):
    """Trains a T5 or BART model. `start_id` is the decoder's first input token."""

    output_head: OutputHead

    def __init__(self, model: Any, precision: Precision, *, compiled: bool = False) -> None:
        specs = get_seq2seq_specs(model)
        if specs is None:
            raise ModelError("Training needs an unmodified T5 or BART, without adapters, hooks or LayerDrop.")
        start_id = getattr(model.config, "decoder_start_token_id", None)
        if start_id is None:
            raise ModelError("The model's config has no decoder_start_token_id.")
        self.start_id: int = start_id
        self._encoder_spec, self._decoder_spec = specs
        super().__init__(model, precision, self._decoder_spec.output_layer, compiled=compiled)

    def __call__(self, input_ids: RaggedArray, decoder_input_ids: RaggedArray, *, training: bool) -> Tensor:
        """Return the input of `output_head` at each decoder token: [tokens, width], possibly padded."""
        if self._is_reference:
            return self._compute_reference_states(input_ids, decoder_input_ids, training)
        encoder_batch = self.pack_batch(input_ids.values, input_ids.lengths, None)
        decoder_batch = self.pack_batch(decoder_input_ids.values, decoder_input_ids.lengths, None)
        encoder_states = self._get_optimized_encoder(self._encoder_spec, training)(encoder_batch)
        decoder = self._get_optimized_encoder(self._decoder_spec, training)
        return decoder(decoder_batch, encoder_output=(encoder_states, encoder_batch))

    def _compute_reference_states(
        self, input_ids: RaggedArray, decoder_input_ids: RaggedArray, training: bool
    ) -> Tensor:
        inputs = {
            "input_ids": pad_rows(input_ids, self.device),
            "attention_mask": build_attention_mask(input_ids, self.device),
            "decoder_input_ids": pad_rows(decoder_input_ids, self.device),  # the causal mask covers padding
            "use_cache": False,
        }
        states = compute_output_layer_input(
            self.model, self.model.lm_head, inputs, training=self._has_dropout(training)
        )
        return unpad_rows(states, decoder_input_ids)
