"""Tokenizing text in which only a template, such as a chat template, may contain special tokens.

A tokenizer recognizes special tokens either everywhere in a text or nowhere. So a template's special tokens
are replaced with placeholders, which a copy of the tokenizer knows as ordinary added tokens.
"""

import copy
import re
import uuid
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

lazy from tokenizers import AddedToken
lazy from transformers import PreTrainedTokenizerBase

from ..identity import hash_tokenizer
from .encoding_cache import encode_with_cache

_PLACEHOLDER_PREFIX = f"\ufdd0{uuid.uuid4().hex}"  # random, so that no input contains it
PLACEHOLDER = re.compile(rf"{_PLACEHOLDER_PREFIX}(\d+)\ufdd1")


def encode_texts(tokenizer: Any, texts: Sequence[str], **options: bool) -> Any:
    """Tokenize `texts`. Placeholders become special tokens; by default, text that spells one stays text."""
    return encode_with_cache(tokenizer, texts, options, partial(_encode_texts, tokenizer, texts, options))


def _encode_texts(tokenizer: Any, texts: Sequence[str], options: dict[str, bool]) -> Any:
    defaults = {"return_attention_mask": False, "return_token_type_ids": False, "split_special_tokens": True}
    if not any(_PLACEHOLDER_PREFIX in text for text in texts):
        return tokenizer(list(texts), verbose=False, **defaults | options)
    extended, original_ids = _extend_tokenizer(tokenizer, hash_tokenizer(tokenizer))
    encoded = extended(list(texts), verbose=False, **defaults | options)
    for row, ids in enumerate(encoded["input_ids"]):
        for index in [index for index, token_id in enumerate(ids) if token_id in original_ids]:
            ids[index] = original_ids[ids[index]]
            if "special_tokens_mask" in encoded:
                encoded["special_tokens_mask"][row][index] = 1
    return encoded


def get_special_token_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer adds before a text, and those that it adds after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
    return ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]


def get_all_special_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the ids of all special tokens, including added ones that have no named role."""
    added = tokenizer.added_tokens_decoder
    return {*tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)}


def format_placeholder(token_id: int) -> str:
    return f"{_PLACEHOLDER_PREFIX}{token_id}\ufdd1"


@lru_cache(maxsize=1)
def _extend_tokenizer(tokenizer: Any, _content_hash: str) -> tuple[Any, dict[int, int]]:
    """Return a copy that knows the placeholders, and the special token's id for each placeholder's."""
    placeholders = {
        token_id: AddedToken(
            format_placeholder(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
        )
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special
    }
    extended = copy.deepcopy(tokenizer)
    extended.add_tokens(list(placeholders.values()))
    return extended, {
        extended.convert_tokens_to_ids(token.content): id_ for id_, token in placeholders.items()
    }
