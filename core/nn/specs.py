"""Descriptions of a model's architecture for the optimized path.

A spec refers to the submodules of a transformers model, and copies no weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .linear import Layer

_STANDARD_MODULE_PREFIXES = (
    "torch.nn.modules.",
    "transformers.models.",
    "transformers.activ",
    "transformers.pytorch_utils",
)
# transformers leaves these hooks on a model, for gradient checkpointing and for `output_hidden_states`.
_PASSIVE_HOOK_NAMES = ("make_inputs_require_grads", "output_capturing_hook")


@dataclass(frozen=True)
class LinearView:
    """A linear layer whose weight is stored in another shape. The view is recomputed at each access."""

    get_weight: Callable[[], Tensor]  # [out_features, in_features]
    bias: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        return self.get_weight()


type Linear = nn.Linear | LinearView


@dataclass(frozen=True, kw_only=True)
class CrossAttentionSpec:
    query: Linear
    key_value: tuple[Linear, ...]
    out: Linear
    norm: nn.Module


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """A transformer block. The outputs of a tuple of linear layers are concatenated."""

    query_key_value: tuple[Linear, ...]
    attention_out: Linear
    attention_norm: nn.Module
    expand: tuple[Linear, ...]  # the feed-forward network's up projection
    activation: Layer
    contract: Linear  # its down projection
    feed_forward_norm: nn.Module
    head_size: int
    attention_dropout: float  # on the attention probabilities
    attention_out_dropout: float = 0.0
    expanded_dropout: float = 0.0
    contracted_dropout: float = 0.0
    norm_first: bool = False  # pre-norm instead of post-norm
    gated: bool = False  # the activation of the first half of `expand` is multiplied by the second half
    window: int | None = None  # tokens that a query attends to on each side
    rotary_frequencies: Tensor | None = None
    attention_scale: float | None = None  # None means 1 / sqrt(head_size)
    cross_attention: CrossAttentionSpec | None = None


@dataclass(frozen=True, kw_only=True)
class BodySpec:
    """A stack from the embeddings up to, but excluding, the output layer.

    `embedding_layers` and `head_layers` list norms, dropouts, linear layers and activations in order.
    """

    word_embeddings: nn.Embedding
    embedding_scale: float = 1.0  # multiplies the word embeddings
    position_embeddings: nn.Embedding | None = None
    position_offset: int = 0  # the row of `position_embeddings` for a sequence's first token
    token_type_embeddings: nn.Embedding | None = None
    embedding_layers: list[Any]
    blocks: list[BlockSpec]
    final_norm: nn.Module | None = None
    is_causal: bool = False
    position_bias: Callable[[int, int], Tensor] | None = None  # lengths -> [1, heads, queries, keys]
    uses_mean_pooling: bool = False  # the head's input is each sequence's mean state, not its targets'
    head_layers: list[Any] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(BodySpec):
    """A stack with its output layer."""

    output_layer: Linear

    @classmethod
    def from_body(cls, body: BodySpec, output_layer: Linear, **overrides: Any) -> EncoderSpec:
        return cls(**vars(body) | overrides, output_layer=output_layer)


def is_unmodified(model: nn.Module) -> bool:
    """Return whether `model` has no adapters, quantized layers, hooks or replaced `forward` methods.

    Each of these changes the output in a way that a spec does not capture.
    """
    return all(map(_is_standard_module, model.modules()))


def _is_standard_module(module: nn.Module) -> bool:
    return (
        type(module).__module__.startswith(_STANDARD_MODULE_PREFIXES)
        and not module._forward_pre_hooks
        and all(map(_is_passive_hook, module._forward_hooks.values()))
        and "forward" not in vars(module)
    )


def _is_passive_hook(hook: Any) -> bool:
    is_from_transformers = str(getattr(hook, "__module__", "")).startswith("transformers.")
    return is_from_transformers and getattr(hook, "__name__", "") in _PASSIVE_HOOK_NAMES
