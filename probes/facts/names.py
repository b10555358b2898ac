"""Compares and sorts the names of relations and answers."""

import re
from unicodedata import normalize

from ...core.io.strings import normalize_name


def normalize_spelling(text: str) -> str:
    """Return a key that is equal for texts that differ in case, spacing, quotes or a final period."""
    key = normalize_name(normalize("NFKC", text))
    return key.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").rstrip(".")


def get_natural_sort_key(key: str) -> list[str]:
    """Return a key that sorts P19 before P101."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", key)]
