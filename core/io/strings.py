"""Unicode normalization of text, and keys for matching names that are spelled differently."""

import re
import unicodedata

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def is_encodable(text: str) -> bool:
    """Return False if `text` has a lone surrogate, which is how Python represents undecodable bytes."""
    return text.isascii() or not _SURROGATE.search(text)


def normalize_nfc(text: str) -> str:
    """Compose accents with their letters. macOS may save them decomposed, which changes a text's tokens."""
    return unicodedata.normalize("NFC", text)


def normalize_name(text: str) -> str:
    """Return `text` case-folded, with one space for each run of whitespace, underscores and hyphens."""
    return re.sub(r"[\s_-]+", " ", normalize_nfc(text)).strip().casefold()


def fold_name(name: str) -> str:
    """Return a key that also ignores word boundaries, so it is equal for `sub_label` and `subLabel`."""
    return normalize_name(name).replace(" ", "")
