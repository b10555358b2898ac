"""Probes that rank a list of answers of any length: custom facts, BEAR, ParaRel and mLAMA."""

from .api import probe_bear, probe_facts, probe_mlama, probe_pararel
from .error_analysis import wrong_answers

__all__ = ["probe_bear", "probe_facts", "probe_mlama", "probe_pararel", "wrong_answers"]
