"""`probe glue` and `probe squad` as Python functions."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from ...core.config import expand_arguments
from ...core.distributed import init_distributed
from ...core.errors import InputError
from ...core.options import SEED_RANGE
from ...core.records import Result
from ..config import MultiModelArguments, SeedsOption, SingleModelArguments
from ..runner import run_probe
from .config import BaseFinetuneConfig, FinetuneConfig, GlueConfig, SquadConfig
from .probe import FinetuneProbe
from .tasks.registry import GLUE_NAMES, SQUAD_NAMES, TASK_NAMES, parse_task_name
from .tasks.squad import SquadTask
from .tasks.squad_data import read_predictions

# A dataclass takes its fields from its last base first, so these classes supply the first parameter.


@dataclass(frozen=True)
class _GlueTaskArgument:
    task: str


@dataclass(frozen=True)
class _SquadVersionArgument:
    version: str


@dataclass(frozen=True)
class _TaskListArgument:
    tasks: str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class _SingleResultConfig(BaseFinetuneConfig):
    seed: Annotated[int, SEED_RANGE] = 0

    def validate(self) -> None:
        super().validate()
        if self.transfer:
            raise InputError("`transfer` gives several results, so use probe_finetuned.")


@dataclass(frozen=True)
class GlueArguments(_SingleResultConfig, GlueConfig, SingleModelArguments, _GlueTaskArgument):
    pass


@dataclass(frozen=True)
class SquadArguments(_SingleResultConfig, SquadConfig, SingleModelArguments, _SquadVersionArgument):
    pass


@dataclass(frozen=True)
class FinetuneArguments(FinetuneConfig, MultiModelArguments, _TaskListArgument):
    _: KW_ONLY
    seeds: SeedsOption = (0,)


@expand_arguments(GlueArguments)
def probe_glue(arguments: GlueArguments) -> Result:
    """Fine-tune a model on one GLUE task with one seed, and return its result on the dev set.

    `model` is a Hub id, a directory, a run's name, or a model in memory with its `tokenizer`. A model in
    memory is not modified. Nothing is saved without `runs`.
    """
    task_name = parse_task_name(arguments.task, GLUE_NAMES)
    probe = FinetuneProbe(arguments.select(FinetuneConfig), [task_name], [arguments.seed])
    return _run_on_all_ranks(probe, arguments.to_multi_model())[0]


@expand_arguments(SquadArguments)
def probe_squad(arguments: SquadArguments) -> Result:
    """Fine-tune a model on SQuAD `v1` or `v2` with one seed, and return its result on the dev set.

    `model` is a Hub id, a directory, a run's name, or a model in memory with its `tokenizer`. A model in
    memory is not modified. Nothing is saved without `runs`.
    """
    version = parse_task_name(arguments.version, SQUAD_NAMES)
    probe = FinetuneProbe(arguments.select(FinetuneConfig), [version], [arguments.seed])
    return _run_on_all_ranks(probe, arguments.to_multi_model())[0]


@expand_arguments(FinetuneArguments)
def probe_finetuned(arguments: FinetuneArguments) -> list[Result]:
    """Return a result for each model, task, seed and evaluation set, in that order.

    A task is one of GLUE's, `v1` or `v2`. The evaluation sets are the dev set and the `transfer` files. All
    data and all models are validated before any training.
    """
    raw_names = [arguments.tasks] if isinstance(arguments.tasks, str) else arguments.tasks
    task_names = [parse_task_name(name, TASK_NAMES) for name in raw_names]
    return _run_on_all_ranks(FinetuneProbe(arguments, task_names, arguments.seeds), arguments)


def _run_on_all_ranks(probe: FinetuneProbe, models: MultiModelArguments) -> list[Result]:
    with init_distributed(probe.config.device):
        return run_probe(probe, models)


def score_squad_predictions(
    version: str,
    predictions: str | Path | Mapping[str, str],
    *,
    data: str | Path | None = None,
    limit: int | None = None,
) -> Result:
    """Score answers by question id, or a file of them in the official format. Nothing is saved.

    `version` is `v1` or `v2`. A question without a prediction scores 0, and is counted as `missing`.
    """
    start_time = time.perf_counter()
    path = str(predictions) if isinstance(predictions, str | Path) else None
    answers_by_id = read_predictions(predictions)
    config = FinetuneConfig(data=data, limit=limit, eval_only=True)
    task = SquadTask(parse_task_name(version, SQUAD_NAMES), config)
    splits = task.splits
    answers = [answers_by_id.get(example.id) for example in splits.dev[task.name]]
    missing_count = answers.count(None)
    if missing_count == len(answers):
        raise InputError(f"No prediction has the id of a question of {task.name}. Are they for other data?")
    entry, items = task.score_answers(splits, answers)
    unused_count = len(answers_by_id) - (len(answers) - missing_count)
    counts = {"missing": missing_count, "unused": unused_count, "partial": splits.partial_reasons}
    return Result(
        probe=task.probe_name,
        task=task.name,
        run="predictions" if path is None else Path(path).stem,
        partial=splits.partial_reasons,
        settings={"data_sha256": splits.hashes["data_sha256"]},
        provenance={"data": splits.origin, "predictions": path},
        timing={"seconds": round(time.perf_counter() - start_time, 3), "items": len(items)},
        scores={task.name: {**entry, **counts}},
        items=items,
    )
