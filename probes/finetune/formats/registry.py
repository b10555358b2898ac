"""Selects the format for a task and a model."""

from typing import Any

from ....core.errors import ModelError
from ....core.models.kinds import get_model_class_names, get_model_kind
from ..tasks.base import FinetuneTask
from ..tasks.glue import GlueTask
from ..tasks.squad import SquadTask
from .base import AnyTaskFormat, AnyTrainableFormat
from .head import ClassificationFormat, SpanFormat, get_saved_task_heads
from .text_to_text import GlueTextFormat, SquadTextFormat
from .zero_shot import ZeroShotFormat


def select_format(task: FinetuneTask[Any, Any], model_config: Any) -> AnyTaskFormat:
    if isinstance(task, GlueTask) and task.config.zero_shot:
        return ZeroShotFormat(task)
    return select_trainable_format(task, model_config)


def select_trainable_format(task: FinetuneTask[Any, Any], model_config: Any) -> AnyTrainableFormat:
    """Return the format that `as_text` requests. By default only a T5 without a task head is text-to-text."""
    model_type = model_config.model_type
    as_text = task.config.as_text
    if as_text is None:
        as_text = model_type == "t5" and not get_saved_task_heads(model_config)
    if as_text and get_model_kind(model_config) != "text-to-text":
        raise ModelError(f"--as-text is for text-to-text models, and this is a {model_type} model.")
    if isinstance(task, GlueTask):
        return GlueTextFormat(task) if as_text else ClassificationFormat(task)
    assert isinstance(task, SquadTask)
    if as_text:
        return SquadTextFormat(task)
    if model_type not in get_model_class_names("masked"):
        raise ModelError(
            f"SQuAD takes a masked model, or a text-to-text one with --as-text, not {model_type}."
        )
    return SpanFormat(task)
