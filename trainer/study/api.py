"""`pretrain study` from Python."""

import inspect
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Concatenate

from filelock import FileLock, Timeout
lazy import pandas as pd
lazy from pandas import DataFrame

from ...core.distributed import DistributedContext, init_distributed
from ...core.errors import InputError
from ...core.logs import escape_unprintable, get_logger
from ...core.system import prefer_huge_pages
from .design import check_design, save_design
from .settings import StudySettings, load_study_settings
from .stages import Stage, StageManifest
lazy from ...reports import Report, build_report
lazy from .estimate import StageTimeEstimator
lazy from .probe_stages import ProbeStages
lazy from .training_stages import TrainingStages

logger = get_logger(__name__)

_SCORING_PROBES = ("lama", "autoprompt", "glue", "squad")
_REPORT_FILES = ("report.md", "report.html", "report.tex", "report.csv")


def _adopt_signature[**Parameters, Value, Instance](
    factory: Callable[Parameters, Value],
) -> Callable[[Callable[[Instance, Value], None]], Callable[Concatenate[Instance, Parameters], None]]:
    """Give a method of one value the parameters and the docstring of the `factory` that builds that value."""

    def decorate(
        method: Callable[[Instance, Value], None],
    ) -> Callable[Concatenate[Instance, Parameters], None]:
        @wraps(method)
        def call(self: Instance, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
            method(self, factory(*args, **kwargs))

        self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = inspect.signature(factory).parameters.values()
        vars(call)["__signature__"] = inspect.Signature([self_parameter, *parameters])
        call.__doc__ = factory.__doc__
        return call

    return decorate


class Study:
    """A resumable experiment that trains each arm, evaluates the models and writes a report."""

    @_adopt_signature(load_study_settings)
    def __init__(self, settings: StudySettings) -> None:
        prefer_huge_pages()
        self.settings = settings
        self._training = TrainingStages(settings)
        probes = ProbeStages(settings, self._training)
        self._stages = [*self._training.build_stages(), *probes.build_stages()]
        self._start_run_name = probes.start_run_name

    @property
    def names(self) -> list[str]:
        """The report's runs. The first is the baseline, and the last is the arm under test."""
        baseline, *other_names = dict.fromkeys(run.group_name for run in self._training.runs.values())
        if baseline == "uu" and len(other_names) > 1:
            other_names = [name for name in other_names if name != "uu19"]  # the report adds it as a control
        start_names = [self._start_run_name] if self._start_run_name else []
        return [baseline, *start_names, *other_names]

    @property
    def report_command(self) -> str:
        return shlex.join(["report", "compare", *self.names, "--runs", str(self.settings.runs_directory)])

    def describe_runs(self) -> list[str]:
        """Return lines that name the runs, their training and the skipped combinations."""
        settings, options = self.settings, self.settings.get_options("pretrain")
        start = settings.start_from or f"scratch at size {options['size']}"
        steps = options.get("steps")
        duration = f"{settings.recipe.epochs:g} epochs" if steps is None else f"{steps:,} steps"
        text = ", ".join(settings.corpus_names)
        if settings.documents:
            text = f"{settings.documents:,} documents of {text}"
        lines = [
            f"The {settings.preset} study, in {settings.runs_directory}: {', '.join(self._training.runs)}.",
            f"Each trains from {start} for {duration} on {text}.",
        ]
        for reason, names in self._training.skipped_names.items():
            lines.append(f"Skipped: {', '.join(names)}. {reason}")
        return list(map(escape_unprintable, lines))

    def plan(self, processes: int = 1) -> DataFrame:
        """Return a row for each stage, in the order of execution. Nothing is written.

        The columns are `stage` (its kind), `step` (its name), `done`, and `seconds`, which is the estimated
        remaining time with `processes` ranks.
        """
        estimator = StageTimeEstimator(self.settings, self._training, processes)
        pending_names = self._find_pending_names()
        rows = []
        for stage in self._stages:
            is_complete = stage.name not in pending_names
            seconds = 0.0 if is_complete else estimator.estimate_seconds(stage)
            rows.append((stage.kind, stage.name, is_complete, seconds))
        return pd.DataFrame(rows, columns=["stage", "step", "done", "seconds"])

    def run(self) -> Report | None:
        """Run the stages that are not complete, then save and return the report.

        Return None on every rank but 0, and if the study has no probe that produces scores.
        """
        with init_distributed(self.settings.device_config.device) as ranks, ExitStack() as exit_stack:
            ranks.run_on_rank_zero(lambda: exit_stack.enter_context(self._lock_directory()))
            pending_names = ranks.run_on_rank_zero(self._find_pending_names)
            stages = [stage for stage in self._stages if stage.name in pending_names]
            ranks.run_on_rank_zero(lambda: _validate_inputs(stages))
            ranks.run_on_rank_zero(self._save_design)
            self._run_stages(stages, ranks)
            has_scores = any(stage.kind in _SCORING_PROBES for stage in self._stages)
            return self._save_report() if has_scores and ranks.is_rank_zero else None

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        settings = self.settings
        settings.study_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(settings.study_directory / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise InputError(
                f"Another study is running in {settings.runs_directory}. Wait, or choose another --runs."
            ) from error
        with lock:
            yield

    def _find_pending_names(self) -> set[str]:
        """Return the names of the incomplete stages. Raise `InputError` if a frozen design has changed."""
        check_design(self.settings.runs_directory, self._training.build_design())
        manifest = StageManifest(self.settings.runs_directory)
        return {stage.name for stage in self._stages if not manifest.is_complete(stage)}

    def _save_design(self) -> None:
        save_design(self.settings.runs_directory, self._training.build_design())
        self._training.save_corpus_reference()

    def _run_stages(self, stages: list[Stage], ranks: DistributedContext) -> None:
        untrained_names = [stage.run_name for stage in stages if stage.kind == "pretrain"]
        for number, stage in enumerate(stages, start=1):
            # A batch needs the tokenizer and the relevance table, so the sweep cannot be validated earlier.
            if stage.kind == "pretrain" and stage.run_name == untrained_names[0]:
                ranks.run_on_rank_zero(lambda: self._training.validate_sweep(untrained_names))
            if self.settings.progress and ranks.is_rank_zero:
                logger.info(f"Stage {number} of {len(stages)}: {stage.name}")
            self._run_stage(stage, ranks)

    def _run_stage(self, stage: Stage, ranks: DistributedContext) -> None:
        runs_directory = self.settings.runs_directory
        ranks.run_on_rank_zero(lambda: StageManifest(runs_directory).record_start(stage))
        start_time = time.perf_counter()
        files = stage.run() if stage.is_distributed else ranks.run_on_rank_zero(stage.run)
        seconds = time.perf_counter() - start_time
        ranks.run_on_rank_zero(lambda: StageManifest(runs_directory).record_completion(stage, files, seconds))

    def _save_report(self) -> Report:
        report = build_report(self.names, runs=self.settings.runs_directory)
        for file_name in _REPORT_FILES:
            report.save(self.settings.runs_directory / file_name)
        return report


def _validate_inputs(stages: list[Stage]) -> None:
    validators = {(stage.kind, stage.task): stage.validate_inputs for stage in stages}
    for validate in filter(None, validators.values()):
        validate()
