"""Logits of classifiers and span models: with gradients for a batch, or frozen for an entire dataset.

`per_token` selects a row of logits for each token (span models) instead of each sequence (classifiers).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..data.encoding import ModelInputs
from ..data.samplers import compute_row_positions
from ..models.precision import Precision, disable_mixed_precision
from ..nn.encoder import Encoder
from ..nn.families import get_encoder_spec
from ..nn.packing import PackedBatch
from ..nn.specs import EncoderSpec
from ..nn.weights import FrozenWeights
from .checks.inputs import build_check_sequences
from .checks.self_check import InferenceCheck, compute_mean_norm
from .memory import create_optimized_batch_limit
from .predictor import check_finite
from .reference import cast_to_fp32, get_reference_model
from .selection import select_backend
from .trainable import EncoderTrainingBackend


def compute_head_logits(
    backend: EncoderTrainingBackend,
    inputs: ModelInputs,
    rows: np.ndarray,
    *,
    per_token: bool,
    training: bool,
) -> Tensor:
    """Return the fp32 logits [sequences or tokens, classes] of `rows` of `inputs`, with gradients."""
    outputs = _run_training_backend(backend, inputs, rows, per_token, training)
    return backend.output_head.compute_logits(outputs) if backend.output_head else outputs.float()


def _run_training_backend(
    backend: EncoderTrainingBackend,
    inputs: ModelInputs,
    rows: np.ndarray,
    per_token: bool,
    training: bool,
) -> Tensor:
    ids, lengths, token_types = inputs.pack(rows)
    positions = _get_target_positions(lengths, per_token)
    return backend(ids, lengths, positions, training=training, token_types=token_types)[: len(positions)]


def _get_target_positions(lengths: np.ndarray, per_token: bool) -> np.ndarray:
    """Return the packed index of every token, or of each sequence's first token."""
    return np.arange(lengths.sum()) if per_token else lengths.cumsum() - lengths


class HeadPredictor:
    """Computes a frozen model's logits, and never modifies it. The attributes are those of `Predictor`."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device, precision: Precision) -> None:
        spec = get_encoder_spec(model)

        def build_reference() -> _HeadBackend:
            return _ReferenceHeadBackend(cast_to_fp32(model, device), tokenizer)

        selection = select_backend(
            build_optimized=partial(_PackedHeadBackend, spec, device, precision) if spec else None,
            build_check=partial(_HeadCheck, model, tokenizer, device, precision),
            build_reference=build_reference,
            device=device,
            precision=precision,
        )
        self._device = device
        self._batch_limit = create_optimized_batch_limit(device)
        self._backend = selection.backend
        self.path: str = selection.path
        self.precision: Precision = selection.precision
        self.fallback_reason = selection.fallback_reason

    @torch.no_grad()
    def compute_logits(
        self, inputs: ModelInputs, on_progress: Callable[[int], None], *, per_token: bool
    ) -> np.ndarray:
        """Return [sequences or tokens, classes] in the order of `inputs`.

        `on_progress` is called with the token count of each finished batch.

        Raises:
            ModelError: If a logit is NaN or infinite.
        """
        order = np.argsort(-inputs.lengths, kind="stable")
        sorted_lengths = inputs.lengths[order]
        chunks = []

        def run_batch(span: slice) -> None:
            chunks.append(self._backend.compute_logits(inputs, order[span], per_token))
            on_progress(int(sorted_lengths[span].sum()))

        with disable_mixed_precision(self._device):
            self._batch_limit.run_batches(sorted_lengths.tolist(), run_batch)
        sorted_logits = check_finite(torch.cat(chunks)).cpu().numpy()
        output_rows = order
        if per_token:
            starts = inputs.lengths.cumsum() - inputs.lengths
            output_rows = starts[order].repeat(sorted_lengths) + compute_row_positions(sorted_lengths)
        logits = np.empty_like(sorted_logits)
        logits[output_rows] = sorted_logits
        return logits


class _HeadBackend(Protocol):
    def compute_logits(self, inputs: ModelInputs, rows: np.ndarray, per_token: bool) -> Tensor:
        """Return the fp32 logits [sequences or tokens, classes] of `rows` of `inputs`, as one batch."""


class _HeadOutputs(NamedTuple):
    states: Tensor  # the output layer's input
    logits: Tensor


class _PackedHeadBackend(_HeadBackend):
    def __init__(self, spec: EncoderSpec, device: torch.device, precision: Precision) -> None:
        weights = FrozenWeights(device, precision)
        self._device = device
        self._encoder = Encoder(spec, weights)
        self._output_layer = weights.build_standalone_linear(spec.output_layer)

    def compute_logits(self, inputs: ModelInputs, rows: np.ndarray, per_token: bool) -> Tensor:
        return self.compute_outputs(inputs, rows, per_token).logits

    def compute_outputs(self, inputs: ModelInputs, rows: np.ndarray, per_token: bool) -> _HeadOutputs:
        ids, lengths, token_types = inputs.pack(rows)
        positions = _get_target_positions(lengths, per_token)
        batch = PackedBatch(ids, lengths, positions, self._device, token_types=token_types)
        states = self._encoder(batch)
        return _HeadOutputs(states[: batch.target_count], self._output_layer(states)[: batch.target_count])


class _ReferenceHeadBackend(_HeadBackend):
    def __init__(self, fp32_model: Any, tokenizer: Any) -> None:
        self._backend = EncoderTrainingBackend(fp32_model, tokenizer, "fp32", allows_padding=False)
        self._backend.set_mode("reference")

    def compute_logits(self, inputs: ModelInputs, rows: np.ndarray, per_token: bool) -> Tensor:
        return compute_head_logits(self._backend, inputs, rows, per_token=per_token, training=False)

    def compute_outputs(self, inputs: ModelInputs, rows: np.ndarray, per_token: bool) -> _HeadOutputs:
        """Return the states too, which requires a model that has an optimized path."""
        assert self._backend.output_head
        states = _run_training_backend(self._backend, inputs, rows, per_token, training=False)
        return _HeadOutputs(states, self._backend.output_head.compute_logits(states))


class _HeadCheck(InferenceCheck[_PackedHeadBackend, _HeadOutputs]):
    """Also compares the hidden states, because a faulty kernel can match one or two logits by chance."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device, precision: Precision) -> None:
        super().__init__("head", [model], device, precision)
        self._model = model
        self._tokenizer = tokenizer
        self._is_per_token = not type(model).__name__.endswith("ForSequenceClassification")

    def compute_expected(self) -> _HeadOutputs:
        reference = _ReferenceHeadBackend(get_reference_model(self._model), self._tokenizer)
        inputs, compared_rows = self._build_inputs()
        return reference.compute_outputs(inputs, compared_rows, self._is_per_token)

    def compare_outputs(self, backend: _PackedHeadBackend, expected: _HeadOutputs) -> None:
        inputs, compared_rows = self._build_inputs()
        rows = np.arange(len(inputs))
        actual = backend.compute_outputs(inputs, rows, self._is_per_token)
        output_rows = rows.repeat(inputs.lengths) if self._is_per_token else rows
        indices = np.flatnonzero(np.isin(output_rows, compared_rows)).tolist()
        self.require_states_close(actual.states[indices], expected.states)
        # Logits near 0 are differences of larger terms, so the scale is at least 1 per column.
        scale = compute_mean_norm(expected.logits).clamp(min=expected.logits.shape[1] ** 0.5)
        self.require_close("logits", actual.logits[indices], expected.logits, scale)

    def _build_inputs(self) -> tuple[ModelInputs, np.ndarray]:
        """Return the inputs, and the rows on which the reference runs."""
        sequences, compared_indices = build_check_sequences(self._model, self._tokenizer)
        lengths = np.array(list(map(len, sequences)))
        token_types = None
        if getattr(self._model.config, "type_vocab_size", 0) > 1:
            is_second_half = compute_row_positions(lengths) > lengths.repeat(lengths) // 2
            token_types = is_second_half.astype(np.int8)
        starts = lengths.cumsum() - lengths
        inputs = ModelInputs(np.concatenate(sequences), token_types, starts[:, None], lengths[:, None])
        return inputs, np.array(compared_indices)
