"""Fine-tuning on GLUE and SQuAD, and their official scores."""

from .api import probe_finetuned, probe_glue, probe_squad, score_squad_predictions
from .config import FinetuneConfig

__all__ = ["FinetuneConfig", "probe_finetuned", "probe_glue", "probe_squad", "score_squad_predictions"]
