"""A trie of token sequences, laid out in rows on which a decoder computes each shared prefix once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..tokenization.cloze import count_shared_tokens


@dataclass
class TreeRow:
    """A part of the trie in depth-first order. The first three lists have an element for each token."""

    ids: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)  # the token's position in its sequences
    subtree_ends: list[int] = field(default_factory=list)  # the index after the token's last descendant
    output_indices: list[int] = field(default_factory=list)  # the last token of each sequence


def build_tree_rows(sequences: Iterable[Sequence[int]], row_length: int) -> Iterator[TreeRow]:
    """Yield rows of at most `row_length` tokens. A sequence shares its prefix with the previous sequence."""
    row = TreeRow()
    path: list[int] = []  # the previous sequence's tokens, as indices into the row
    previous_ids: Sequence[int] = ()

    def close_subtrees(depth: int) -> None:
        for node in path[depth:]:
            row.subtree_ends[node] = len(row.ids)

    for ids in sequences:
        shared_length = count_shared_tokens(ids, previous_ids)
        if len(row.ids) + len(ids) - shared_length > row_length:
            close_subtrees(0)
            yield row
            row, path, shared_length = TreeRow(), [], 0
        close_subtrees(shared_length)
        new_token_count = len(ids) - shared_length
        path[shared_length:] = range(len(row.ids), len(row.ids) + new_token_count)
        row.ids.extend(ids[shared_length:])
        row.depths.extend(range(shared_length, len(ids)))
        row.subtree_ends.extend([0] * new_token_count)
        row.output_indices.append(path[-1])
        previous_ids = ids
    close_subtrees(0)
    yield row


def build_ancestor_mask(subtree_ends: Tensor) -> Tensor:
    """Map [rows, tokens] to [rows, queries, keys], true where the key is the query or its ancestor."""
    keys = torch.arange(subtree_ends.shape[1], device=subtree_ends.device)
    queries = keys[:, None]
    return (keys <= queries) & (queries < subtree_ends[:, None])
