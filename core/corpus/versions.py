"""The version of the text preprocessing, which a run, a study and a relevance table record.

Version 1 does no Unicode normalization, does not detect wrapped text, and may hold out a copy of a training
document. It serves only to resume or inspect what was made with it. A record without a version has version 1.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..io.strings import normalize_nfc

LEGACY_TEXT_VERSION = 1
TEXT_VERSION = 2
_KEY = "text_version"


@dataclass(frozen=True)
class VersionedTexts:
    """Documents in memory, with a `text_version` attribute like that of a `Corpus`."""

    texts: Iterable[str]
    text_version: int

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)


def get_text_version(corpus: object) -> int:
    return getattr(corpus, _KEY, TEXT_VERSION)


def read_text_version(record: Mapping[str, Any]) -> int:
    return record.get(_KEY, LEGACY_TEXT_VERSION)


def build_version_record(text_version: int) -> dict[str, int]:
    """Return the entry to add to stored settings. Version 1 has none, so that its hashes do not change."""
    return {} if text_version == LEGACY_TEXT_VERSION else {_KEY: text_version}


def normalize_texts(texts: Iterable[str], text_version: int) -> Iterator[str]:
    return iter(texts) if text_version == LEGACY_TEXT_VERSION else map(normalize_nfc, texts)
