"""The optimized generation backend of seq2seq models: a packed encoder, and a decoder with a cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..backends.memory import create_optimized_batch_limit
from ..backends.packed_seq2seq import cache_position_bias
from ..models.precision import Precision
from ..nn.attention import to_additive_mask
from ..nn.blocks import CrossAttentionInput
from ..nn.encoder import Encoder
from ..nn.packing import PackedBatch, split_by_tokens, to_device
from ..nn.padded_attention import AttentionMask, PaddedLayout
from ..nn.specs import BodySpec, EncoderSpec
from ..nn.weights import FrozenWeights
from .continuation import Continuation
from .greedy_head import GreedyHead
from .key_value_cache import get_max_cache_bytes

_MIN_RUNNING_FRACTION = 0.75  # dropping finished rows copies the cache
_STEP_TOKENS_PER_SEQUENCE = 4  # a batch has a quarter as many sequences as the encoder takes tokens


class Seq2SeqGenerationBackend:
    """Decodes batches of sources of similar length, whose keys and values fit in `get_max_cache_bytes`."""

    def __init__(
        self, specs: tuple[BodySpec, EncoderSpec], start_id: int, device: torch.device, precision: Precision
    ) -> None:
        encoder_spec, decoder_spec = specs
        weights = FrozenWeights(device, precision)
        self._device = device
        self._start_id = start_id
        self._encoder = Encoder(cache_position_bias(encoder_spec, device), weights)
        self._decoder = _IncrementalDecoder(cache_position_bias(decoder_spec, device), weights)
        self._head = GreedyHead(decoder_spec.output_layer, device, precision)
        key_width = sum(len(block.query_key_value[0].weight) for block in decoder_spec.blocks)
        self._token_bytes = 2 * key_width * torch.float32.itemsize
        self.batch_limit = create_optimized_batch_limit(device)

    def complete(self, continuations: Sequence[Continuation]) -> None:
        for batch in self._split_batches(continuations):
            state = self._encode_sources([continuation.prompt for continuation in batch])
            while not all(continuation.generation for continuation in batch):
                rows = [row for row, continuation in enumerate(batch) if not continuation.generation]
                if len(rows) < _MIN_RUNNING_FRACTION * len(batch):
                    batch = [batch[row] for row in rows]
                    state.select_rows(to_device(np.array(rows), self._device))
                ids = np.array([(item.token_ids or [self._start_id])[-1] for item in batch])
                predictions = self._head.predict_tokens(self._decoder.run_step(ids, state))
                for continuation, prediction in zip(batch, predictions, strict=True):
                    if not continuation.generation:
                        continuation.append(*prediction)

    def _split_batches(self, continuations: Sequence[Continuation]) -> Iterator[list[Continuation]]:
        max_bytes = get_max_cache_bytes(self._device) >> self.batch_limit.halving_count
        max_size = max(1, self.batch_limit.max_tokens // _STEP_TOKENS_PER_SEQUENCE)
        remaining = sorted(continuations, key=lambda continuation: -len(continuation.prompt))
        while remaining:
            sequence_bytes = (len(remaining[0].prompt) + remaining[0].max_new_tokens) * self._token_bytes
            size = min(max_size, max(1, max_bytes // sequence_bytes))
            yield remaining[:size]
            remaining = remaining[size:]

    def _encode_sources(self, sources: Sequence[tuple[int, ...]]) -> _DecoderState:
        lengths = np.array(list(map(len, sources)))
        states = []
        for span in split_by_tokens(lengths.tolist(), self.batch_limit.max_tokens):
            ids = np.fromiter(chain.from_iterable(sources[span]), np.int64)
            states.append(self._encoder(PackedBatch(ids, lengths[span], None, self._device))[: len(ids)])
        layout = PaddedLayout(np.arange(len(sources)).repeat(lengths), len(sources), self._device)
        padded_states = layout.pad_states(torch.cat(states)[:, None])[:, 0]
        return self._decoder.create_state(padded_states, to_additive_mask(layout.is_token[:, None, None]))


@dataclass
class _DecoderState:
    """The cache of a batch. A list has one [sequences, tokens, keys and values] for each layer."""

    source_bias: Tensor
    source_key_values: list[Tensor]
    key_values: list[Tensor]
    step: int = 0

    def select_rows(self, rows: Tensor) -> None:
        self.source_bias = self.source_bias[rows]
        for layers in (self.source_key_values, self.key_values):
            for index, layer in enumerate(layers):
                layers[index] = layer.index_select(0, rows)


@dataclass(frozen=True)
class _CachingMask(AttentionMask):
    """Appends each sequence's one new key and value to `key_values[layer_index]`, and attends to all."""

    key_values: list[Tensor]
    layer_index: int

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, dropout_rate: float, scale: float | None
    ) -> Tensor:
        layer = slice(self.layer_index, self.layer_index + 1)  # empty at the first step
        key_values = torch.cat([*self.key_values[layer], torch.stack([key, value], 1)[:, None]], 1)
        self.key_values[layer] = [key_values]
        key, value = key_values.flatten(0, 1).unbind(1)
        return super().attend(query, key, value, dropout_rate, scale)


class _IncrementalDecoder(Encoder):
    def create_state(self, source_states: Tensor, source_bias: Tensor) -> _DecoderState:
        """Project `source_states` [sequences, tokens, width] to each layer's keys and values."""
        rows, shape = source_states.flatten(0, 1), source_states.shape[:2]
        key_values = [block.cross_key_value(rows).unflatten(0, shape) for block in self._blocks]
        return _DecoderState(source_bias, key_values, [])

    def run_step(self, ids: np.ndarray, state: _DecoderState) -> Tensor:
        """Add one token to each sequence of `state`, and return the output layer's input."""
        device = state.source_bias.device
        batch = PackedBatch(ids, np.ones_like(ids), None, device, multiple=1)
        batch.positions += state.step
        state.step += 1
        query_layout, key_layout, source_layout = (
            PaddedLayout(np.arange(len(ids)).repeat(length), len(ids), device)
            for length in (1, state.step, state.source_bias.shape[-1])
        )
        bias = torch.zeros(1, 1, 1, state.step, device=device)
        if self._spec.position_bias:
            bias = self._spec.position_bias(state.step, state.step)[:, :, -1:].contiguous()
        cross_mask = AttentionMask(query_layout, source_layout, state.source_bias)
        hidden = self._embed_tokens(batch, None)
        for index, (block, source) in enumerate(zip(self._blocks, state.source_key_values, strict=True)):
            mask = _CachingMask(query_layout, key_layout, bias, state.key_values, index)
            cross_input = CrossAttentionInput(source.flatten(0, 1), cross_mask, is_projected=True)
            hidden = block.forward(hidden, batch, None, mask, cross_input)
        return self.run_head(self._final_norm(hidden))
