"""LAMA (Petroni et al. 2019): how high a model ranks the correct token for a cloze statement."""

from .api import probe_lama, probe_lama_together
from .config import LamaConfig

__all__ = ["LamaConfig", "probe_lama", "probe_lama_together"]
