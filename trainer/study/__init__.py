"""A complete experiment from one command: tokenizer, relevance table, arms, controls, probes and report."""

from .api import Study
from .config import StudyConfig
from .settings import StudySettings

__all__ = ["Study", "StudyConfig", "StudySettings"]
