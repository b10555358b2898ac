"""How often each of LAMA's facts occurs in the text that a model was trained on."""

from .api import probe_exposure
from .config import ExposureConfig

__all__ = ["ExposureConfig", "probe_exposure"]
