"""Fine-tuning as a `Probe`."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.distributed import get_distributed_context
from ...core.errors import InputError
from ...core.io.atomic import check_writable
from ...core.models.source import ModelSource
from ...core.records import Result
from ...core.system import prefer_huge_pages
from ..base import Evaluation, Probe
from ..context import EvaluationContext
from ..model_handle import ModelHandle
from .config import FinetuneConfig
from .display import print_finetune_result, print_seed_summary
from .tasks.base import FinetuneTask
from .tasks.registry import create_task
lazy from .formats.head import HeadFormat, find_multitask_head
lazy from .formats.registry import select_format
lazy from .job import FinetuneJob
lazy from .runner import FinetuneRunner
lazy from .weight_cache import CachedModelSource


class LoadedTask(NamedTuple):
    task: FinetuneTask[Any, Any]
    load_seconds: float


class FinetuneProbe(Probe[FinetuneConfig, list[LoadedTask]]):
    """Yields a result for each task, seed and evaluation set, in that order.

    It resumes from its own checkpoints, not from shards. Its tasks may be GLUE's and SQuAD's.
    """

    name = "glue"  # each evaluation has the `probe_name` of its task

    def __init__(self, config: FinetuneConfig, task_names: Sequence[str], seeds: Sequence[int]) -> None:
        super().__init__(config)
        prefer_huge_pages()  # before the process group allocates the first tensor
        self.task_names = list(dict.fromkeys(task_names))
        self.seeds = list(dict.fromkeys(map(int, seeds)))
        if not self.seeds:
            raise InputError("`seeds` is empty. Give at least one seed.")
        if config.eval_only and self.seeds != [0]:
            raise InputError("Evaluation without training is deterministic. Omit --seed.")
        self._tasks: list[LoadedTask] = []
        self._jobs_by_run: dict[str, list[FinetuneJob]] = {}
        self._printed_results: dict[tuple[Any, ...], list[Result]] = defaultdict(list)

    def load_data(self) -> list[LoadedTask]:
        for name in self.task_names:
            start_time = time.perf_counter()
            task = create_task(name, self.config)
            self._tasks.append(LoadedTask(task, time.perf_counter() - start_time))
        return self._tasks

    def prepare_model(self, source: ModelSource, name: str, *, is_only_model: bool) -> ModelHandle:
        """Validate the model for every task. With `is_only_model`, its weights stay cached for the first."""
        if (runs_directory := self.config.runs_directory) and get_distributed_context().is_rank_zero:
            check_writable(runs_directory / name / "results")
        source = CachedModelSource.from_source(replace(source, allows_any_kind=True, needs_lm_head=False))
        handle = ModelHandle.prepare(source, name, self.config, keep_model=False)
        tasks = [task for task, _ in self._tasks]
        if self.config.eval_only and len(tasks) > 1:
            _require_multitask_model(handle, tasks)
        self._jobs_by_run[name] = [FinetuneJob.prepare(handle, source, task) for task in tasks]
        if not is_only_model:
            source.clear_cache()
        return handle

    def evaluate(self, data: list[LoadedTask], context: EvaluationContext) -> Iterator[Evaluation | Result]:
        for job, (_, load_seconds) in zip(self._jobs_by_run[context.handle.name], data, strict=True):
            runner = FinetuneRunner(job, context, load_seconds)
            for seed in self.seeds:
                yield from runner.run_seed(seed)

    def print_result(self, result: Result) -> None:
        print_finetune_result(result)
        seed_results = self._printed_results[result.run, result.task, result.settings.get("transfer")]
        seed_results.append(result)
        if len(seed_results) == len(self.seeds) > 1:
            print_seed_summary(seed_results)


def _require_multitask_model(handle: ModelHandle, tasks: Sequence[FinetuneTask[Any, Any]]) -> None:
    needs_head = isinstance(select_format(tasks[0], handle.config), HeadFormat)
    if needs_head and not any(find_multitask_head(handle.source, task.name) for task in tasks):
        raise InputError("A fine-tuned model has one head, so --eval-only takes one task.")
