"""Tokenizes texts that share a long prefix, such as few-shot examples, without repeating that prefix."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from .cloze import count_shared_tokens
from .encoding import encode_texts

_OVERLAP_CHARACTERS = 128  # of the prefix, tokenized again with each text
_MIN_OVERLAP_TOKENS = 4  # on which both tokenizations must agree for them to be joined


def encode_text_groups(tokenizer: Any, groups: Sequence[Sequence[str]]) -> list[list[int]]:
    """Return the ids of every text of every group in order, as `encode_texts` without special tokens does.

    A group's first text is tokenized in full. Each other text is tokenized from shortly before the end of the
    group's common prefix, and joined to the first text's tokens where both agree, or else tokenized in full.
    """

    def encode(texts: Sequence[str]) -> list[list[int]]:
        return encode_texts(tokenizer, texts, add_special_tokens=False)["input_ids"] if texts else []

    starts = [max(0, _get_common_prefix_length(group) - _OVERLAP_CHARACTERS) for group in groups]
    tails = iter(
        encode([text[start:] for group, start in zip(groups, starts, strict=True) for text in group])
    )
    rows: list[list[int]] = []
    unjoined_rows = []
    for group, full_ids in zip(groups, encode([group[0] for group in groups]), strict=True):
        group_tails = list(islice(tails, len(group)))
        shared_count = count_shared_tokens(tuple(reversed(full_ids)), tuple(reversed(group_tails[0])))
        head = full_ids[: len(full_ids) - shared_count]
        junction = len(group_tails[0]) - shared_count
        overlap = group_tails[0][: junction + _MIN_OVERLAP_TOKENS]
        for tail in group_tails:
            if shared_count < _MIN_OVERLAP_TOKENS or tail[: len(overlap)] != overlap:
                unjoined_rows.append(len(rows))
            rows.append(head + tail[junction:])
    texts = list(chain.from_iterable(groups))
    for row, ids in zip(unjoined_rows, encode([texts[row] for row in unjoined_rows]), strict=True):
        rows[row] = ids
    return rows


def _get_common_prefix_length(texts: Sequence[str]) -> int:
    return count_shared_tokens(list(map(ord, min(texts))), list(map(ord, max(texts))))
