"""The optimized inference backend of seq2seq models: two `Encoder`s on frozen weights and packed batches.

The encoder runs once for each distinct source of a batch. A source's decoder inputs form a trie, so the
decoder computes each shared prefix once, and all of them attend to the same keys and values of the source.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models.precision import Precision
from ..nn.attention import to_additive_mask
from ..nn.blocks import CrossAttentionInput
from ..nn.encoder import Encoder
from ..nn.log_softmax import MixedPrecisionLogSoftmax
from ..nn.packing import ROW_MULTIPLE, PackedBatch, pad_to_multiple, to_device
from ..nn.padded_attention import AttentionMask, PaddedLayout
from ..nn.specs import BodySpec, EncoderSpec
from ..nn.weights import FrozenWeights
from ..system import ceil_div
from ..tokenization.cloze import Prompt
from .base import StateBackend
from .memory import create_optimized_batch_limit
from .token_tree import TreeRow, build_ancestor_mask, build_tree_rows

ROW_TOKENS = 32  # self-attention is quadratic in a row's length, but each row recomputes its first prefix
_MAX_PADDING_FACTOR = 4  # attention pads a batch to at most this multiple of its token limit
_BIAS_LENGTH_MULTIPLE = 128


class _SourceRow(NamedTuple):
    source: tuple[int, ...]
    tree: TreeRow  # a part of the source's decoder inputs


class Seq2SeqInferenceBackend(StateBackend):
    def __init__(
        self,
        specs: tuple[BodySpec, EncoderSpec],
        token_ids: Tensor | None,
        device: torch.device,
        precision: Precision,
    ) -> None:
        encoder_spec, decoder_spec = specs
        weights = FrozenWeights(device, precision)
        self._device = device
        self.batch_limit = create_optimized_batch_limit(device)
        self._encoder = Encoder(cache_position_bias(encoder_spec, device), weights)
        self._decoder = _TreeDecoder(cache_position_bias(decoder_spec, device), weights)
        self._output_layer = weights.build_output_layer(decoder_spec.output_layer, token_ids)
        self.log_softmax = MixedPrecisionLogSoftmax(decoder_spec.output_layer, device, precision)

    def compute_logits(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        return map(self._output_layer, self.compute_states(prompts, max_rows))

    def compute_states(self, prompts: Sequence[Prompt], max_rows: int) -> Iterator[Tensor]:
        max_tokens = self.batch_limit.max_tokens
        for rows in _split_batches(_build_source_rows(prompts, max_tokens), max_tokens):
            states = self._run_batch(rows)
            yield from states.tensor_split(ceil_div(len(states), max_rows))

    def _run_batch(self, rows: Sequence[_SourceRow]) -> Tensor:
        """Return the output layer's input for each prompt in `rows`: [prompts, width]."""
        # Attention runs consecutive sequences of equal length together.
        sources = sorted(dict.fromkeys(row.source for row in rows), key=len)
        source_ids = np.fromiter(chain.from_iterable(sources), np.int64)
        source_batch = PackedBatch(source_ids, np.array(list(map(len, sources))), None, self._device)
        tree_batch = _TreeBatch(rows, sources, self._device)
        states = self._decoder.run_tree(tree_batch, self._encoder(source_batch), source_batch)
        return states[: tree_batch.target_count]


class _TreeBatch(PackedBatch):
    """Packed decoder inputs, in which each sequence is a tree row and each position is a token's depth.

    Attributes:
        row_layout, source_layout: The tokens grouped by tree row, and by source.
        target_layout: The targets grouped by source.
        depths, subtree_ends: [rows, max row length].
    """

    def __init__(
        self, rows: Sequence[_SourceRow], sources: Sequence[tuple[int, ...]], device: torch.device
    ) -> None:
        def concatenate_field(name: str) -> np.ndarray:
            return np.fromiter(chain.from_iterable(getattr(row.tree, name) for row in rows), np.int64)

        def group_by_source(indices: np.ndarray) -> PaddedLayout:
            return PaddedLayout(pad_to_multiple(indices, ROW_MULTIPLE, -1), len(sources), device)

        lengths = np.array([len(row.tree.ids) for row in rows])
        target_counts = [len(row.tree.output_indices) for row in rows]
        targets = concatenate_field("output_indices") + (lengths.cumsum() - lengths).repeat(target_counts)
        super().__init__(concatenate_field("ids"), lengths, targets, device)

        depths = pad_to_multiple(concatenate_field("depths"), ROW_MULTIPLE)
        self.positions = to_device(depths, device)
        self.max_depth = int(depths.max())
        self.row_layout = PaddedLayout.from_batch(self)
        self.depths = self.row_layout.pad_values(depths, 0)
        # A padding slot attends to itself, so that no query has all of its keys masked.
        self.subtree_ends = self.row_layout.pad_values(concatenate_field("subtree_ends"), lengths.max())

        index_by_source = {source: index for index, source in enumerate(sources)}
        source_indices = np.repeat([index_by_source[row.source] for row in rows], lengths)
        self.source_layout = group_by_source(source_indices)
        self.target_layout = group_by_source(source_indices[targets])


class _TreeDecoder(Encoder):
    def run_tree(self, batch: _TreeBatch, source_states: Tensor, source_batch: PackedBatch) -> Tensor:
        """Return the output layer's input at the targets of `batch`: [targets with padding, width]."""
        key_layout = PaddedLayout.from_batch(source_batch)
        token_input, target_input = (
            CrossAttentionInput(source_states, AttentionMask.for_cross_attention(layout, key_layout))
            for layout in (batch.source_layout, batch.target_layout)
        )
        mask = self._build_tree_mask(batch)
        hidden = self._embed_tokens(batch, None)
        for block in self._blocks[:-1]:
            hidden = block.forward(hidden, batch, None, mask, token_input)
        hidden = self._blocks[-1].forward(hidden, batch, batch.target_positions, mask, target_input)
        return self.run_head(self._final_norm(hidden))

    def _build_tree_mask(self, batch: _TreeBatch) -> AttentionMask:
        bias = to_additive_mask(build_ancestor_mask(batch.subtree_ends))[:, None]
        if compute_position_bias := self._spec.position_bias:
            bias_by_depth = compute_position_bias(batch.max_depth + 1, batch.max_depth + 1)[0]
            position_bias = bias_by_depth[:, batch.depths[:, :, None], batch.depths[:, None]]
            bias = position_bias.transpose(0, 1).contiguous().add_(bias)
        return AttentionMask(batch.row_layout, batch.row_layout, bias)


def cache_position_bias[Spec: BodySpec](spec: Spec, device: torch.device) -> Spec:
    """Return `spec` with its position bias in fp32 on `device`, without a transfer for each batch."""
    compute_bias = spec.position_bias
    if compute_bias is None:
        return spec

    @lru_cache(maxsize=2)
    def compute_square_bias(length: int) -> Tensor:
        return compute_bias(length, length).detach().to(device, torch.float32).contiguous()

    def get_bias(query_count: int, key_count: int) -> Tensor:
        length = _BIAS_LENGTH_MULTIPLE * ceil_div(max(query_count, key_count), _BIAS_LENGTH_MULTIPLE)
        return compute_square_bias(length)[:, :, :query_count, :key_count]

    return replace(spec, position_bias=get_bias)


def _build_source_rows(prompts: Sequence[Prompt], max_tokens: int) -> Iterator[_SourceRow]:
    for source, group in groupby(prompts, key=lambda prompt: prompt.ids):
        sequences = [prompt.decoder_ids for prompt in group]
        max_length = max(map(len, sequences))
        row_length = min(max(ROW_TOKENS, 2 * max_length), max(max_length, max_tokens))
        for tree in build_tree_rows(sequences, row_length):
            yield _SourceRow(source, tree)


def _split_batches(rows: Iterable[_SourceRow], max_tokens: int) -> Iterator[list[_SourceRow]]:
    """Yield batches of consecutive rows, within `max_tokens` for the encoder and for the decoder."""
    batch: list[_SourceRow] = []
    size = _BatchSize()
    for row in rows:
        size.add_row(row)
        if batch and size.exceeds(max_tokens):
            yield batch
            batch, size = [], _BatchSize()
            size.add_row(row)
        batch.append(row)
    yield batch


class _BatchSize:
    """The token counts of a growing batch."""

    def __init__(self) -> None:
        self._decoder_count_by_source: Counter[tuple[int, ...]] = Counter()
        self._source_token_count = self._decoder_token_count = self._padded_length = 0

    def add_row(self, row: _SourceRow) -> None:
        counts = self._decoder_count_by_source
        self._source_token_count += 0 if row.source in counts else len(row.source)
        self._decoder_token_count += len(row.tree.ids)
        counts[row.source] += len(row.tree.ids)
        self._padded_length = max(self._padded_length, len(row.source), counts[row.source])

    def exceeds(self, max_tokens: int) -> bool:
        padded_count = len(self._decoder_count_by_source) * self._padded_length
        token_count = max(self._source_token_count, self._decoder_token_count)
        return token_count > max_tokens or padded_count > _MAX_PADDING_FACTOR * max_tokens
