"""Clozes, which are sentences with gaps to predict, and their encoding for a masked model."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress, count, zip_longest
from operator import ne
from typing import Any, NamedTuple, Self, cast

lazy from transformers import PreTrainedTokenizerBase

from ..errors import ModelError
from .encoding import (
    PLACEHOLDER,
    encode_texts,
    format_placeholder,
    get_all_special_ids,
    get_special_token_ids,
)

MASK = "[MASK]"
SLOT = re.compile(r"\[X[12]?\]")

# The texts before, between and after the gaps. They are separate, so no text can be mistaken for a gap.
Cloze = tuple[str, ...]


class TemplateCloze(tuple[str, ...]):
    """A cloze that records which of its text comes from the template."""

    template: str
    slots: Mapping[str, str]  # the text for [X], or for [X1] and [X2]

    def __new__(cls, template: str, slots: Mapping[str, str]) -> Self:
        """Split at [Y] before filling the slots, so that a subject that contains [Y] stays text."""
        pieces = (
            SLOT.sub(lambda slot: slots.get(slot[0], slot[0]), piece) for piece in template.split("[Y]")
        )
        cloze = super().__new__(cls, pieces)
        cloze.template = template
        cloze.slots = slots
        return cloze

    def __getnewargs__(self) -> tuple[str, Mapping[str, str]]:
        return self.template, self.slots


def insert_placeholders(
    tokenizer: Any, clozes: Sequence[Cloze], *, add_special_tokens: bool = True
) -> list[Cloze]:
    """Return `clozes` with a placeholder for each special token of their templates.

    Mask and sentinel tokens stay text. If the tokenizer will add its own leading and trailing special
    tokens, as it does by default, a template's copies of those are dropped.
    """
    templates = {cloze.template for cloze in clozes if isinstance(cloze, TemplateCloze)}
    special_ids = {
        token.content: token_id
        for token_id, token in (tokenizer.added_tokens_decoder.items() if templates else ())
        if token.special and token_id != tokenizer.mask_token_id and "<extra_id_" not in token.content
        if any(token.content in template for template in templates)
    }
    if not special_ids:
        return list(clozes)
    if not tokenizer.is_fast:
        raise ModelError(
            "Special tokens in a template need a tokenizer that is built on the tokenizers library."
        )
    pattern = re.compile("|".join(map(re.escape, sorted(special_ids, key=len, reverse=True))))
    prefix = suffix = ""
    if add_special_tokens:
        prefix, suffix = ("".join(map(format_placeholder, ids)) for ids in get_special_token_ids(tokenizer))
    replace_tokens = partial(pattern.sub, lambda match: format_placeholder(special_ids[match[0]]))
    replaced = {text: replace_tokens(text).removeprefix(prefix).removesuffix(suffix) for text in templates}
    return [
        tuple(TemplateCloze(replaced[cloze.template], cloze.slots))
        if isinstance(cloze, TemplateCloze)
        else cloze
        for cloze in clozes
    ]


class Prompt(NamedTuple):
    """A model's input ids, and the position at which it predicts.

    Attributes:
        decoder_ids: For a text-to-text model, the decoder's input. It predicts the token that follows.
    """

    ids: tuple[int, ...]
    position: int
    decoder_ids: tuple[int, ...] = ()


def count_shared_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest common prefix."""
    return next(compress(count(), map(ne, first, second, strict=False)), min(len(first), len(second)))


def truncate_prompt(prompt: Prompt, max_tokens: int, prefix_length: int, suffix_length: int) -> Prompt:
    """Return a window of `max_tokens` centered on the position, keeping the special tokens at both ends."""
    ids = prompt.ids
    if len(ids) <= max_tokens:
        return prompt
    token_budget = max_tokens - prefix_length - suffix_length
    suffix_start = len(ids) - suffix_length
    start = min(max(prompt.position - token_budget // 2, prefix_length), suffix_start - token_budget)
    return Prompt(
        ids[:prefix_length] + ids[start : start + token_budget] + ids[suffix_start:],
        prompt.position - start + prefix_length,
    )


class ClozeEncoder:
    """Encodes as the tokenizer itself would, except that only a template can spell a special token."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._mask_id: int = tokenizer.mask_token_id
        self._special_ids = get_all_special_ids(tokenizer)
        self._prefix_ids, self._suffix_ids = get_special_token_ids(tokenizer)
        self._added_token_count = len(self._prefix_ids) + len(self._suffix_ids)

    def encode(self, clozes: Sequence[Cloze]) -> list[Prompt]:
        """Return a prompt for the first gap of each cloze. Every gap holds one mask token."""
        if not clozes:
            return []
        clozes = insert_placeholders(self._tokenizer, clozes)
        texts = [self._tokenizer.mask_token.join(cloze) for cloze in clozes]
        rows = self._encode_ids(texts, split_special_tokens=False)
        prompts = []
        for cloze, text, ids in zip(clozes, texts, rows, strict=True):
            expected_count = self._added_token_count + len(cloze) - 1 + len(PLACEHOLDER.findall(text))
            if sum(id_ in self._special_ids for id_ in ids) != expected_count:
                ids = self._encode_piecewise(cloze)
            prompts.append(Prompt(tuple(ids), ids.index(self._mask_id)))
        return prompts

    def count_text_tokens(self, prompt: Prompt) -> int:
        """Return the number of tokens between the leading and trailing special tokens."""
        return len(prompt.ids) - self._added_token_count

    def truncate_context(self, prompt: Prompt, max_tokens: int) -> Prompt:
        return truncate_prompt(prompt, max_tokens, len(self._prefix_ids), len(self._suffix_ids))

    def _encode_piecewise(self, cloze: Cloze) -> list[int]:
        texts = [text.rstrip() for text in cloze[:-1]] + [cloze[-1]]  # a mask includes the space before it
        ids = list(self._prefix_ids)
        for text in texts:
            parts = PLACEHOLDER.split(text)  # texts, alternating with the ids of special tokens
            rows = self._encode_ids(parts[::2], add_special_tokens=False, split_special_tokens=True)
            for row, special_id in zip_longest(rows, parts[1::2]):
                ids += [text_id for id_ in row for text_id in self._split_special_token(id_)]
                if special_id is not None:
                    ids.append(int(special_id))
            ids.append(self._mask_id)
        return ids[:-1] + self._suffix_ids

    def _split_special_token(self, id_: int) -> list[int]:
        # A SentencePiece vocabulary matches "<mask>" as an ordinary piece, despite `split_special_tokens`.
        if id_ not in self._special_ids or id_ == self._tokenizer.unk_token_id:
            return [id_]
        characters = list(self._tokenizer.convert_ids_to_tokens(id_))
        return cast(list[int], self._tokenizer.convert_tokens_to_ids(characters))

    def _encode_ids(self, texts: list[str], **options: bool) -> list[list[int]]:
        return encode_texts(self._tokenizer, texts, **options)["input_ids"]
