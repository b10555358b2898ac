"""Where a text can be split without changing its tokens.

The text's tokens are then the concatenation of its pieces' tokens, so each distinct piece is encoded once. A
split is allowed only where no step of the tokenizer looks across it. A tokenizer with an unknown step gets no
split points, and encodes whole documents.
"""

import re
import string
import unicodedata
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ..tokenization.text_tokenizer import TextTokenizer

# The rules for splitting before a byte.
NEVER, AFTER_WORD_END, AFTER_ALPHANUMERIC, ALWAYS = range(4)

_LOCAL_NORMALIZERS = {
    "BertNormalizer",
    "Lowercase",
    "NFC",
    "NFD",
    "NFKC",
    "NFKD",
    "Nmt",
    "Precompiled",
    "StripAccents",
}
_LOCAL_PATTERNS = {"``", "''", " {2,}", r"\s+"}
_SPACE_PRE_TOKENIZERS = (
    ["Metaspace"],
    ["WhitespaceSplit", "Metaspace"],
    ["WhitespaceSplit"],
    ["Whitespace"],
    ["BertPreTokenizer"],
    ["ByteLevel"],
)
# Not <, = and >, which NFC may join with a following stroke.
_PUNCTUATION = string.punctuation.encode().translate(None, b"<=>")
_CHINESE_FIRST_BYTES = bytes(range(0xE5, 0xEA))  # U+5000 to U+9FFF
_SCRIPTS_WITH_SPACES = (range(0x21, 0x3100), range(0xAC00, 0xD7A4))


@dataclass(frozen=True)
class SplitPoints:
    rules: np.ndarray  # [256]: the rule for splitting before each byte
    is_word_end: np.ndarray  # [65,536]: whether each character ends a word before a space, even if normalized


def find_split_points(tokenizer: TextTokenizer) -> SplitPoints:
    split_points = SplitPoints(np.zeros(256, np.uint8), np.zeros(2**16, np.bool_))
    if not _splits_at_spaces(tokenizer):
        return split_points
    normalizers = [step["type"] for step in tokenizer.normalizers]
    pre_tokenizer = tokenizer.pre_tokenizers[0]
    is_bert = pre_tokenizer["type"] == "BertPreTokenizer" and normalizers in ([], ["BertNormalizer"])
    added_texts = _get_added_texts(tokenizer)
    inner_space_pattern = re.compile(r".\s" if is_bert else r"\S\s", re.DOTALL)
    depends_on_context = any(
        token["rstrip"] or token["single_word"] for token in tokenizer.added_tokens if not token["special"]
    )
    if any(map(inner_space_pattern.search, added_texts)) or depends_on_context:
        return split_points
    if is_bert:
        split_points.rules[list(b" \n\t" + _PUNCTUATION)] = ALWAYS
        if normalizers and tokenizer.normalizers[0]["handle_chinese_chars"]:
            split_points.rules[list(_CHINESE_FIRST_BYTES)] = ALWAYS
    else:
        split_points.rules[ord(" ")] = AFTER_WORD_END
        split_points.is_word_end[_find_word_end_characters(tokenizer)] = True
        if (
            pre_tokenizer["type"] == "ByteLevel"
            and not pre_tokenizer["add_prefix_space"]
            and normalizers in ([], ["NFC"])
        ):
            split_points.rules[ord("\n")] = AFTER_WORD_END
            split_points.rules[list(_PUNCTUATION)] = AFTER_ALPHANUMERIC
    split_points.rules[
        [byte for text in added_texts for byte in text.encode()[1:] if byte not in b" \n\t"]
    ] = NEVER
    return split_points


def _splits_at_spaces(tokenizer: TextTokenizer) -> bool:
    steps = tokenizer.pre_tokenizers
    return (
        [step["type"] for step in steps] in _SPACE_PRE_TOKENIZERS
        and all(step.get("split", True) and step.get("use_regex", True) for step in steps)
        and all(map(_is_local, tokenizer.normalizers))
    )


def _is_local(normalizer: dict[str, Any]) -> bool:
    """Return whether `normalizer` gives the same result on both sides of a split as on the whole text."""
    if normalizer["type"] == "Replace":
        has_local_pattern = {*normalizer["pattern"].values()} <= _LOCAL_PATTERNS
        return has_local_pattern and normalizer["content"] in (" ", '"', "▁")
    if normalizer["type"] == "Strip":
        return not normalizer["strip_left"]
    return normalizer["type"] in _LOCAL_NORMALIZERS


def _normalize_text(tokenizer: TextTokenizer, text: str) -> str:
    normalizer = tokenizer.backend.normalizer
    return normalizer.normalize_str(text) if normalizer else text


def _get_added_texts(tokenizer: TextTokenizer) -> list[str]:
    """Return the texts of added tokens. A special token counts, as it hides added tokens that overlap it."""
    texts = [token["content"] for token in tokenizer.added_tokens]
    return texts + [
        _normalize_text(tokenizer, token["content"])
        for token in tokenizer.added_tokens
        if token["normalized"]
    ]


def _find_word_end_characters(tokenizer: TextTokenizer) -> list[int]:
    code_points = []
    for code_point in chain(*_SCRIPTS_WITH_SPACES):
        if unicodedata.category(chr(code_point))[0] in "LNPS":
            # After a no-break space, SentencePiece's table drops any character that combines with it.
            normalized, normalized_with_word = (
                _normalize_text(tokenizer, f"\xa0{chr(code_point)}{suffix}") for suffix in ("", " a")
            )
            if normalized_with_word == f"{normalized} a" and normalized[-1:].strip().strip("▁"):
                code_points.append(code_point)
    return code_points
