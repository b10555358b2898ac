"""The commands `probe glue` and `probe squad`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ...core.config import Flag
from ...core.distributed import init_distributed
from ...core.errors import InputError
from ...core.models.source import ModelSpec
from ...core.options import JsonOption
from ..config import MODELS_FLAG, MultiModelArguments, SeedsOption
from ..runner import run_and_print
from .api import score_squad_predictions
from .config import FinetuneConfig, GlueConfig, SquadConfig
from .display import print_finetune_result
from .probe import FinetuneProbe
from .tasks.registry import GLUE_NAMES, SQUAD_NAMES, parse_task_name

_ALL_TASKS = "all"


@dataclass(frozen=True)
class OptionalModelArguments(MultiModelArguments):
    models: Annotated[Sequence[ModelSpec], MODELS_FLAG] = ()


def run_glue(
    tasks: Annotated[
        list[str], Flag(f"{', '.join(GLUE_NAMES)}, or {_ALL_TASKS}.", "TASK...", positional=True)
    ],
    models: MultiModelArguments,
    config: GlueConfig,
    seeds: SeedsOption = (0,),
    as_json: JsonOption = False,
) -> None:
    """Fine-tune on GLUE's tasks, and score on their dev sets. A stored result is not trained again.

    Example: probe glue mrpc --model bert-base-cased --seed 0 --seed 1
    """
    task_names = [parse_task_name(name, [*GLUE_NAMES, _ALL_TASKS]) for name in tasks]
    probe = FinetuneProbe(
        config.select(FinetuneConfig), GLUE_NAMES if _ALL_TASKS in task_names else task_names, seeds
    )
    run_and_print(probe, models, as_json=as_json)


def run_squad(
    version: Annotated[str, Flag("v2 has unanswerable questions.", "v1|v2", positional=True)],
    models: OptionalModelArguments,
    config: SquadConfig,
    predictions: Annotated[Path | None, Flag("Score these answers instead of a model's.", "FILE")] = None,
    seeds: SeedsOption = (),
    as_json: JsonOption = False,
) -> None:
    """Fine-tune on SQuAD, and score on its dev set.

    Example: probe squad v1 --model distilbert/distilbert-base-cased-distilled-squad --eval-only
    """
    task_name = parse_task_name(version, SQUAD_NAMES)
    if bool(models.models) == (predictions is not None):
        raise InputError("Give --model or --predictions, and not both.")
    if predictions is None:
        probe = FinetuneProbe(config.select(FinetuneConfig), [task_name], seeds or [0])
        run_and_print(probe, models, as_json=as_json)
        return
    allowed = SquadConfig(data=config.data, limit=config.limit, runs=config.runs, eval_only=config.eval_only)
    if seeds or models.names or config != allowed:
        raise InputError("--predictions runs no model, so omit the model and training options.")
    with init_distributed() as distributed:
        if not distributed.is_rank_zero:
            return
        result = score_squad_predictions(task_name, predictions, data=config.data, limit=config.limit)
    if as_json:
        print(result.to_json())
    else:
        print_finetune_result(result)
