"""Fills a template with a task's texts, truncated so that the result fits the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....core.data.encoding import TokenizedTexts, truncate_lengths
from ....core.errors import InputError
from ....core.tokenization.cloze import SLOT, Cloze, TemplateCloze
from ....core.tokenization.encoding import encode_texts

_MARGIN_TOKENS = 2  # a text may be tokenized differently where it meets the template


def fill_template(
    template: str, rows: Sequence[Sequence[str]], tokenizer: Any, max_length: int
) -> tuple[list[Cloze], np.ndarray]:
    """Return a cloze for each row of one or two texts, and whether each row was truncated.

    The texts replace [X], or [X1] and [X2]. The cloze is split at [Y], if `template` has one.
    """
    columns = [TokenizedTexts.encode(texts, tokenizer, offsets=True) for texts in zip(*rows, strict=True)]
    template_length = len(encode_texts(tokenizer, [SLOT.sub("", template)])["input_ids"][0])
    token_budget = max_length - template_length - _MARGIN_TOKENS
    if token_budget < len(columns):
        raise InputError(f"The template leaves no tokens for the texts within {max_length}. Raise --length.")
    full_lengths = [column.counts for column in columns]
    lengths = truncate_lengths(full_lengths, token_budget)
    clozes: list[Cloze] = []
    for row_index, row in enumerate(rows):
        texts = [
            _truncate_text(text, column, row_index, column_lengths[row_index])
            for text, column, column_lengths in zip(row, columns, lengths, strict=True)
        ]
        clozes.append(TemplateCloze(template, {"[X]": texts[0], "[X1]": texts[0], "[X2]": texts[-1]}))
    return clozes, np.sum(lengths, 0) < np.sum(full_lengths, 0)


def _truncate_text(text: str, column: TokenizedTexts, row_index: int, token_count: int) -> str:
    if token_count == column.counts[row_index]:
        return text
    return text[: column.offsets[column.starts[row_index] + token_count, 0]].rstrip()
