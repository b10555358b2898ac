"""Builds layers from a model's weights: prepared once for inference, or read at each call for training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.precision import Precision
from .lazy_weight import LazyWeight, load_stored, move_weight, upcast_weight
from .linear import Layer, build_frozen_linear, get_gelu_approximation, get_matmul_dtype
from .module_views import build_fp32_view
from .specs import Linear, LinearView
from .stored_matrix import CopyBudget, StoredMatrix

MAX_COPY_BYTES = 768 * 2**20  # the blocks of bert-large or gpt2-medium in 16 bits
MAX_OUTPUT_COPY_BYTES = 192 * 2**20  # the output layer of gpt2 in fp32


class Weights(ABC):
    """A factory of layers on `device`. `precision` is that of the blocks' matrix multiplications."""

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self.device = device
        self.precision = precision

    @abstractmethod
    def get_tensor(self, weight: Tensor) -> Tensor:
        """Return `weight` in fp32 on the device. It may be a copy, so this is for small tensors."""

    @abstractmethod
    def build_embedding(self, embedding: nn.Embedding) -> Layer:
        """Return a function from token ids to a new fp32 tensor with their rows of `embedding.weight`."""

    @abstractmethod
    def build_linear(
        self, layers: Sequence[Linear], precision: Precision, activation: Layer | None = None
    ) -> Layer:
        """Fuse `layers`, which share an input, into one layer that concatenates their outputs."""

    @abstractmethod
    def build_standalone_linear(self, layer: Linear) -> Layer:
        """Return a linear layer for use outside the blocks. Its output is fp32."""

    def get_optional_tensor(self, weight: Tensor | None) -> Tensor | None:
        return None if weight is None else self.get_tensor(weight)

    def build_layer(self, module: Any) -> Layer:
        """Return a function that computes `module`, a norm, linear layer or activation, with fp32 output."""
        if isinstance(module, nn.LayerNorm):
            weight, bias = self.get_optional_tensor(module.weight), self.get_optional_tensor(module.bias)
            shape, epsilon = module.normalized_shape, module.eps
            return lambda x: F.layer_norm(x, shape, weight, bias, epsilon)
        return self.build_standalone_linear(module) if isinstance(module, nn.Linear) else module


class FrozenWeights(Weights):
    """Builds one backend's inference layers from weights in any floating-point dtype.

    The layers share the model's matrices. They keep converted copies only if all of those together fit in
    `max_copy_bytes` (by default `MAX_COPY_BYTES`), and otherwise convert a chunk at a time at each call. The
    results are identical.
    """

    def __init__(self, device: torch.device, precision: Precision, max_copy_bytes: int | None = None) -> None:
        super().__init__(device, precision)
        self._budget = CopyBudget(MAX_COPY_BYTES if max_copy_bytes is None else max_copy_bytes)

    def get_tensor(self, weight: Tensor) -> Tensor:
        return load_stored(weight.detach()).to(self.device, torch.float32)

    def build_embedding(self, embedding: nn.Embedding) -> Layer:
        weight = upcast_weight(embedding.weight, self.device)
        return lambda ids: F.embedding(ids, weight)

    def build_linear(
        self, layers: Sequence[Linear], precision: Precision, activation: Layer | None = None
    ) -> Layer:
        matrix = StoredMatrix([self._get_matrix(layer, precision) for layer in layers])
        bias = None
        if layers[0].bias is not None:
            bias = torch.cat([self.get_tensor(cast(Tensor, layer.bias)) for layer in layers])
        return build_frozen_linear(matrix, bias, activation, precision, self._budget)

    def build_standalone_linear(self, layer: Linear) -> Layer:
        return self.build_linear([layer], "fp32")

    def build_output_layer(self, layer: Linear, token_ids: Tensor | None) -> Layer:
        """Return a function from [rows, width] to the fp32 logits of `token_ids`, or of the vocabulary."""
        matrix = StoredMatrix([self._get_matrix(layer, "fp32")], token_ids)
        bias = self.get_optional_tensor(layer.bias)
        if bias is not None and token_ids is not None:
            bias = bias[token_ids]
        return build_frozen_linear(matrix, bias, None, "fp32", CopyBudget(MAX_OUTPUT_COPY_BYTES))

    def build_layer(self, module: Any) -> Layer:
        layer = super().build_layer(module)
        if isinstance(layer, nn.Module) and layer.state_dict():  # such as an RMSNorm
            return cast(Layer, build_fp32_view(layer, self.device).eval())
        return layer

    def _get_matrix(self, layer: Linear, precision: Precision) -> Tensor:
        """Return the weight of `layer` on the device, in its stored dtype unless it is copied anyway."""
        weight, dtype = layer.weight, get_matmul_dtype(precision)
        if isinstance(layer, LinearView) and not (weight._is_view() or isinstance(weight, nn.Parameter)):
            # It is computed at each access, so keeping it would bypass the budget.
            return LazyWeight(lambda: load_stored(layer.weight.detach()), weight, self.device, weight.dtype)
        needs_copy = weight.device != self.device and not isinstance(weight, LazyWeight)
        if needs_copy and dtype.itemsize <= weight.dtype.itemsize:
            return weight.detach().to(self.device, dtype)
        return move_weight(weight, self.device)


class TrainableWeights(Weights):
    """Reads the model's parameters at each call. They must be fp32 on the device."""

    def get_tensor(self, weight: Tensor) -> Tensor:
        return weight

    def build_embedding(self, embedding: nn.Embedding) -> Layer:
        # On a CPU, a dense gradient for the entire vocabulary would take 5% of a training step.
        return lambda ids: F.embedding(ids, embedding.weight, embedding.padding_idx, sparse=ids.is_cpu)

    def build_linear(
        self, layers: Sequence[Linear], precision: Precision, activation: Layer | None = None
    ) -> Layer:
        dtype = get_matmul_dtype(precision)
        gelu_approximation = get_gelu_approximation(activation)
        apply_linear: Any = F.linear
        if precision == "int16":
            from .kernels.int16 import Int16Linear

            apply_linear = Int16Linear.apply

        def run_layer(x: Tensor) -> Tensor:
            weight, bias = _concatenate_layers(layers)
            output = apply_linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
            if gelu_approximation:
                return F.gelu(output, approximate=gelu_approximation)
            return output if activation is None else activation(output)

        return run_layer

    def build_standalone_linear(self, layer: Linear) -> Layer:
        linear = self.build_linear([layer], self.precision)
        return lambda x: linear(x).float()


def _concatenate_layers(layers: Sequence[Linear]) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias of a layer whose output concatenates those of `layers`."""
    if len(layers) == 1:
        return layers[0].weight, layers[0].bias
    bias = None if layers[0].bias is None else torch.cat([cast(Tensor, layer.bias) for layer in layers])
    return torch.cat([layer.weight for layer in layers]), bias
