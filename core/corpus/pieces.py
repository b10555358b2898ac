"""Tokenizing many short pieces of text in few calls."""

import re
from collections.abc import Sequence

import numpy as np

from ..tokenization.text_tokenizer import TextTokenizer

PIECES_PER_TEXT = 128
_ANCHOR = "a"  # replaces the preceding word for a piece that does not start its document
_SHORT_WORD = re.compile("[Ġ▁]?([A-Za-z]{2,3})")


class PieceTokenizer:
    """Encodes the inner pieces of documents in one text, separated by a rare word.

    The tokenizer's overhead per text is several times its cost per word. A split next to the separator is as
    safe as it was in the document.
    """

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._backend = tokenizer.backend
        anchor_ids = tokenizer.encode(_ANCHOR)
        self._anchor_length = len(anchor_ids)
        # Later ids are rarer words.
        short_words = (
            match[1] for token in reversed(tokenizer.tokens) if (match := _SHORT_WORD.fullmatch(token))
        )
        self._separator = ""
        self._separator_id = -1
        for word in short_words:
            *context_ids, self._separator_id = tokenizer.encode(f"{_ANCHOR} {word}") or [-1]
            if context_ids == anchor_ids:
                self._separator = f" {word}"
                break

    def encode(
        self, pieces: Sequence[str], is_first: np.ndarray, is_last: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated ids of `pieces`, and the number of ids of each.

        `is_first` and `is_last` indicate whether each piece starts or ends its document.
        """
        inner = np.flatnonzero(~(is_first | is_last)) if self._separator else np.empty(0, np.int64)
        groups = [inner[start : start + PIECES_PER_TEXT] for start in range(0, len(inner), PIECES_PER_TEXT)]
        texts = [
            self._separator.join([_ANCHOR, *map(pieces.__getitem__, group.tolist())]) for group in groups
        ]
        grouped_ids = [np.empty(0, np.int64)]
        grouped_indices = [np.empty(0, np.int64)]
        is_ungrouped = np.ones(len(pieces), np.bool_)
        for group, encoding in zip(groups, self._encode_batch(texts), strict=True):
            row = np.array(encoding.ids[self._anchor_length :], np.int64)
            is_separator = row == self._separator_id
            if is_separator.sum() == len(group):  # otherwise a piece contains the separator's token itself
                grouped_ids.append(row[~is_separator])
                grouped_indices.append(group[is_separator.cumsum()[~is_separator] - 1])
                is_ungrouped[group] = False

        ungrouped = np.flatnonzero(is_ungrouped)
        texts = [
            pieces[index] if is_first[index] else _ANCHOR + pieces[index] for index in ungrouped.tolist()
        ]
        ungrouped_ids: list[int] = []
        counts = []
        for starts_document, encoding in zip(
            is_first[ungrouped].tolist(), self._encode_batch(texts), strict=True
        ):
            piece_ids = encoding.ids if starts_document else encoding.ids[self._anchor_length :]
            ungrouped_ids += piece_ids
            counts.append(len(piece_ids))
        piece_indices = np.concatenate([*grouped_indices, ungrouped.repeat(counts)])
        ids = np.concatenate([*grouped_ids, np.array(ungrouped_ids, np.int64)])
        return ids[piece_indices.argsort(kind="stable")], np.bincount(piece_indices, minlength=len(pieces))

    def _encode_batch(self, texts: list[str]) -> list:
        return self._backend.encode_batch_fast(texts, add_special_tokens=False)
