"""Attention over one long row of a token trie, in blocks of queries.

In depth-first order, a token's ancestors are in its own block, or are ancestors of that block's first token.
So the blocks run as a batch, in which each attends to those ancestors and to itself. No token is computed
twice, and only the last block has padding.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ..nn.frozen_decoder import FrozenDecoder
from ..nn.packing import pad_to_multiple, to_device
from ..system import ceil_div
from .token_tree import TreeRow

BLOCK_TOKENS = 32


class _GatheringCache(DynamicCache):
    """Stores nothing, and gives each block the keys and values at `key_indices` [blocks, keys]."""

    def __init__(self, key_indices: Tensor) -> None:
        super().__init__()
        self._key_indices = key_indices

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self._gather_tokens(keys), self._gather_tokens(values)

    def _gather_tokens(self, states: Tensor) -> Tensor:
        """Map [blocks, heads, block tokens, head_size] to [blocks, heads, keys, head_size]."""
        tokens = states.transpose(1, 2).flatten(0, 1).index_select(0, self._key_indices.flatten())
        return tokens.unflatten(0, self._key_indices.shape).transpose(1, 2)


def compute_row_states(decoder: FrozenDecoder, row: TreeRow, device: torch.device) -> Tensor:
    """Return the last hidden state at each of `row.output_indices`: [outputs, width]."""
    # A block is at least half as long as its ancestors, which bounds the memory of the gathered keys.
    block_length = BLOCK_TOKENS * ceil_div(max(row.depths) + 1, 2 * BLOCK_TOKENS)
    ids, depths, subtree_ends = (
        pad_to_multiple(np.array(values), block_length) for values in (row.ids, row.depths, row.subtree_ends)
    )
    query_indices = np.arange(len(ids)).reshape(-1, block_length)
    subtree_ends = np.maximum(subtree_ends, query_indices.ravel() + 1)  # a padding token attends to itself
    ancestors = _find_ancestors(depths, query_indices[:, 0])
    key_indices = np.hstack([ancestors, query_indices])
    key_ends = np.where(key_indices < 0, 0, subtree_ends[key_indices])
    keys, ends, key_positions = to_device(
        np.stack([key_indices.clip(0), key_ends, depths[key_indices]]), device
    )
    queries, query_ids, positions = to_device(
        np.stack([query_indices, ids[query_indices], depths[query_indices]]), device
    )
    is_visible = (keys[:, None] <= queries[..., None]) & (queries[..., None] < ends[:, None])
    states = decoder.compute_states(query_ids, positions, is_visible, key_positions, _GatheringCache(keys))
    return states.flatten(0, 1)[to_device(np.array(row.output_indices), device)]


def _find_ancestors(depths: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Return [tokens, depths]: the index of each token's ancestor at each depth, or -1 if it has none."""
    ancestors = np.full((len(tokens), depths[tokens].max()), -1)
    for depth in range(ancestors.shape[1]):
        candidates = np.flatnonzero(depths == depth)
        is_deeper = depths[tokens] > depth
        ancestors[is_deeper, depth] = candidates[candidates.searchsorted(tokens[is_deeper]) - 1]
    return ancestors
