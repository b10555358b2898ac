"""Each token's informativeness by PMI, and the masking rate and loss weight derived from it."""

from ..core.relevance.settings import RelevanceSettings
from ..core.relevance.table import RelevanceTable, load_relevance
from .api import build_relevance, sentence_pmi

__all__ = ["RelevanceSettings", "RelevanceTable", "build_relevance", "load_relevance", "sentence_pmi"]
