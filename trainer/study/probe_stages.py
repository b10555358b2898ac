"""The stages that evaluate a study's models."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args

from ...core.errors import InputError
from ...core.io.hashing import hash_file, hash_json
from ...core.models.source import ModelSource
from ...core.records import Result
from ...probes.autoprompt import AutoPromptConfig, probe_autoprompt
from ...probes.autoprompt.data import load_splits
from ...probes.exposure import ExposureConfig, probe_exposure
from ...probes.finetune import FinetuneConfig, probe_glue, probe_squad
from ...probes.finetune.tasks.registry import create_task
from ...probes.lama import LamaConfig, probe_lama
from ...probes.lama.config import FULL_VOCABULARY, SAMPLE
from ...probes.lama.data import load_benchmark, locate_data
from ...reports.results import TILT_SUFFIX, split_seed_suffix
from ..config import Arm
from .config import ProbeName
from .settings import StudySettings
from .stages import Stage
from .training_stages import TrainingStages

# The probes that take a task and a seed.
_TASK_PROBES: dict[ProbeName, Callable[..., Result]] = {
    "autoprompt": probe_autoprompt,
    "glue": probe_glue,
    "squad": probe_squad,
}
_PATH_OPTIONS = ("data", "templates", "vocab")


class ProbeStages:
    """Builds a stage for each probe, task and model.

    Attributes:
        start_run_name: The name under which the `--from` model is evaluated, or None without one.
    """

    def __init__(self, settings: StudySettings, training: TrainingStages) -> None:
        self._settings = settings
        self._training = training
        self._hash_content = cache(_hash_content)
        self.start_run_name = _choose_start_run_name(settings)
        self._seeds_by_run = {self.start_run_name: 0} if self.start_run_name else {}
        self._seeds_by_run |= {name: run.seed for name, run in training.runs.items()}

    def build_stages(self) -> Iterator[Stage]:
        """Yield the stages grouped by probe, so that a study that is stopped early has complete tables."""
        yield from self._build_lama_stages()
        if "exposure" in self._settings.probe_names:
            yield from self._build_exposure_stages()
        for probe in _TASK_PROBES:
            yield from self._build_task_stages(probe)

    def _build_lama_stages(self) -> Iterator[Stage]:
        for protocol in self._settings.get_tasks("lama"):
            options = self._settings.get_options("lama") | {"protocol": protocol}
            for run_name in self._seeds_by_run:
                yield self._build_stage("lama", protocol, run_name, options)
                run = self._training.runs.get(run_name)
                if run and run.group_name == "uu":
                    yield self._build_stage("lama", protocol, run_name, options, is_tilted=True)

    def _build_exposure_stages(self) -> Iterator[Stage]:
        lama_options = self._settings.get_options("lama")
        options = {name: value for name, value in lama_options.items() if name in ("relations", "limit")}
        for run_name in self._training.runs:
            yield self._build_stage("exposure", "", run_name, options)

    def _build_task_stages(self, probe: ProbeName) -> Iterator[Stage]:
        for task in self._settings.get_tasks(probe):
            for run_name, seed in self._seeds_by_run.items():
                if probe == "glue" or self._is_masked_lm(run_name):
                    options = self._settings.get_options(probe) | {"seed": seed}
                    yield self._build_stage(probe, task, run_name, options)

    def _is_masked_lm(self, run_name: str) -> bool:
        """Return whether the run's model is a masked LM. The `--from` model is of the first run's kind."""
        runs = self._training.runs
        first_run = next(iter(runs.values()))
        return runs.get(run_name, first_run).objective.is_masked_lm

    def _build_stage(
        self, probe: ProbeName, task: str, run_name: str, options: dict[str, Any], *, is_tilted: bool = False
    ) -> Stage:
        settings = self._settings
        options = options | {"data": settings.find_probe_data(probe, task)}
        content_hashes = {
            name: self._hash_content(Path(options[name]).expanduser())
            for name in _PATH_OPTIONS
            if options.get(name) not in (None, SAMPLE, FULL_VOCABULARY)
        }
        label, probe_options = run_name, options
        if is_tilted:
            label, probe_options = run_name + TILT_SUFFIX, options | {"tilt": self._training.relevance_path}
        return Stage(
            kind=probe,
            name=" ".join(filter(None, [probe, task, label])),
            settings=options | content_hashes | settings.precision_settings,
            run=partial(self._run_probe, probe, task, run_name, probe_options),
            task=task,
            run_name=run_name,
            validate_inputs=partial(_validate_data, probe, task, options | {"runs": settings.runs_directory}),
            is_distributed=probe in ("glue", "squad"),
        )

    def _run_probe(self, probe: ProbeName, task: str, run_name: str, options: dict[str, Any]) -> list[Path]:
        """Run the probe, and return the paths of its record and its items."""
        settings = self._settings
        run_directory = settings.runs_directory / run_name
        model: Any = settings.start_from if run_name == self.start_run_name else run_directory / "model"
        options = options | {"name": run_name, "runs": settings.runs_directory, "progress": settings.progress}
        if probe == "exposure":
            result = probe_exposure(model, corpus=self._training.open_training_corpus(), **options)
        elif probe == "lama":
            result = probe_lama(model, **asdict(settings.device_config), **options)
        else:
            result = _TASK_PROBES[probe](task, model, **asdict(settings.device_config), **options)
        record_path = run_directory / "results" / f"{result.key}.json"
        return [record_path, record_path.with_suffix(".parquet")]


def _choose_start_run_name(settings: StudySettings) -> str | None:
    """Return the `--from` model's default name, with a suffix if that is also the name of an arm."""
    if not settings.start_from:
        return None
    name = ModelSource.find(settings.start_from, settings.runs_directory).default_name
    return f"{name}-start" if split_seed_suffix(name)[0] in get_args(Arm) else name


def _hash_content(path: Path) -> str:
    """Return a hash of a file or of a directory's files, which changes on an edit but not on a move."""
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    files = [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("[!.]*")))
    return hash_json([[file.relative_to(path).as_posix(), hash_file(file)] for file in files])[:16]


def _validate_data(probe: ProbeName, task: Any, options: dict[str, Any]) -> None:
    """Load the probe's data, downloading it if necessary, and discard it."""
    options = {name: value for name, value in options.items() if name != "seed"}
    if probe in ("lama", "exposure"):
        lama_config = LamaConfig(**options) if probe == "lama" else ExposureConfig(**options).lama_config
        load_benchmark(*locate_data(lama_config), lama_config)
    elif probe == "autoprompt":
        autoprompt_config = AutoPromptConfig(task=task, **options)
        load_splits(autoprompt_config, autoprompt_config.pattern.columns)
    else:
        create_task(task, FinetuneConfig(**options))
