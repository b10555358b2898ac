"""The transformer stack of the optimized path, for inference and training.

It runs on packed sequences. The last block after its attention, and the head, run only at the target
positions. The residual stream and the norms are always fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import CrossAttentionInput, TransformerBlock
from .kernels.dropout import dropout
from .linear import Layer
from .packing import PackedBatch
from .padded_attention import AttentionMask, PaddedLayout
from .specs import BodySpec
from .weights import Weights


class Encoder:
    """Runs the stack that `spec` describes, which may also be a decoder.

    `dropout_scale` multiplies every dropout rate. `compiled` runs the blocks through `torch.compile`.
    """

    def __init__(
        self, spec: BodySpec, weights: Weights, *, dropout_scale: float = 0.0, compiled: bool = False
    ) -> None:
        def get_embedding_weight(embeddings: nn.Embedding | None) -> Tensor | None:
            return None if embeddings is None else weights.get_tensor(embeddings.weight)

        def build_layer(module: object) -> Layer:
            if isinstance(module, nn.Dropout):
                return partial(dropout, rate=module.p * dropout_scale)
            return weights.build_layer(module)

        self._spec = spec
        self._word_embeddings = weights.build_embedding(spec.word_embeddings)
        self._position_embeddings = get_embedding_weight(spec.position_embeddings)
        self._token_type_embeddings = get_embedding_weight(spec.token_type_embeddings)
        self._embedding_layers = [build_layer(module) for module in spec.embedding_layers]
        unique_specs = {id(block_spec): block_spec for block_spec in spec.blocks}  # ALBERT repeats its blocks
        unique_blocks = {
            spec_id: TransformerBlock(block_spec, weights, dropout_scale, compiled)
            for spec_id, block_spec in unique_specs.items()
        }
        self._blocks = [unique_blocks[id(block_spec)] for block_spec in spec.blocks]
        self._final_norm = build_layer(spec.final_norm or nn.Identity())
        self._head_layers = [build_layer(module) for module in spec.head_layers]
        self._needs_mask = spec.is_causal or spec.position_bias is not None
        self._run_block = _compile_block() if compiled and not self._needs_mask else TransformerBlock.forward

    def __call__(
        self,
        batch: PackedBatch,
        embedding_offsets: Tensor | None = None,
        encoder_output: tuple[Tensor, PackedBatch] | None = None,
    ) -> Tensor:
        """Return the output layer's input at `batch.target_positions`: [targets with padding, width].

        Args:
            embedding_offsets: [tokens without padding, width], added to the word embeddings.
            encoder_output: For a seq2seq decoder, the encoder's states and its batch.
        """
        return self.run_head(self.run_body(batch, embedding_offsets, encoder_output))

    def run_body(
        self,
        batch: PackedBatch,
        embedding_offsets: Tensor | None = None,
        encoder_output: tuple[Tensor, PackedBatch] | None = None,
    ) -> Tensor:
        """Return the last hidden states at the target positions or, with mean pooling, of each sequence."""
        spec = self._spec
        hidden = self._embed_tokens(batch, embedding_offsets)
        mask, cross_input = self._build_masks(batch, encoder_output) if self._needs_mask else (None, None)
        for block in self._blocks[:-1]:
            hidden = self._run_block(block, hidden, batch, None, mask, cross_input)
        output_positions = None if spec.uses_mean_pooling else batch.target_positions
        hidden = self._run_block(self._blocks[-1], hidden, batch, output_positions, mask, cross_input)
        hidden = self._final_norm(hidden)
        if spec.uses_mean_pooling:
            hidden = torch.segment_reduce(hidden, "mean", offsets=batch.offsets, unsafe=True)
        return hidden

    def run_head(self, hidden: Tensor) -> Tensor:
        """Run the head's layers, up to but excluding the output layer."""
        for layer in self._head_layers:
            hidden = layer(hidden)
        return hidden

    def _embed_tokens(self, batch: PackedBatch, embedding_offsets: Tensor | None) -> Tensor:
        spec = self._spec
        hidden = self._word_embeddings(batch.ids)
        if spec.embedding_scale != 1:
            hidden *= spec.embedding_scale
        if embedding_offsets is not None:
            hidden[: len(embedding_offsets)] += embedding_offsets
        if self._token_type_embeddings is not None:
            if batch.token_types is None:
                hidden += self._token_type_embeddings[0]
            else:
                hidden += F.embedding(batch.token_types, self._token_type_embeddings)
        if self._position_embeddings is not None:
            hidden += F.embedding(batch.positions, self._position_embeddings[spec.position_offset :])
        for layer in self._embedding_layers:
            hidden = layer(hidden)
        return hidden

    def _build_masks(
        self, batch: PackedBatch, encoder_output: tuple[Tensor, PackedBatch] | None
    ) -> tuple[AttentionMask, CrossAttentionInput | None]:
        spec = self._spec
        layout = PaddedLayout.from_batch(batch)
        bias = spec.position_bias(layout.max_length, layout.max_length) if spec.position_bias else None
        mask = AttentionMask.for_self_attention(layout, bias, is_causal=spec.is_causal)
        if encoder_output is None:
            return mask, None
        encoder_states, encoder_batch = encoder_output
        cross_mask = AttentionMask.for_cross_attention(layout, PaddedLayout.from_batch(encoder_batch))
        return mask, CrossAttentionInput(encoder_states, cross_mask)


def _compile_block() -> Callable[..., Tensor]:
    """Return a compiled `TransformerBlock.forward`. Equal blocks share a graph, for any token count."""
    compiled_forward = torch.compile(TransformerBlock.forward)

    def run_block(block: TransformerBlock, hidden: Tensor, batch: PackedBatch, *arguments: Any) -> Tensor:
        for tensor in (hidden, batch.offsets, batch.positions, batch.target_positions):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled_forward(block, hidden, batch, *arguments)

    return run_block
