"""A run's directory: one model's results, and the resume caches of interrupted evaluations."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock
lazy import pandas as pd
lazy from pandas import DataFrame

from .errors import InputError, suggest_names
from .io.atomic import WriteError, atomic_write
from .models.layout import LOG_FILE
from .records import Record, Result, read_record
from .training.directory import TrainingDirectory

MAX_NAME_BYTES = 200
FINETUNED_DIRECTORY = "finetuned"  # has a subdirectory for each fine-tuning
OWNER_FILE_PREFIX = ".from-"  # an empty file in such a subdirectory, whose name ends in a fingerprint


def check_run_name(name: str) -> None:
    is_file_name = name.isprintable() and not {"/", "\\"} & set(name) and name.strip(". ")
    if not is_file_name or len(name.encode()) > MAX_NAME_BYTES:
        raise InputError(f"{name!r} is not a valid directory name, so it cannot name a run. Choose another.")


@dataclass(frozen=True)
class Run:
    runs_directory: Path
    name: str

    def __post_init__(self) -> None:
        check_run_name(self.name)

    @classmethod
    def find(cls, runs_directory: Path, name: str) -> Run:
        """Return an existing run by its name, its path, or the id of the model that it is named after."""
        path = Path(name)
        run = cls(runs_directory, path.name or name)
        if not run.directory.is_dir():
            run_names = (directory.name for directory in runs_directory.glob("*/"))
            hint = suggest_names(run.name, run_names) or " --runs selects another directory."
            raise InputError(f"There is no run {run.name!r} in {runs_directory}.{hint}")
        if (path / "results").is_dir() and not path.samefile(run.directory):
            raise InputError(f"{name} is not in {runs_directory}. Pass its parent directory to --runs.")
        return run

    @property
    def directory(self) -> Path:
        return self.runs_directory / self.name

    def read_records(self) -> dict[Path, Record]:
        return {path: read_record(path) for path in sorted(self.directory.glob("results/[!.]*.json"))}

    def read_fingerprints(self) -> set[str | None]:
        """Return the fingerprints of the models that have results or fine-tunings in this run."""
        fingerprints = {record.provenance.get("fingerprint") for record in self.read_records().values()}
        owner_files = self.directory.glob(f"{FINETUNED_DIRECTORY}/*/{OWNER_FILE_PREFIX}*")
        return fingerprints | {path.name.removeprefix(OWNER_FILE_PREFIX) for path in owner_files}

    def check_ownership(self, model_path: str | None, fingerprint: str) -> None:
        """Raise `InputError` if the run belongs to another model.

        A run belongs to the model of its first result or fine-tuning. Until then, it belongs to the model
        that is saved or being trained in it. `model_path` is None for a model in memory, which may have been
        trained since it was loaded.
        """
        fingerprints = self.read_fingerprints()
        model_directory = self.directory / "model"
        if model_directory.is_dir():
            is_run_model = model_path is not None and Path(model_path).resolve() == model_directory.resolve()
            is_reserved = not fingerprints and not is_run_model
        else:
            is_reserved = (self.directory / LOG_FILE).exists() or TrainingDirectory(self.directory).is_in_use
        if is_reserved or fingerprints - {fingerprint}:
            raise InputError(
                f"{self.directory} belongs to another model (other weights or vocabulary). "
                "Choose another run for this model with --name."
            )

    @contextmanager
    def lock_ownership(self, model_path: str | None, fingerprint: str) -> Iterator[None]:
        """Check the ownership, and keep other models from claiming the run during a short block."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / ".lock"):
            self.check_ownership(model_path, fingerprint)
            yield

    def save(self, result: Result, model_path: str | None) -> Path:
        with self.lock_ownership(model_path, result.provenance["fingerprint"]):
            return result.write(self.directory / "results")

    def open_resume_cache(self, resume_key: str) -> ResumeCache:
        return ResumeCache(self.directory / "unfinished" / resume_key[:16])


class ResumeCache:
    """The finished shards and saved states of one evaluation. A missing or corrupt entry reads as None."""

    def __init__(self, directory: Path) -> None:
        # Created now, so that an unwritable directory fails before the evaluation starts.
        with suppress(FileNotFoundError):  # another process has just removed the empty parent
            directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory

    def read(self, shard_index: int) -> DataFrame | None:
        try:
            return pd.read_parquet(self._get_shard_path(shard_index), page_checksum_verification=True)
        except OSError, ValueError:
            return None

    def write(self, shard_index: int, items: DataFrame) -> None:
        with self._ignore_concurrent_discard(), atomic_write(self._get_shard_path(shard_index)) as temporary:
            items.to_parquet(temporary, index=False, write_page_checksum=True)

    def read_state(self, name: str) -> dict[str, Any] | None:
        try:
            return orjson.loads((self._directory / f"{name}.json").read_bytes())
        except OSError, ValueError:
            return None

    def write_state(self, name: str, state: Any) -> None:
        with self._ignore_concurrent_discard(), atomic_write(self._directory / f"{name}.json") as temporary:
            temporary.write_bytes(orjson.dumps(state))

    def discard(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
        with suppress(OSError):  # the parent may contain other evaluations' caches
            self._directory.parent.rmdir()

    def _get_shard_path(self, shard_index: int) -> Path:
        return self._directory / f"{shard_index}.parquet"

    @contextmanager
    def _ignore_concurrent_discard(self) -> Iterator[None]:
        """Ignore a write that fails because another process finished the same evaluation meanwhile."""
        try:
            yield
        except WriteError as error:
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
