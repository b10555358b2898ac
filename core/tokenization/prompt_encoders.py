"""Encoding clozes for causal and text-to-text models. Each encoder has `ClozeEncoder`'s methods."""

from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any

from ..errors import ModelError
from ..models.kinds import get_model_kind
from .cloze import Cloze, ClozeEncoder, Prompt, insert_placeholders, truncate_prompt
from .encoding import encode_texts, get_all_special_ids, get_special_token_ids

Span = tuple[int, int]  # a half-open range of token indices

# An answer's first token holds the space before it. A line break stays in the prompt.
_SPACES = "".join(char for char in map(chr, range(0x3001)) if char.isspace() and char != "\n")
_DUMMY_WORD = "x"  # fills a gap, so that the text around it is tokenized as it would be around a word


def get_sentinel_name(number: int) -> str:
    return f"<extra_id_{number}>"


def find_sentinels(tokenizer: Any) -> list[int]:
    """Return the ids of T5's sentinel tokens in order, or an empty list for another tokenizer."""
    vocabulary = {
        token.removeprefix("▁"): id_ for token, id_ in tokenizer.get_vocab().items() if ">" in token
    }
    return [vocabulary[name] for name in takewhile(vocabulary.__contains__, map(get_sentinel_name, count()))]


def fill_clozes(
    tokenizer: Any, clozes: Sequence[Cloze], words: Sequence[str]
) -> list[tuple[list[int], list[Span]]]:
    """Return each cloze's token ids with its word in every gap, and the span of each occurrence."""
    texts = [word.join(cloze) for cloze, word in zip(clozes, words, strict=True)]
    encoded = encode_texts(tokenizer, texts, return_offsets_mapping=True)
    _, suffix_ids = get_special_token_ids(tokenizer)
    rows = []
    for cloze, word, ids, offsets in zip(
        clozes, words, encoded["input_ids"], encoded["offset_mapping"], strict=True
    ):
        spans, end = [], 0
        text_end = len(ids) - len(suffix_ids)
        for piece in cloze[:-1]:
            start = end + len(piece.rstrip(_SPACES))  # the space before a word may be a separate token
            end += len(piece) + len(word)
            indices = [index for index, (left, right) in enumerate(offsets) if left < end and right > start]
            spans.append((indices[0], indices[-1] + 1) if indices else (text_end, text_end))
        rows.append((ids, spans))
    return rows


def find_start_token_id(tokenizer: Any, config: Any) -> int | None:
    """Return the tokenizer's start token, else the config's, else the end token.

    The end token precedes each text in pretraining, but closes a turn in a chat model, so it is the last
    choice. A config's class default that is not a special token belongs to another vocabulary.
    """
    if tokenizer.bos_token_id is not None:
        return tokenizer.bos_token_id
    text_config = config and config.get_text_config()
    config_id = getattr(text_config, "bos_token_id", None)
    is_customized = config_id != getattr(type(text_config), "bos_token_id", None)
    if config_id in get_all_special_ids(tokenizer) or (is_customized and config_id in range(len(tokenizer))):
        return config_id
    return tokenizer.eos_token_id


class CausalEncoder:
    """Encodes a start token and the text before the first gap."""

    def __init__(self, tokenizer: Any, config: Any = None) -> None:
        self._tokenizer = tokenizer
        start_id = find_start_token_id(tokenizer, config)
        self.prefix_ids: tuple[int, ...] = () if start_id is None else (start_id,)

    def encode_sequences(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        """Return each text's ids with the start token, unless a chat template has already added it."""
        rows = encode_texts(self._tokenizer, texts, add_special_tokens=False)["input_ids"] if texts else []
        return [ids if ids[:1] == self.prefix_ids else self.prefix_ids + ids for ids in map(tuple, rows)]

    def encode(self, clozes: Sequence[Cloze]) -> list[Prompt]:
        self.check_clozes(clozes)
        texts = [
            cloze[0].rstrip(_SPACES)
            for cloze in insert_placeholders(self._tokenizer, clozes, add_special_tokens=False)
        ]
        return [Prompt(ids, len(ids) - 1) for ids in self.encode_sequences(texts)]

    def check_clozes(self, clozes: Sequence[Cloze]) -> None:
        """Raise `ModelError` if a cloze has no token before its first gap."""
        if not self.prefix_ids and not all(cloze[0].strip() for cloze in clozes):
            raise ModelError("This tokenizer has no start or end token, so a cloze cannot start with a gap.")

    def count_text_tokens(self, prompt: Prompt) -> int:
        return len(prompt.ids) - len(self.prefix_ids)

    def truncate_context(self, prompt: Prompt, max_tokens: int) -> Prompt:
        if len(prompt.ids) <= max_tokens:
            return prompt
        return Prompt(self.prefix_ids + prompt.ids[len(self.prefix_ids) - max_tokens :], max_tokens - 1)


class SpanEncoder:
    """Encodes for T5, which generates each sentinel's span, or BART, which regenerates the whole text."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer = tokenizer
        self.sentinels = find_sentinels(tokenizer)
        self._decoder_start_id: Any = getattr(config, "decoder_start_token_id", None)
        is_bart = config.model_type == "bart" and tokenizer.mask_token_id is not None
        if self._decoder_start_id is None or not (len(self.sentinels) > 1 or is_bart):
            raise ModelError(f"This {config.model_type} model cannot fill a blank. T5 and BART can.")
        self._prefix_length, self._suffix_length = map(len, get_special_token_ids(tokenizer))

    def insert_sentinels(self, ids: list[int], spans: Sequence[Span]) -> Prompt:
        """Replace `spans` with sentinels, and return the prompt for the first span's first token."""
        sentinel_ids = self.sentinels or [self._tokenizer.mask_token_id]
        masked_ids = list(ids)
        for number, (start, end) in reversed(list(enumerate(spans))):
            masked_ids[start:end] = [sentinel_ids[min(number, len(sentinel_ids) - 1)]]
        return self._build_prompt(tuple(masked_ids), spans[0][0])

    def encode(self, clozes: Sequence[Cloze]) -> list[Prompt]:
        if not clozes:
            return []
        clozes = insert_placeholders(self._tokenizer, clozes)
        rows = fill_clozes(self._tokenizer, clozes, [_DUMMY_WORD] * len(clozes))
        return [self.insert_sentinels(ids, spans) for ids, spans in rows]

    def count_text_tokens(self, prompt: Prompt) -> int:
        return len(prompt.ids) - self._prefix_length - self._suffix_length

    def truncate_context(self, prompt: Prompt, max_tokens: int) -> Prompt:
        truncated = truncate_prompt(prompt, max_tokens, self._prefix_length, self._suffix_length)
        return self._build_prompt(truncated.ids, truncated.position)

    def _build_prompt(self, ids: tuple[int, ...], position: int) -> Prompt:
        return Prompt(ids, position, (self._decoder_start_id, *(self.sentinels[:1] or ids[:position])))


type PromptEncoder = ClozeEncoder | CausalEncoder | SpanEncoder


def create_prompt_encoder(tokenizer: Any, config: Any) -> PromptEncoder:
    kind = get_model_kind(config)
    if kind == "text-to-text":
        return SpanEncoder(tokenizer, config)
    return CausalEncoder(tokenizer, config) if kind == "causal" else ClozeEncoder(tokenizer)
