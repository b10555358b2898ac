"""Conversion between words and the tokens that they have inside a sentence."""

from collections.abc import Iterable
from typing import Literal, cast

lazy from transformers import PreTrainedTokenizerBase

from .encoding import encode_texts

type Boundary = Literal["start", "space", "newline", "attached"]

_CONTEXT_WORD = "a"
# Punctuation ends a word, and does not merge with the next one.
_CONTEXTS = {"start": "", "space": _CONTEXT_WORD, "newline": "a\n", "attached": "a ("}
_CHUNK_WORDS = 4096  # an encoding costs about a kilobyte, and a vocabulary may have 250,000 entries


def find_single_tokens(tokenizer: PreTrainedTokenizerBase, words: Iterable[str]) -> dict[str, int]:
    """Return the token id of each word that is a single token inside a sentence.

    Encoding a word after another gives it its leading space in byte-level and SentencePiece
    vocabularies, and lets an uncased tokenizer lowercase it.
    """
    words = [word for word in words if word.strip()]
    context_ids = tokenizer(_CONTEXT_WORD, add_special_tokens=False)["input_ids"]
    # An added token does not hold the space before it, which becomes a token of its own.
    spaced_context_ids = tokenizer(f"{_CONTEXT_WORD} ", add_special_tokens=False)["input_ids"]
    special_ids = set(tokenizer.all_special_ids)
    added_ids = tokenizer.added_tokens_decoder.keys()
    ids_by_word = {}
    for start in range(0, len(words), _CHUNK_WORDS):
        chunk = words[start : start + _CHUNK_WORDS]
        encoded = tokenizer(
            [f"{_CONTEXT_WORD} {word}" for word in chunk], add_special_tokens=False, verbose=False
        )
        for word, ids in zip(chunk, encoded["input_ids"], strict=True):
            is_added_word = bool(ids) and ids[-1] in added_ids and ids[:-1] == spaced_context_ids
            if ids and (ids[:-1] == context_ids or is_added_word) and ids[-1] not in special_ids:
                ids_by_word[word] = ids[-1]
    return ids_by_word


def get_boundary(preceding_text: str) -> Boundary:
    if not preceding_text:
        return "start"
    if preceding_text[-1] == " ":
        return "space"
    return "newline" if preceding_text[-1].isspace() else "attached"


def encode_word(tokenizer: PreTrainedTokenizerBase, word: str, boundary: Boundary = "space") -> list[int]:
    """Return the tokens that `word` has after this kind of `boundary`."""
    context = _CONTEXTS[boundary]
    word = f" {word}" if boundary == "space" else word
    encoded = encode_texts(tokenizer, [context, context + word, word], add_special_tokens=False)
    context_ids, joined_ids, word_ids = encoded["input_ids"]
    return joined_ids[len(context_ids) :] if joined_ids[: len(context_ids)] == context_ids else word_ids


def strip_word_marker(tokenizer: PreTrainedTokenizerBase, word: str) -> str:
    """Return `great` for the token `Ġgreat` or `▁great`, and any other word as it is."""
    token_id = tokenizer.convert_tokens_to_ids(word)
    if token_id is None or token_id == tokenizer.unk_token_id:
        return word
    text = get_token_spelling(tokenizer, cast(int, token_id))
    return text.strip() if text.startswith(" ") and text.strip() else word


def get_token_spelling(tokenizer: PreTrainedTokenizerBase, token_id: int) -> str:
    """Return the text that a token adds to a sentence, with a leading space if it starts a word."""
    tokens = [*tokenizer.tokenize(_CONTEXT_WORD), *tokenizer.convert_ids_to_tokens([token_id])]
    return tokenizer.convert_tokens_to_string(tokens).removeprefix(_CONTEXT_WORD)


def decode_tokens(tokenizer: PreTrainedTokenizerBase, ids: Iterable[int]) -> list[str]:
    """Return the text of each token, without its leading space."""
    tokens = tokenizer.convert_ids_to_tokens(list(ids))
    # An id has no token where a model's vocabulary was padded to a round size.
    return ["" if token is None else tokenizer.convert_tokens_to_string([token]).strip() for token in tokens]
