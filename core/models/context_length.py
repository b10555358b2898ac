"""The maximum length of a model's input."""

import sys
from typing import Any


def get_max_positions(model: Any) -> int:
    """Return the number of usable positions, or `sys.maxsize` if the model has no limit."""
    position_count = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if position_count <= 0:  # XLNet has -1
        position_count = sys.maxsize
    embeddings = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(embeddings, "padding_idx", None)
    if padding_index is not None:  # RoBERTa's positions start after the padding index
        position_count -= padding_index + 1
    return int(position_count)


def get_max_tokens(model: Any, tokenizer: Any) -> int:
    """Return the maximum prompt length: the model's positions, or the tokenizer's limit if that is lower."""
    return int(min(get_max_positions(model), tokenizer.model_max_length))
