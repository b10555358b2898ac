"""The training backend of XLNet.

Its two streams are stacked as rows, the content stream's tokens and then the query stream's targets, so that
they share every matrix multiplication.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.ragged import RaggedArray
from ..errors import ModelError
from ..models.precision import Precision
from ..nn.attention import attend_dense, to_additive_mask
from ..nn.blocks import TransformerBlock
from ..nn.kernels.dropout import dropout
from ..nn.output_head import OutputHead
from ..nn.packing import pad_to_multiple, to_device
from ..nn.padded_attention import AttentionMask, PaddedLayout
from ..nn.specs import BlockSpec, LinearView, is_unmodified
from ..nn.weights import TrainableWeights
from .padding import build_attention_mask, pad_rows, unpad_rows
from .reference import compute_output_layer_input
from .trainable import TrainingBackend, get_row_multiple


class XLNetBackend(TrainingBackend):
    output_head: OutputHead

    def __init__(self, model: Any, precision: Precision, *, compiled: bool = False) -> None:
        if type(model).__name__ != "XLNetLMHeadModel" or not is_unmodified(model) or model.config.bi_data:
            raise ModelError("Training needs an unmodified XLNet, without adapters, hooks or bi_data.")
        super().__init__(model, precision, model.lm_loss, compiled=compiled)

    def __call__(self, input_ids: RaggedArray, prediction_order: np.ndarray, *, training: bool) -> Tensor:
        """Return the input of `output_head` at each target: [targets, width], possibly padded.

        `prediction_order` [tokens] has a target's 1-based rank in its sequence's factorization order, and 0
        for a context token. Each sequence must have a context token.
        """
        if self._is_reference:
            return self._compute_reference_states(input_ids, prediction_order, training)
        base_model = self.model.transformer
        weights = TrainableWeights(self.device, self.precision)
        dropout_scale = self._get_dropout_scale(training)
        dropout_rate = base_model.dropout.p * dropout_scale
        streams = _TwoStreamBatch(input_ids, prediction_order, self.device)

        embeddings = F.embedding(streams.ids, base_model.word_embedding.weight, sparse=streams.ids.is_cpu)
        mask_embeddings = base_model.mask_emb[0].expand(streams.target_row_count, -1)
        hidden = dropout(torch.cat([embeddings, mask_embeddings]), dropout_rate)
        # Row r encodes a key at offset r - max_length from its query. All sequences share its dropout mask.
        max_length = streams.key_layout.max_length
        encodings = base_model.relative_positional_encoding(max_length, max_length, device=self.device)[:, 0]
        encodings = dropout(encodings, dropout_rate)

        *layers, last_layer = (_XLNetLayer(layer, weights, dropout_scale) for layer in base_model.layer)
        all_queries = streams.select_queries(0)
        for layer in layers:
            hidden = layer.forward(hidden, encodings, all_queries)
        target_queries = streams.select_queries(len(streams.ids))
        return dropout(last_layer.forward(hidden, encodings, target_queries), dropout_rate)

    def _compute_reference_states(
        self, input_ids: RaggedArray, prediction_order: np.ndarray, training: bool
    ) -> Tensor:
        target_positions = input_ids.with_values(input_ids.positions).repeat(prediction_order > 0)
        padded_order = pad_rows(input_ids.with_values(prediction_order), self.device)
        key_order, query_order = padded_order[:, None], padded_order[:, :, None]
        positions = torch.arange(padded_order.shape[1], device=self.device)
        inputs = {
            "input_ids": pad_rows(input_ids, self.device),
            "attention_mask": build_attention_mask(input_ids, self.device),
            "perm_mask": ((key_order >= query_order) & (key_order > 0)).float(),  # 1 masks a key
            "target_mapping": (pad_rows(target_positions, self.device, -1)[:, :, None] == positions).float(),
            "use_mems": False,
        }
        states = compute_output_layer_input(
            self.model, self.model.lm_loss, inputs, training=self._has_dropout(training)
        )
        return unpad_rows(states, target_positions)


class _StreamQueries(NamedTuple):
    """The rows from `start_row` on as queries, with the first `key_row_count` rows as keys."""

    start_row: int
    key_row_count: int
    mask: AttentionMask
    encoding_indices: Tensor  # [sequences, 1, queries, keys], into the relative position encodings


class _TwoStreamBatch:
    """The rows of both streams, each padded to a multiple."""

    def __init__(self, input_ids: RaggedArray, prediction_order: np.ndarray, device: torch.device) -> None:
        multiple = get_row_multiple(len(prediction_order))
        targets = np.flatnonzero(prediction_order)

        def stack_streams(
            token_values: np.ndarray, target_values: np.ndarray, pad_value: int = 0
        ) -> np.ndarray:
            return np.concatenate(
                [pad_to_multiple(values, multiple, pad_value) for values in (token_values, target_values)]
            )

        self._device = device
        self._sequence_count = len(input_ids)
        self._sequence_indices = stack_streams(input_ids.row_indices, input_ids.row_indices[targets], -1)
        self._positions = stack_streams(input_ids.positions, input_ids.positions[targets])
        # The query stream must not attend to the token that it predicts.
        self._max_visible_order = stack_streams(prediction_order, prediction_order[targets] - 1)
        self.ids = to_device(pad_to_multiple(input_ids.values, multiple), device)
        key_row_count = len(self.ids)
        self.target_row_count = len(self._positions) - key_row_count
        self.key_layout = PaddedLayout(self._sequence_indices[:key_row_count], self._sequence_count, device)
        padding_order = len(prediction_order) + 1  # later than any query
        self._key_order = self.key_layout.pad_values(self._max_visible_order[:key_row_count], padding_order)

    def select_queries(self, start_row: int) -> _StreamQueries:
        layout = PaddedLayout(self._sequence_indices[start_row:], self._sequence_count, self._device)
        max_visible_order = layout.pad_values(self._max_visible_order[start_row:], 0)
        is_visible = self._key_order[:, None] <= max_visible_order[:, :, None]  # [sequences, queries, keys]
        mask = AttentionMask(layout, self.key_layout, to_additive_mask(is_visible)[:, None])
        max_length = self.key_layout.max_length
        query_positions = layout.pad_values(self._positions[start_row:], 0)
        key_offsets = torch.arange(max_length, device=self._device) - query_positions[:, :, None]
        return _StreamQueries(start_row, len(self.ids), mask, (max_length + key_offsets)[:, None])


class _XLNetLayer:
    """A `TransformerBlock` whose self-attention is replaced by XLNet's relative attention."""

    def __init__(self, layer: Any, weights: TrainableWeights, dropout_scale: float) -> None:
        attention = layer.rel_attn
        spec = BlockSpec(
            query_key_value=tuple(map(_view_projection, (attention.q, attention.k, attention.v))),
            attention_out=LinearView(lambda: attention.o.flatten(1)),
            attention_norm=attention.layer_norm,
            expand=(layer.ff.layer_1,),
            activation=layer.ff.activation_function,
            contract=layer.ff.layer_2,
            feed_forward_norm=layer.ff.layer_norm,
            head_size=attention.d_head,
            attention_dropout=attention.dropout.p,
            attention_out_dropout=attention.dropout.p,
            expanded_dropout=layer.ff.dropout.p,
            contracted_dropout=layer.ff.dropout.p,
        )
        self._attention = attention
        self._block = TransformerBlock(spec, weights, dropout_scale)
        self._position_projection = weights.build_standalone_linear(_view_projection(attention.r))

    def forward(self, hidden: Tensor, position_encodings: Tensor, queries: _StreamQueries) -> Tensor:
        """Map `hidden` [rows, width] to the layer's output at the rows of `queries`."""
        attention, block, mask = self._attention, self._block, queries.mask
        head_count = attention.n_head
        query, key, value = block.query_key_value(hidden).unflatten(1, (3, head_count, -1)).unbind(1)
        query = mask.query_layout.pad_states(query[queries.start_row :])
        key = mask.key_layout.pad_states(key[: queries.key_row_count])
        value = mask.key_layout.pad_states(value[: queries.key_row_count])
        position_keys = self._position_projection(position_encodings).unflatten(1, (head_count, -1))
        position_keys = position_keys * attention.scale
        position_scores = torch.einsum("bhqs,rhs->bhqr", query + attention.r_r_bias[:, None], position_keys)
        bias = position_scores.gather(3, queries.encoding_indices.expand(-1, head_count, -1, -1)) + mask.bias
        query = (query + attention.r_w_bias[:, None]).to(key.dtype)
        context = attend_dense(query, key, value, bias, block.attention_dropout, attention.scale)
        return block.forward_from_context(hidden[queries.start_row :], mask.query_layout.pack_states(context))


def _view_projection(weight: Tensor) -> LinearView:
    """View `weight` [width, heads, head_size] as a linear layer."""
    return LinearView(lambda: weight.flatten(1).T)
