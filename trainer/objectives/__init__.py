"""Pretraining objectives. An `Objective` turns text into a `Batch`, and a `Criterion` computes its loss."""

from importlib import import_module

from ..masking_config import OBJECTIVES
from .base import Objective
from .batch import TOKEN_LOSS, Batch, TextBatch
from .context import ObjectiveContext
from .criterion import Criterion

__all__ = [
    "TOKEN_LOSS",
    "Batch",
    "Criterion",
    "Objective",
    "ObjectiveContext",
    "TextBatch",
    "create_objective",
]


def create_objective(spec: str | type[Objective]) -> Objective:
    """Instantiate an objective from its name in `OBJECTIVES`, or from its class."""
    if not isinstance(spec, str):
        return spec()
    module_name, _, class_name = OBJECTIVES[spec].partition(".")
    return getattr(import_module(f".{module_name}", __name__), class_name)()
