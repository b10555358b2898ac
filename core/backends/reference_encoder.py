"""The interface of `Encoder` on a model's unmodified forward pass, so that any objective can fall back."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..data.samplers import compute_row_positions
from ..nn.packing import PackedBatch
from ..nn.specs import EncoderSpec
from .padded_runner import PaddedFunction, PaddedRunner
from .reference import compute_output_layer_input, use_training_mode


class ReferenceEncoder:
    """Implements the methods of `Encoder` in fp32. `training` enables dropout."""

    def __init__(self, runner: PaddedRunner, spec: EncoderSpec, *, training: bool) -> None:
        self._runner = runner
        self._model = runner.model
        self._spec = spec
        self._training = training

    def __call__(self, batch: PackedBatch, embedding_offsets: Tensor | None = None) -> Tensor:
        return self._run_padded(self._compute_output_layer_input, batch, embedding_offsets)

    def run_body(self, batch: PackedBatch) -> Tensor:
        with use_training_mode(self._model, training=self._training):
            return self._run_padded(lambda inputs: self._model.base_model(**inputs)[0], batch, None)

    def run_head(self, hidden: Tensor) -> Tensor:
        with use_training_mode(self._model, training=self._training):
            for layer in self._spec.head_layers:
                hidden = layer(hidden)
        return hidden

    def _compute_output_layer_input(self, inputs: dict[str, Tensor]) -> Tensor:
        states = compute_output_layer_input(
            self._model, self._spec.output_layer, inputs, training=self._training
        )
        is_pooled = states.ndim == 2
        return states[:, None].expand(-1, inputs["input_ids"].shape[1], -1) if is_pooled else states

    def _run_padded(
        self, function: PaddedFunction, batch: PackedBatch, embedding_offsets: Tensor | None
    ) -> Tensor:
        token_count = int(batch.lengths.sum())

        def to_array(values: Tensor) -> np.ndarray:
            return values[:token_count].cpu().numpy()

        token_inputs = {} if batch.token_types is None else {"token_type_ids": to_array(batch.token_types)}
        positions = to_array(batch.positions)
        if not np.array_equal(positions, compute_row_positions(batch.lengths)):
            token_inputs["position_ids"] = positions + self._spec.position_offset
        states = self._runner.run(
            function,
            to_array(batch.ids),
            batch.lengths,
            np.arange(token_count),
            embedding_offsets,
            token_inputs,
        )
        if batch.target_positions is None:
            return F.pad(states, (0, 0, 0, len(batch.ids) - token_count))
        return states.index_select(0, batch.target_positions)
