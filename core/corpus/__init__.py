"""Corpora: reading documents from files or the Hub, and tokenizing them once into a cache."""

from .formats import DocumentUnit
from .sources import Corpus

__all__ = ["Corpus", "DocumentUnit"]
