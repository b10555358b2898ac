"""The fine-tuning tasks by name."""

from collections.abc import Sequence
from typing import Any, cast, get_args

from ....core.errors import InputError, suggest_names
from ..config import FinetuneConfig, GlueName, SquadName
from .base import FinetuneTask
from .glue import GlueTask
from .glue_specs import GLUE
from .squad import SquadTask

GLUE_NAMES: tuple[GlueName, ...] = tuple(GLUE)
SQUAD_NAMES: tuple[SquadName, ...] = get_args(SquadName)
TASK_NAMES: tuple[str, ...] = (*GLUE_NAMES, *SQUAD_NAMES)


def parse_task_name[Name: str](raw_name: str, choices: Sequence[Name]) -> Name:
    """Return the element of `choices` that `raw_name` spells. Spellings such as SST-2 and v1.1 match."""
    name = raw_name.lower().replace("-", "").removesuffix(".1").removesuffix(".0")
    if name not in choices:
        hint = suggest_names(raw_name, choices)
        raise InputError(f"The task is one of {', '.join(choices)}, not {raw_name!r}.{hint}")
    return cast(Name, name)


def create_task(name: str, config: FinetuneConfig) -> FinetuneTask[Any, Any]:
    """Read the data of the task `name`, which is one of `TASK_NAMES`."""
    return GlueTask(name, config) if name in GLUE else SquadTask(cast(SquadName, name), config)
