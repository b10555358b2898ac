"""`training.json`: the settings and the progress that are saved with a checkpoint or a final model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import orjson

from ..errors import InputError, summarize_error
from ..io.atomic import atomic_write
from ..schema import Count, check_format_version, validate_schema

FORMAT_VERSION = 2
STATE_FILE = "training.json"

# Keys of `TrainingProgress.counts` in a run with several sources or languages.
STEP_COUNT_PREFIX = "steps of "  # followed by a source's name
TOKEN_COUNT_PREFIX = "tokens in "  # followed by a language
CORPUS_SOURCE = "corpus"

# The objective and the masking of Sadeq et al. 2023.
PAPER_MASKING_SETTINGS = {
    "objective": "mlm",
    "masking": "token",
    "mask_rate": None,
    "span_length": None,
    "max_span": None,
    "phrases": None,
    "noise": None,
    "pack": False,
}


@dataclass(kw_only=True)
class TrainingProgress:
    """The counters that the training loop updates. The field names are stored keys.

    An invocation is one process's part of a run, from its start or resumption to its exit.
    """

    step: Count = 0  # the number of completed steps
    seconds: float = 0.0  # spent in the loop, over all invocations
    counts: dict[str, int] = field(default_factory=dict)  # the sum of every `TrainStep.counts`
    timed_tokens: Count = 0  # of every step but the first of each invocation
    timed_seconds: float = 0.0
    unlogged: list[list[float]] = field(default_factory=list)  # [loss, gradient norm] since the last log line
    latest: dict[str, Any] = field(default_factory=dict)  # the last logged value of each metric
    evaluated_step: int = -1  # the step of the last evaluation
    log_bytes: Count = 0  # the size of the log at this checkpoint
    peak_gpu_bytes: Count | None = None  # on rank 0, in the last invocation
    hardware: list[str] = field(default_factory=list)  # in order of use

    @property
    def tokens_per_second(self) -> float | None:
        return self.timed_tokens / self.timed_seconds if self.timed_tokens and self.timed_seconds else None

    @property
    def step_seconds(self) -> float | None:
        """The duration of all steps at steady-state throughput, without evaluation and saving."""
        return self.tokens_per_second and self.counts.get("tokens", 0) / self.tokens_per_second

    @property
    def mask_rate(self) -> float | None:
        maskable_count = self.counts.get("maskable")
        return self.counts.get("selected", 0) / maskable_count if maskable_count else None

    def compute_fractions(self, prefix: str) -> dict[str, float]:
        """Return the counts whose keys start with `prefix`, normalized to sum to 1 and without the prefix."""
        counts = {
            key.removeprefix(prefix): count
            for key, count in sorted(self.counts.items())
            if key.startswith(prefix)
        }
        total = sum(counts.values()) or 1
        return {name: count / total for name, count in counts.items()}

    def record_hardware(self, hardware: str) -> None:
        if self.hardware[-1:] != [hardware]:
            self.hardware.append(hardware)


class _StoredState(TypedDict):
    """The content of `STATE_FILE`."""

    format: int
    settings: dict[str, Any]
    progress: TrainingProgress
    about: dict[str, Any]
    checksums: NotRequired[dict[str, str]]
    is_kept: NotRequired[bool]


class _CommonSettings(TypedDict, total=False):
    """The settings that readers compute with. Each kind of job adds others."""

    arm: str | None
    objective: str
    masking: str | None
    seed: Count
    steps: float | None
    text_version: int


class _CommonMetadata(TypedDict, total=False):
    """The metadata that readers compute with."""

    parameters: Count | None
    starts_at_frequencies: bool | None


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """Everything besides tensors that is needed to resume or describe a run."""

    settings: dict[str, Any]  # everything that determines the trained weights
    progress: TrainingProgress
    metadata: dict[str, Any]  # values that may differ between invocations, such as paths
    checksums: dict[str, str] = field(default_factory=dict)  # of a checkpoint's files, by relative path
    is_pinned: bool = False  # whether the checkpoint stays when a later one is saved

    def write(self, directory: Path) -> None:
        content = _StoredState(
            format=FORMAT_VERSION,
            settings=self.settings,
            progress=self.progress,
            about=self.metadata,
            checksums=self.checksums,
            is_kept=self.is_pinned,
        )
        with atomic_write(directory / STATE_FILE) as temporary_path:
            temporary_path.write_bytes(orjson.dumps(content, option=orjson.OPT_INDENT_2) + b"\n")

    @staticmethod
    def read(directory: Path) -> TrainingState:
        """Return the state in `directory`, migrated to the current format.

        Raises:
            InputError: If the file is missing, invalid or of a newer format.
        """
        path = directory / STATE_FILE
        try:
            content = orjson.loads(path.read_text(encoding="utf-8-sig"))
            version = check_format_version(content, FORMAT_VERSION, path)
            validate_schema(content, _StoredState)
            validate_schema(content["settings"], _CommonSettings, "settings")
            validate_schema(content["about"], _CommonMetadata, "about")
            progress = TrainingProgress(**content["progress"])
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"{path} is damaged, or its model was not trained by factlab ({summarize_error(error)}). "
                "Move the directory away, or choose another --name."
            ) from error
        return TrainingState(
            settings=_migrate_format_1_settings(content["settings"]) if version == 1 else content["settings"],
            progress=progress,
            metadata=content["about"],
            checksums=content.get("checksums", {}),
            is_pinned=content.get("is_kept", False),
        )

    def describe_differences(self, settings: dict[str, Any]) -> str:
        """Describe how `settings` differ from the stored ones, once they are converted to JSON types."""
        json_settings = orjson.loads(orjson.dumps(settings))
        return describe_changes(self.settings, dict.fromkeys(self.settings) | json_settings)


def _migrate_format_1_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Add the masking settings, which format 1 does not store because it allows only the paper's."""
    is_pretraining = "arm" in settings
    return settings | PAPER_MASKING_SETTINGS if is_pretraining else settings


def describe_changes(previous: dict[str, Any], current: dict[str, Any]) -> str:
    """Return a clause for each key of `current` whose value has changed, or "" if none has."""
    return "; ".join(
        f"{key.replace('_', '-')} was {previous.get(key)} and is now {value}"
        for key, value in current.items()
        if previous.get(key) != value
    )
