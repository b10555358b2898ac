"""Training backends: a model's outputs at target positions, with gradients, on either path."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..models.precision import Precision
from ..nn.encoder import Encoder
from ..nn.families import get_causal_spec, get_encoder_spec
from ..nn.linear import Layer
from ..nn.output_head import OutputHead, ReferenceOutputHead
from ..nn.packing import PackedBatch, pad_to_multiple
from ..nn.specs import BodySpec, Linear
from ..nn.weights import TrainableWeights
from .base import OPTIMIZED_PATH, resolve_path_and_precision
from .padded_runner import PaddedRunner
from .reference import use_training_mode
from .reference_encoder import ReferenceEncoder

_MIN_ROW_MULTIPLE = 16
# Default limits on a micro-batch and its saved activations. On a CPU, a larger one is no faster.
_CPU_MICRO_BATCH_BYTES = 1e9
_CPU_MICRO_BATCH_TOKENS = 1280
_GPU_MEMORY_FRACTION = 0.4
_ACTIVATION_BYTES = 96  # per token, layer and hidden unit
_BYTES_PER_LOGIT = 12
_SEQ2SEQ_LAYER_FACTOR = 2.5  # an encoder layer, and a decoder layer with cross-attention
# On a CPU, a dropout rate this small runs the dropout kernel and drops nothing.
_CPU_CHECK_DROPOUT_SCALE = 1e-9

# The "check" modes disable dropout regardless of `training`. "check optimized" runs the training kernels.
BackendMode = Literal["optimized", "reference", "check optimized", "check reference"]


def get_row_multiple(token_count: int) -> int:
    """Return the multiple to pad a micro-batch to. It limits the number of shapes, for about 3% more work."""
    return _MIN_ROW_MULTIPLE * 2 ** min(2, token_count // 512)


class TrainingBackend:
    """The base of the training backends. In the reference modes, each runs the model's forward pass in fp32.

    `model` must be fp32 and on its device. `output_layer` is None if the model has no optimized path.

    Attributes:
        path, precision: The effective values in the current mode.
        output_head: Maps the backend's outputs to logits or a loss. None if they already are logits.
        max_micro_batch_tokens: The default limit on a micro-batch, estimated from the device's memory.
        state_pairs: In "check optimized" mode, each call's (evaluation, training) hidden states.
    """

    def __init__(
        self, model: Any, precision: Precision, output_layer: Linear | None, *, compiled: bool
    ) -> None:
        self.model = model
        self.device = model.device
        self.is_compiled = compiled
        self.fallback_reason: str | None = None
        self._output_layer = output_layer
        self._requested_precision = precision
        self.set_mode("optimized")

    def set_mode(self, mode: BackendMode) -> None:
        layer = self._output_layer
        self._is_checking = mode.startswith("check")
        self._is_reference = mode.endswith("reference")
        path, precision = resolve_path_and_precision(
            self._requested_precision,
            is_optimized=layer is not None and not self._is_reference,
            allows_autocast=not self._is_reference,
        )
        self.path: str = path
        self.precision: Precision = precision
        self.max_micro_batch_tokens = _estimate_micro_batch_tokens(self.model, is_optimized=self.is_optimized)
        self.output_head: OutputHead | None = None
        if layer is not None and self._is_reference:
            self.output_head = ReferenceOutputHead(layer)
        elif layer is not None:
            self.output_head = OutputHead(layer, precision, compiled=self.is_compiled)
        # Encoders are built on first use, so that the self-check catches a failure to build one.
        self._encoders: dict[tuple[int, bool], Encoder] = {}
        self.state_pairs: list[tuple[Tensor, Tensor]] = []

    @property
    def is_optimized(self) -> bool:
        return self.path == OPTIMIZED_PATH

    def fall_back(self, reason: str) -> None:
        """Switch to the reference path, because a self-check failed with `reason`."""
        self.fallback_reason = reason
        self.set_mode("reference")

    def pack_batch(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        target_positions: np.ndarray | None,
        token_types: np.ndarray | None = None,
    ) -> PackedBatch:
        multiple = get_row_multiple(len(ids))
        return PackedBatch(ids, lengths, target_positions, self.device, multiple, token_types)

    def pad_positions(self, target_positions: np.ndarray, token_count: int) -> np.ndarray:
        """Pad `target_positions` as `pack_batch` does for a batch of `token_count` tokens."""
        return pad_to_multiple(target_positions, get_row_multiple(token_count))

    def get_layer(self, module: Any) -> Layer:
        """Return a trainable module outside the model's blocks as this path runs it, with fp32 output."""
        if self._is_reference:
            return module
        return TrainableWeights(self.device, self.precision).build_layer(module)

    def describe_hardware(self, world_size: int) -> str:
        """Return the description that checkpoints store, such as "1 x CPU (fp32, tuned path)"."""
        device = self.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        return f"{world_size} x {name} ({self.precision}, {self.path} path)"

    def _has_dropout(self, training: bool) -> bool:
        return training and not self._is_checking

    def _get_dropout_scale(self, training: bool) -> float:
        if self._is_checking:
            return _CPU_CHECK_DROPOUT_SCALE if self.device.type == "cpu" else 0.0
        return float(training)

    def _get_optimized_encoder(self, spec: BodySpec, training: bool, *, compiled: bool = False) -> Encoder:
        key = (id(spec), training)
        if key not in self._encoders:
            weights = TrainableWeights(self.device, self.precision)
            dropout_scale = self._get_dropout_scale(training)
            encoder: Encoder
            if self._is_checking:
                encoder = _CrossCheckedEncoder(spec, weights, dropout_scale, compiled, self.state_pairs)
            else:
                encoder = Encoder(spec, weights, dropout_scale=dropout_scale, compiled=compiled and training)
            self._encoders[key] = encoder
        return self._encoders[key]


class _CrossCheckedEncoder(Encoder):
    """Also runs the evaluation kernels, which have no gradients, and adds both outputs to `state_pairs`."""

    def __init__(
        self,
        spec: BodySpec,
        weights: TrainableWeights,
        dropout_scale: float,
        compiled: bool,
        state_pairs: list[tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__(spec, weights, dropout_scale=dropout_scale, compiled=compiled)
        self._evaluation_encoder = Encoder(spec, weights)
        self._state_pairs = state_pairs

    def run_body(self, *args: Any, **kwargs: Any) -> Tensor:
        with torch.no_grad():
            evaluation_states = self._evaluation_encoder.run_body(*args, **kwargs)
        states = super().run_body(*args, **kwargs)
        self._state_pairs.append((evaluation_states, states.detach()))
        return states


class EncoderTrainingBackend(TrainingBackend):
    """Trains a model with a single stack: masked, causal, a classifier or a span model.

    With `allows_padding=False`, the reference path batches only sequences of equal length.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        precision: Precision,
        *,
        compiled: bool = False,
        allows_padding: bool = True,
    ) -> None:
        self._spec = get_encoder_spec(model) or get_causal_spec(model)
        super().__init__(model, precision, self._spec.output_layer if self._spec else None, compiled=compiled)
        self._runner = PaddedRunner(model, tokenizer, allows_padding=allows_padding)

    def __call__(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        target_positions: np.ndarray,
        *,
        training: bool,
        embedding_offsets: Tensor | None = None,
        token_types: np.ndarray | None = None,
    ) -> Tensor:
        """Return the input of `output_head` or, if that is None, the logits: a row per target, then padding.

        A span model's two logits are its start and end.

        Args:
            ids: The concatenated sequences.
            target_positions: Increasing indices into `ids`. For a classifier, each sequence's first token.
            training: Whether to apply dropout.
            embedding_offsets: [tokens, width], added to the word embeddings to obtain their gradient.
        """
        if self._spec:
            batch = self.pack_batch(ids, lengths, target_positions, token_types)
            return self.get_encoder(training)(batch, embedding_offsets)
        token_inputs = {} if token_types is None else {"token_type_ids": token_types}
        with (
            use_training_mode(self.model, training=self._has_dropout(training)),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16"),
        ):
            return self._runner.run(
                self._runner.compute_logits, ids, lengths, target_positions, embedding_offsets, token_inputs
            )

    def get_encoder(self, training: bool) -> Encoder | ReferenceEncoder:
        """Return the stack for the current mode. `output_head` must not be None."""
        assert self._spec
        if self._is_reference:
            return ReferenceEncoder(self._runner, self._spec, training=self._has_dropout(training))
        return self._get_optimized_encoder(self._spec, training, compiled=self.is_compiled)


def _estimate_micro_batch_tokens(model: Any, *, is_optimized: bool) -> int:
    config, device = model.config.get_text_config(), model.device
    layer_count = getattr(config, "num_hidden_layers", 12)
    if getattr(model.config, "is_encoder_decoder", False):
        layer_count *= _SEQ2SEQ_LAYER_FACTOR
    bytes_per_token = layer_count * getattr(config, "hidden_size", 768) * _ACTIVATION_BYTES
    if not is_optimized and model.get_output_embeddings() is not None:  # it has logits at every position
        bytes_per_token += config.vocab_size * _BYTES_PER_LOGIT
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        return int(_GPU_MEMORY_FRACTION * total_bytes / bytes_per_token)
    return max(1, min(_CPU_MICRO_BATCH_TOKENS, int(_CPU_MICRO_BATCH_BYTES / bytes_per_token)))
