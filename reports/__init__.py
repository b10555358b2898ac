"""Tables, statistics and plots from saved results. Nothing here imports torch."""

from .api import build_report, compare, list_runs
from .report import Report

__all__ = ["Report", "build_report", "compare", "list_runs"]
