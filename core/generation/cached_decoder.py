"""A causal model whose attention runs on a `KeyValueCache`, for one packed step at a time."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..nn.frozen_decoder import FrozenDecoder
from ..nn.weights import FrozenWeights
from .fused_modules import fuse_modules
from .key_value_cache import AttentionOptions, KeyValueCache
from .step_batch import StepBatch

_ATTENTION_NAME = "factlab_key_value_cache"
# Not every model passes keyword arguments on to its attention.
_attend_in_step: ContextVar[Callable[..., Tensor]] = ContextVar("attend_in_step")


def _run_attention(_module: nn.Module, *tensors: Tensor, **options: Any) -> tuple[Tensor, None]:
    """Implement transformers' attention interface: [1, heads, tokens, size] to [1, tokens, heads, size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in tensors[:3])
    return _attend_in_step.get()(query, key, value, options)[None], None


AttentionInterface.register(_ATTENTION_NAME, _run_attention)


class _SelectedRowsModule(nn.Module):
    """Runs a token-wise module only at `rows` of its input [1, tokens, width]. Its other outputs are 0."""

    rows: Tensor

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        output = torch.zeros_like(x)
        if len(self.rows):
            output[:, self.rows] = self.module(x[:, self.rows])
        return output


class CachedDecoder(FrozenDecoder):
    """Runs a model for which `supports_frozen_decoder` is true on the tokens of a `StepBatch`."""

    def __init__(self, model: Any, weights: FrozenWeights) -> None:
        super().__init__(model, None, weights)
        self.enable_gelu_kernel(min_tokens=1)  # attention loads numba anyway
        fuse_modules(self.body)
        self.body.config._attn_implementation = _ATTENTION_NAME
        # Later tokens need only the keys and values of the last layer.
        self._last_mlp = None
        if names := [name for name, _ in self.body.named_modules() if name.endswith(".mlp")]:
            self._last_mlp = _SelectedRowsModule(self.body.get_submodule(names[-1]))
            self.body.set_submodule(names[-1], self._last_mlp)

    def run_step(self, batch: StepBatch, cache: KeyValueCache) -> Tensor:
        """Add the tokens of `batch` to `cache`, and return the output layer's input at its `output_rows`."""
        if self._last_mlp:
            self._last_mlp.rows = batch.output_rows
        with _attend_in_step.set(partial(self._attend, batch, cache, count())):
            outputs = self.body(
                input_ids=batch.ids[None], position_ids=batch.positions[None], use_cache=False
            )
        return outputs[0][0, batch.output_rows]

    def _attend(
        self,
        batch: StepBatch,
        cache: KeyValueCache,
        layer_indices: count[int],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        arguments: dict[str, Any],
    ) -> Tensor:
        layer_index = next(layer_indices)
        scale = arguments.get("scaling") or query.shape[2] ** -0.5
        window = self._get_window(layer_index)
        options = AttentionOptions(scale, window, arguments.get("softcap"), arguments.get("s_aux"))
        return cache.attend(layer_index, batch, query, key, value, options)

    def _get_window(self, layer_index: int) -> int | None:
        config, windowed_layers = self.body.config, self._family.sliding_window
        if windowed_layers == "by_layer_type":
            return config.sliding_window if config.layer_types[layer_index] == "sliding_attention" else None
        return config.sliding_window if windowed_layers == "all_layers" else None
