"""Stored runs and their results, which are validated against their schemas when they are read."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

lazy from pyarrow import Table

from ..core import result_schemas as schemas
from ..core.errors import InputError
from ..core.identity import find_outdated
from ..core.models.layout import LOG_FILE
from ..core.records import Record, build_corrupt_result_error, read_items
from ..core.runs import FINETUNED_DIRECTORY, Run
from ..core.schema import validate_schema
from ..core.training.directory import TrainingDirectory
from ..core.training.state import STATE_FILE, TrainingState
from .item_validation import is_valid_column

TILT_SUFFIX = "+tilt"
_SEED_SUFFIX = re.compile(r"(.+)-s([0-9]+)")
# A directory that has none of these, such as a study's state directory, is not a run.
_RUN_MARKERS = ("results", "model", "unfinished", FINETUNED_DIRECTORY, LOG_FILE)


class ResultSeed(NamedTuple):
    run: int  # the pretraining seed
    probe: int


class _CommonResultSettings(TypedDict, total=False):
    seed: int
    tilt: str


class _CommonResultProvenance(TypedDict):
    fingerprint: str
    inputs: NotRequired[dict[str, str]]
    endpoint: NotRequired[schemas.EndpointProvenance]


class StoredResult:
    """A result on disk. A subclass's annotations are the schemas of its record's fields.

    Raises:
        InputError: On construction, if the record does not match them. The message names the file.
    """

    settings: Mapping[str, Any]
    provenance: Mapping[str, Any]
    scores: Mapping[str, Mapping[str, Any]]

    def __init__(self, record: Record, path: Path, run_seed: int) -> None:
        self.path = path
        self.key = record.key
        self.probe = record.probe
        self.task = record.task
        self.created = record.created
        self.partial = record.partial
        self.settings = record.settings
        self.provenance = record.provenance
        self.scores = record.scores
        self.timing = cast(schemas.Timing, record.timing)
        self.model_provenance = cast(schemas.ModelProvenance, record.provenance)
        try:
            self._validate_fields()
            self._check_consistency()
        except ValueError as error:
            raise build_corrupt_result_error(path, error) from error
        self.seed = ResultSeed(run_seed, record.settings.get("seed", 0))

    @property
    def run_name(self) -> str:
        """The name of the run's directory, which may have been renamed since the record was written."""
        return self.path.parent.parent.name

    @property
    def is_tilted(self) -> bool:
        return "tilt" in self.settings

    @property
    def label(self) -> str:
        return add_tilt_suffix(self.run_name) if self.is_tilted else self.run_name

    @property
    def item_count(self) -> int:
        return self.timing["items"]

    @property
    def items_path(self) -> Path:
        return self.path.with_suffix(".parquet")

    def read_items(self, columns: Sequence[str], *, are_metrics: bool = False) -> Table:
        """Return these columns of the items, or raise `InputError` if any has an invalid value."""
        path = self.items_path
        items = read_items(path, list(columns))
        if len(items) != self.item_count:
            problem = f"it has {len(items):,} items, and its record states {self.item_count:,}"
            raise build_corrupt_result_error(path, ValueError(problem))
        for name in columns:
            if len(items) and not is_valid_column(name, items[name], is_metric=are_metrics):
                problem = f"its column {name!r} has missing or invalid values"
                raise build_corrupt_result_error(path, ValueError(problem))
        return items

    def build_corrupt_error(self, problem: str) -> InputError:
        return build_corrupt_result_error(self.path, ValueError(problem))

    def _validate_fields(self) -> None:
        validate_schema(self.timing, schemas.Timing, "timing")
        validate_schema(self.settings, _CommonResultSettings, "settings")
        validate_schema(self.provenance, _CommonResultProvenance, "provenance")
        if type(self) is not StoredResult:
            validate_schema(self.provenance, schemas.ModelProvenance, "provenance")
            for name, schema in inspect.get_annotations(type(self), eval_str=True).items():
                validate_schema(getattr(self, name), schema, name)

    def _check_consistency(self) -> None:
        """Raise `ValueError` if fields that match their schemas contradict each other."""

    @staticmethod
    def _require_keys(content: Mapping[str, Any], location: str, *keys: str) -> None:
        for key in keys:
            if key not in content:
                raise ValueError(f"{location}.{key}: missing")


class StoredLamaResult(StoredResult):
    settings: schemas.LamaSettings
    provenance: schemas.LamaProvenance
    scores: dict[str, schemas.LamaScoreEntry]

    @cached_property
    def row_counts(self) -> dict[tuple[str, str], int]:
        """Rows read, by relation and template. Skipped rows count, so a longer word list adds nothing."""
        counts = {}
        for key in self.settings["relations"]:
            entry, template = self.scores[key], str(self.settings["templates"].get(key))
            counts[key, template] = entry["n"] + sum(entry["skipped"].values())
        return counts

    def _check_consistency(self) -> None:
        for key in self.settings["relations"]:
            self._require_keys(self.scores, "scores", key)
            self._require_keys(self.scores[key], f"scores.{key}", "skipped")
        for key, entry in self.scores.items():
            self._require_keys(entry, f"scores.{key}", "partial")


class StoredRankingResult(StoredResult):
    settings: schemas.RankingSettings
    provenance: schemas.RankingProvenance
    scores: dict[str, schemas.RankingScoreEntry]

    item_noun = "facts"

    @property
    def method(self) -> dict[str, Any]:
        """The settings in which results that are paired may differ, although equal ones are preferred."""
        return {"scoring": self.settings["scoring"]}

    @property
    def table_name(self) -> str:
        return self.task

    @property
    def report_metrics(self) -> list[str]:
        return self.provenance["compared"]

    def _check_consistency(self) -> None:
        if not self.provenance["compared"]:
            raise ValueError("provenance.compared: empty")
        self._require_keys(self.provenance["measures"], "provenance.measures", *self.report_metrics)


class StoredQaResult(StoredRankingResult):
    settings: schemas.QaSettings  # type: ignore[assignment]
    provenance: schemas.QaProvenance
    scores: dict[str, schemas.RankingScoreEntry]

    item_noun = "questions"

    @property
    def method(self) -> dict[str, Any]:
        names = ("protocol", "scoring", "num_fewshot", "examples", "max_new_tokens", "chat_template")
        return {name: value for name, value in self.settings.items() if name in names}

    @property
    def table_name(self) -> str:
        return self.probe if self.task == "file" else self.task

    @property
    def report_metrics(self) -> list[str]:
        return [*self.provenance["compared"], "abstained"]

    @property
    def is_generated(self) -> bool:
        """False for a masked model, which ranks answers."""
        return self.settings["scoring"] == "generation"


class StoredExposureResult(StoredResult):
    settings: schemas.ExposureSettings
    provenance: schemas.ExposureProvenance
    scores: dict[str, schemas.ExposureScoreEntry]


class StoredAutoPromptResult(StoredResult):
    settings: schemas.AutoPromptSettings
    provenance: schemas.AutoPromptProvenance
    scores: dict[str, schemas.AutoPromptScoreEntry]

    @property
    def iteration_counts(self) -> list[int]:
        """One count, or for the task "facts" a count for each relation."""
        iterations = self.settings["iterations"]
        return iterations if isinstance(iterations, list) else [iterations]

    @staticmethod
    def get_primary_score(task: str) -> tuple[str, str]:
        """Return the score key and the metric that reports show for `task`."""
        return ("TREx", "p@1") if task == "facts" else (task, "accuracy")

    def _check_consistency(self) -> None:
        key, metric = self.get_primary_score(self.task)
        self._require_keys(self.scores, "scores", key)
        if self.item_count:
            majority_score = self.scores[key]["majority"].get(metric)
            validate_schema(majority_score, float, f"scores.{key}.majority.{metric}")
        if self.task == "facts":
            self._require_keys(self.provenance, "provenance", "lama_data")
            relations = self.settings.get("lama", {}).get("relations")
            validate_schema(relations, list[str], "settings.lama.relations")


class StoredFinetuneResult(StoredResult):
    settings: schemas.FinetuneSettings
    provenance: schemas.FinetuneProvenance
    scores: dict[str, schemas.FinetuneScoreEntry]

    def _check_consistency(self) -> None:
        if "transfer" in self.settings:
            self._require_keys(self.provenance, "provenance", "transfer")


_RESULT_CLASSES: dict[str, type[StoredResult]] = {
    "lama": StoredLamaResult,
    "exposure": StoredExposureResult,
    "autoprompt": StoredAutoPromptResult,
    "glue": StoredFinetuneResult,
    "squad": StoredFinetuneResult,
}


def _get_result_class(record: Record) -> type[StoredResult]:
    # This comes first, since mLAMA and LAMA's variants are ranking results whose probe is "lama".
    if "compared" in record.provenance:
        return StoredQaResult if record.probe == "qa" else StoredRankingResult
    return _RESULT_CLASSES.get(record.probe, StoredResult)


class StoredRun:
    """A run's results and training state, which are read on first use."""

    def __init__(self, run: Run) -> None:
        self.name = run.name
        self.directory = run.directory
        self.family, self._name_seed = split_seed_suffix(run.name)
        self._run = run

    @cached_property
    def all_results(self) -> list[StoredResult]:
        records = self._run.read_records()
        return [_get_result_class(record)(record, path, self.seed) for path, record in records.items()]

    @cached_property
    def outdated_results(self) -> set[StoredResult]:
        return set(find_outdated(self.all_results))

    def get_results[ResultT: StoredResult](self, result_class: type[ResultT]) -> list[ResultT]:
        """Return the results of this class that are not outdated."""
        return [
            result
            for result in self.all_results
            if isinstance(result, result_class) and result not in self.outdated_results
        ]

    @cached_property
    def training_state(self) -> TrainingState | None:
        """The state of the final model, or else of the newest checkpoint."""
        training_directory = TrainingDirectory(self.directory)
        for directory in [training_directory.model_path, *training_directory.list_checkpoints()[-1:]]:
            if (directory / STATE_FILE).is_file():
                return TrainingState.read(directory)
        return None

    @property
    def training_settings(self) -> dict[str, Any]:
        """Empty unless factlab trained the model."""
        return self.training_state.settings if self.training_state else {}

    @property
    def seed(self) -> int:
        return self.training_settings.get("seed", self._name_seed)

    @cached_property
    def incomplete_reason(self) -> str | None:
        """The progress of an incomplete training, as text. None for any other run."""
        state = self.training_state or self._read_probed_checkpoint_state()
        if state and state.progress.step < (state.settings.get("steps") or 0):
            return f"step {state.progress.step:,} of {state.settings['steps']:,}"
        if (self.directory / LOG_FILE).exists() and not TrainingDirectory(self.directory).is_finished:
            return "no model saved"
        return None

    def _read_probed_checkpoint_state(self) -> TrainingState | None:
        """Return the state of another run's checkpoint, if that is the model of this run's results."""
        if not self.all_results:
            return None
        model_path = Path(str(self.all_results[0].provenance.get("model")))
        if model_path.name.startswith("checkpoint-") and (model_path / STATE_FILE).is_file():
            return TrainingState.read(model_path)
        return None


def add_tilt_suffix(name: str) -> str:
    return name.removesuffix(TILT_SUFFIX) + TILT_SUFFIX


def split_seed_suffix(name: str) -> tuple[str, int]:
    """Return a run's family and seed: ("uu", 1) for "uu-s1", and ("uu", 0) for "uu"."""
    match = _SEED_SUFFIX.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 0)


def find_runs(runs_directory: Path) -> list[StoredRun]:
    """Return the runs in a directory, sorted by family and seed."""
    paths = sorted(runs_directory.glob("[!.]*/"), key=lambda path: split_seed_suffix(path.name))
    return [
        StoredRun(Run(runs_directory, path.name))
        for path in paths
        if any((path / marker).exists() for marker in _RUN_MARKERS)
    ]
