"""A causal model for inference: its body with optimized linear layers, its masks and its output layer."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .attention import MIN_TOKENS_FOR_NUMBA, to_additive_mask
from .families import get_causal_family
from .frozen_copy import build_frozen_copy
from .specs import is_unmodified
from .weights import FrozenWeights

_OUTPUT_ROW_MULTIPLE = 16  # oneDNN compiles a kernel for each shape


def supports_frozen_decoder(model: Any) -> bool:
    """Return whether `model` is an unmodified, dense and causal model of a `CausalFamily`."""
    if get_causal_family(model.config) is None or not is_unmodified(model):
        return False
    body = model.get_decoder()
    is_causal = all(getattr(part, "is_causal", True) for part in (body.config, *body.modules()))
    return is_causal and not getattr(body.config, "enable_moe_block", False)


class _TanhGelu(nn.Module):
    """The tanh GELU, ten times as fast as torch's on a CPU. It may overwrite its input."""

    def __init__(self, min_tokens: int) -> None:
        super().__init__()
        self._min_tokens = min_tokens

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.shape[:-1].numel() < self._min_tokens:
            return F.gelu(x, approximate="tanh")
        from .kernels.elementwise import apply_tanh_gelu

        return apply_tanh_gelu(x)


class FrozenDecoder:
    """Runs a model for which `supports_frozen_decoder` is true, under any attention pattern.

    Attributes:
        body: The frozen copy of the text model, without the output layer or any vision or audio tower.
    """

    def __init__(self, model: Any, token_ids: Tensor | None, weights: FrozenWeights) -> None:
        family = get_causal_family(model.config)
        assert family
        self._family = family
        self.body = build_frozen_copy(model.get_decoder(), weights)
        if not self.body._supports_sdpa:  # it has no soft-capping (Gemma 2) and no attention sinks
            self.body.config._attn_implementation = "eager"
        layer = model.get_output_embeddings()
        self._output_layer = weights.build_output_layer(layer, token_ids)

    def compute_states(
        self,
        ids: Tensor,
        positions: Tensor,
        is_visible: Tensor,
        key_positions: Tensor | None = None,
        cache: Any = None,
    ) -> Tensor:
        """Return the output layer's fp32 input at each token: [rows, queries, width].

        Args:
            ids: [rows, queries].
            positions: [rows, queries], each token's index in its own sequence.
            is_visible: [rows, queries, keys], before any sliding window. A query needs a visible key.
            key_positions: [rows, keys], if the keys are not the queries.
            cache: A transformers cache, which must return every key for sliding-window layers too.
        """
        mask = self._build_mask(is_visible, positions, positions if key_positions is None else key_positions)
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask}
        return self.body(**inputs, cache=cache, use_cache=cache is not None)[0]

    def compute_logits(self, states: Tensor) -> Tensor:
        """Map `states` [rows, width] to fp32 logits [rows, columns], after any scaling or soft-capping."""
        padded_states = F.pad(states, (0, 0, 0, -len(states) % _OUTPUT_ROW_MULTIPLE))
        return self.transform_logits(self._output_layer(padded_states)[: len(states)])

    def transform_logits(self, logits: Tensor) -> Tensor:
        """Apply any scaling or soft-capping to the output layer's output, which may be overwritten."""
        return self._family.transform_logits(logits, self.body.config)

    def enable_gelu_kernel(self, min_tokens: int = MIN_TOKENS_FOR_NUMBA) -> None:
        """Replace the body's tanh GELUs with `_TanhGelu`, whose kernel runs from `min_tokens` on."""
        for name, module in list(self.body.named_modules(remove_duplicate=False)):
            if isinstance(module, nn.GELU) and module.approximate == "tanh":
                self.body.set_submodule(name, _TanhGelu(min_tokens))

    def _build_mask(
        self, is_visible: Tensor, query_positions: Tensor, key_positions: Tensor
    ) -> Tensor | dict[str, Tensor]:
        """Return an additive mask [rows, 1, queries, keys], or one for each layer type."""
        config = self.body.config
        windowed_layers = self._family.sliding_window

        def build_window_mask() -> Tensor:
            is_in_window = query_positions[:, :, None] - key_positions[:, None] < config.sliding_window
            return to_additive_mask(is_visible & is_in_window)[:, None]

        if windowed_layers == "all_layers" and config.sliding_window is not None:
            return build_window_mask()
        full_mask = to_additive_mask(is_visible)[:, None]
        if windowed_layers == "by_layer_type" and "sliding_attention" in config.layer_types:
            return {"full_attention": full_mask, "sliding_attention": build_window_mask()}
        return full_mask
