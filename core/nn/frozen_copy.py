"""A copy of a transformers module for inference, whose linear layers are the optimized ones."""

from typing import Any

from torch import Tensor, nn
lazy from transformers.pytorch_utils import Conv1D

from .linear import Layer, get_gelu_approximation
from .module_views import build_fp32_view
from .specs import Linear, LinearView
from .weights import FrozenWeights


class _FrozenLinearModule(nn.Module):
    """Adapts a `Layer` on [rows, width] to any leading dimensions, with fp32 output."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self._layer(x.flatten(0, -2)).float().unflatten(0, x.shape[:-1])


def build_frozen_copy(base_model: Any, weights: FrozenWeights) -> Any:
    """Copy `base_model` with optimized linear layers and GELUs. It shares the matrices, and runs in fp32."""
    replacements: dict[int, Any] = {}
    for module in base_model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            layer = weights.build_linear([_view_as_linear(module)], weights.precision)
            replacements[id(module)] = _FrozenLinearModule(layer)
        elif approximation := get_gelu_approximation(module):
            replacements[id(module)] = nn.GELU(approximation)
    optimized_model = build_fp32_view(base_model, weights.device, replacements).eval()
    optimized_model.config._attn_implementation = "sdpa"
    return optimized_model


def _view_as_linear(module: Any) -> Linear:
    return module if isinstance(module, nn.Linear) else LinearView(lambda: module.weight.T, module.bias)
