"""A study's unit of work, and the manifest of the stages that are complete."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

import orjson

from ...core.errors import InputError, summarize_error
from ...core.io.atomic import atomic_write
from ...core.schema import check_format_version, validate_schema
from .config import ProbeName

StageKind = Literal["slice", "tokenizer", "relevance", "pretrain", ProbeName]

MANIFEST_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A unit of work that is skipped when the study is repeated with the same settings.

    Attributes:
        name: Its key in the manifest.
        settings: Everything that determines its output.
        run: Does the work, and returns the files that it wrote.
        task: The probe's task, LAMA's protocol, or the pretraining objective.
        run_name: The run that it trains or evaluates.
        validate_inputs: Called before any stage runs, once for each `kind` and `task`.
        is_distributed: Whether all ranks call `run`, and not only rank 0.
    """

    kind: StageKind
    name: str
    settings: Mapping[str, Any]
    run: Callable[[], Sequence[Path]]
    task: str = ""
    run_name: str = ""
    validate_inputs: Callable[[], None] | None = None
    is_distributed: bool = False


class _ManifestEntry(TypedDict):
    settings: dict[str, Any]
    files: list[str]  # relative to the runs directory
    seconds: float


class _ManifestFile(TypedDict):
    format: int
    steps: dict[str, _ManifestEntry]  # by stage name


class StageManifest:
    """The record of completed stages, which is stored in `study/ledger.json`."""

    def __init__(self, runs_directory: Path) -> None:
        self._runs_directory = runs_directory
        self._path = runs_directory / "study" / "ledger.json"
        self._entries = self._read_entries() if self._path.exists() else {}

    def is_complete(self, stage: Stage) -> bool:
        """Return whether `stage` completed with its present settings, and its files still exist."""
        entry = self._entries.get(stage.name)
        if entry is None or entry["settings"] != to_json_values(stage.settings):
            return False
        return all((self._runs_directory / file).exists() for file in entry["files"])

    def record_start(self, stage: Stage) -> None:
        """Invalidate the stage's earlier entry, because its files may now be overwritten."""
        if entry := self._entries.get(stage.name):
            entry["settings"] = {}
            self._save()

    def record_completion(self, stage: Stage, files: Sequence[Path], seconds: float) -> None:
        """Save the stage's entry. Its earlier results move to `superseded/`, where reports ignore them."""
        relative_paths = [file.relative_to(self._runs_directory).as_posix() for file in files]
        if previous_entry := self._entries.get(stage.name):
            for relative_path in previous_entry["files"]:
                if relative_path not in relative_paths:
                    _move_to_superseded(self._runs_directory / relative_path)
        self._entries[stage.name] = _ManifestEntry(
            settings=to_json_values(stage.settings), files=relative_paths, seconds=round(seconds, 1)
        )
        self._save()

    def _read_entries(self) -> dict[str, _ManifestEntry]:
        try:
            content = orjson.loads(self._path.read_bytes())
            check_format_version(content, MANIFEST_FORMAT, self._path)
            validate_schema(content, _ManifestFile)
        except ValueError as error:
            raise InputError(
                f"{self._path} is corrupt ({summarize_error(error)}). Delete it; trained models are reused."
            ) from error
        return content["steps"]

    def _save(self) -> None:
        write_json(self._path, _ManifestFile(format=MANIFEST_FORMAT, steps=self._entries))


def _move_to_superseded(path: Path) -> None:
    if path.is_file():
        directory = path.with_name("superseded")
        directory.mkdir(exist_ok=True)
        path.replace(directory / path.name)


def to_json_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` as they are read back from JSON, so that they can be compared with stored ones."""
    return orjson.loads(orjson.dumps(settings, default=str))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(orjson.dumps(content, option=orjson.OPT_INDENT_2) + b"\n")
