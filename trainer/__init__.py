"""Pretraining language models, with a masking rate and a loss weight for each token."""

from .api import distil, multitask, pretrain, preview
from .compression.shrink import shrink
from .config import PretrainConfig
from .study import Study
from .trained_run import TrainedRun
lazy from .integrations.callback import ProbeCallback
lazy from .integrations.collator import MaskingCollator
lazy from .integrations.weighted_trainer import WeightedTrainer
lazy from .loss import label_weights, weighted_loss

__all__ = [
    "MaskingCollator",
    "PretrainConfig",
    "ProbeCallback",
    "Study",
    "TrainedRun",
    "WeightedTrainer",
    "distil",
    "label_weights",
    "multitask",
    "pretrain",
    "preview",
    "shrink",
    "weighted_loss",
]
