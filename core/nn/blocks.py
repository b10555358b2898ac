"""One transformer block on packed tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from .attention import select_attention_kernel
from .kernels.dropout import dropout
from .linear import get_matmul_dtype
from .packing import PackedBatch
from .padded_attention import AttentionMask
from .specs import BlockSpec
from .weights import Weights


class CrossAttentionInput(NamedTuple):
    """The encoder output that a seq2seq model's decoder attends to."""

    states: Tensor  # [encoder tokens, width]
    mask: AttentionMask
    is_projected: bool = False  # whether `states` is already the output of the block's `cross_key_value`


class TransformerBlock:
    """Runs the block that `spec` describes. `dropout_scale` multiplies its rates, so 0 disables dropout."""

    def __init__(
        self, spec: BlockSpec, weights: Weights, dropout_scale: float, compiled: bool = False
    ) -> None:
        precision = weights.precision
        self._spec = spec
        self._dropout_scale = dropout_scale
        self.attention_dropout = spec.attention_dropout * dropout_scale
        self.query_key_value = weights.build_linear(spec.query_key_value, precision)
        self._attention_kernel = select_attention_kernel(
            weights.device, get_matmul_dtype(precision), spec.head_size, use_triton=compiled
        )
        self._attention_out = weights.build_linear([spec.attention_out], precision)
        self._attention_norm = weights.build_layer(spec.attention_norm)
        self._expand = weights.build_linear(spec.expand, precision, None if spec.gated else spec.activation)
        self._contract = weights.build_linear([spec.contract], precision)
        self._feed_forward_norm = weights.build_layer(spec.feed_forward_norm)
        self._rotary_frequencies = weights.get_optional_tensor(spec.rotary_frequencies)
        if cross_spec := spec.cross_attention:
            self._cross_query = weights.build_linear([cross_spec.query], precision)
            self.cross_key_value = weights.build_linear(cross_spec.key_value, precision)
            self._cross_out = weights.build_linear([cross_spec.out], precision)
            self._cross_norm = weights.build_layer(cross_spec.norm)

    def forward(
        self,
        hidden: Tensor,
        batch: PackedBatch,
        output_positions: Tensor | None,
        mask: AttentionMask | None = None,
        cross_input: CrossAttentionInput | None = None,
    ) -> Tensor:
        """Map `hidden` [tokens, width] to the block's output at `output_positions`, or at every token.

        Without `mask`, a token attends to its entire sequence. With gradients disabled, `hidden` is
        overwritten.
        """
        attention_input = self._attention_norm(hidden) if self._spec.norm_first else hidden
        context = self._run_self_attention(attention_input, batch, mask)
        if output_positions is not None:
            hidden = hidden.index_select(0, output_positions)
            context = context.index_select(0, output_positions)
        return self.forward_from_context(hidden, context, cross_input)

    def forward_from_context(
        self, hidden: Tensor, context: Tensor, cross_input: CrossAttentionInput | None = None
    ) -> Tensor:
        """Run the rest of the block, given self-attention's `context` [rows, heads * head_size]."""
        norm_first = self._spec.norm_first
        hidden = _add_residual(
            hidden, self._apply_dropout(self._attention_out(context), self._spec.attention_out_dropout)
        )
        hidden = hidden if norm_first else self._attention_norm(hidden)
        if cross_input:
            query_states = self._cross_norm(hidden) if norm_first else hidden
            hidden = _add_residual(hidden, self._run_cross_attention(query_states, cross_input))
            hidden = hidden if norm_first else self._cross_norm(hidden)
        if norm_first:
            return _add_residual(hidden, self._run_feed_forward(self._feed_forward_norm(hidden)))
        return self._feed_forward_norm(_add_residual(hidden, self._run_feed_forward(hidden)))

    def _run_self_attention(self, hidden: Tensor, batch: PackedBatch, mask: AttentionMask | None) -> Tensor:
        qkv = self.query_key_value(hidden).unflatten(1, (3, -1, self._spec.head_size))
        if self._rotary_frequencies is not None:
            qkv = _apply_rotary(qkv, batch.positions[:, None, None, None] * self._rotary_frequencies)
        if mask:
            query, key, value = qkv.unbind(1)
            return mask.attend(query, key, value, self.attention_dropout, self._spec.attention_scale)
        return self._attention_kernel(qkv, batch, self._spec.window, self.attention_dropout)

    def _run_cross_attention(self, hidden: Tensor, cross_input: CrossAttentionInput) -> Tensor:
        spec = self._spec
        query = self._cross_query(hidden).unflatten(1, (-1, spec.head_size))
        states = cross_input.states if cross_input.is_projected else self.cross_key_value(cross_input.states)
        key, value = states.unflatten(1, (2, -1, spec.head_size)).unbind(1)
        context = cross_input.mask.attend(query, key, value, self.attention_dropout, spec.attention_scale)
        return self._apply_dropout(self._cross_out(context), spec.attention_out_dropout)

    def _run_feed_forward(self, hidden: Tensor) -> Tensor:
        expanded = self._expand(hidden)
        if self._spec.gated:
            value, gate = expanded.chunk(2, dim=1)
            expanded = self._spec.activation(value.contiguous()) * gate
        expanded = self._apply_dropout(expanded, self._spec.expanded_dropout)
        return self._apply_dropout(self._contract(expanded), self._spec.contracted_dropout)

    def _apply_dropout(self, x: Tensor, rate: float) -> Tensor:
        return dropout(x, rate * self._dropout_scale) if self._dropout_scale else x


def _add_residual(hidden: Tensor, update: Tensor) -> Tensor:
    return hidden + update if torch.is_grad_enabled() else hidden.add_(update)


def _apply_rotary(qkv: Tensor, angles: Tensor) -> Tensor:
    """Apply rotary position embeddings to the queries and keys of `qkv` [tokens, 3, heads, head_size].

    Element i of a head's first half and of its second half form a pair, which `angles[..., i]` rotates.
    """
    cos, sin = angles.cos(), angles.sin()
    query_key, value = qkv.split([2, 1], dim=1)
    first, second = query_key.chunk(2, dim=-1)
    halves = [torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)]
    return torch.cat([torch.cat(halves, dim=-1).to(qkv.dtype), value], dim=1)
