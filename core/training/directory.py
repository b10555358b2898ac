"""The directory of a training run: its lock, its checkpoints and its final model."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
lazy from safetensors import safe_open
lazy from safetensors.torch import save_file
lazy from torch import Tensor

from ..errors import InputError, TrainingError
from ..io.atomic import WriteError, atomic_directory, atomic_rmtree, clear_scratch, fsync_path
from ..io.hashing import hash_file
from ..models.layout import LOG_FILE, WEIGHTS_FILE
from ..models.loading import handle_load_errors, silence_transformers
from ..models.source import ModelSource
from .bundle import ModelBundle
from .state import STATE_FILE, TrainingState

_OPTIMIZER_FILE = "optimizer.safetensors"
_CHECKPOINT_PREFIX = "checkpoint-"
_LOCK_TIMEOUT_SECONDS = 0.2  # not 0, because `is_in_use` holds the lock briefly


def read_training_state(source: ModelSource) -> TrainingState | None:
    """Return the state that is saved with a model, or None unless factlab trained it."""
    path = source.get_saved_file(STATE_FILE)
    return TrainingState.read(path.parent) if path else None


class TrainingDirectory:
    """Holds `checkpoint-STEP/` and, at the end, `model/`. `from_pretrained` loads either.

    Both are written atomically by the one process that holds the lock. The final model is never replaced.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "model"
        self._lock_path = path / ".training.lock"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the directory's lock, and delete the temporary files of killed processes.

        Raises:
            InputError: If another process holds the lock.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._lock_path)
        try:
            lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except Timeout as error:
            raise InputError(
                f"Another process is training in {self.path}. Stop it, or choose another --name."
            ) from error
        try:
            clear_scratch(self.path)
            # With the lock held, these have no live writer on any machine.
            for stale_directory in self.path.glob(".scratch-*/"):
                shutil.rmtree(stale_directory, ignore_errors=True)
            for stale_lock in self.path.glob(".scratch-*.lock"):  # of a writer killed before mkdir
                stale_lock.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    @property
    def is_in_use(self) -> bool:
        if not self._lock_path.exists():
            return False
        with suppress(Timeout), FileLock(self._lock_path, timeout=0):
            return False
        return True

    @property
    def is_finished(self) -> bool:
        return self.model_path.exists()

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoint directories in ascending order of step."""
        steps = {
            path: int(suffix)
            for path in self.path.glob(f"{_CHECKPOINT_PREFIX}*")
            if (suffix := path.name.removeprefix(_CHECKPOINT_PREFIX)).isdecimal()
        }
        return sorted(steps, key=steps.__getitem__)

    def read_latest_state(self) -> TrainingState | None:
        """Return the state of the final model, or else of the latest checkpoint, or else None."""
        if self.is_finished:
            return TrainingState.read(self.model_path)
        checkpoints = self.list_checkpoints()
        return TrainingState.read(checkpoints[-1]) if checkpoints else None

    def read_matching_state(self, settings: dict[str, Any]) -> TrainingState | None:
        """Return `read_latest_state()`, or raise `InputError` if its settings differ from `settings`."""
        state = self.read_latest_state()
        if state and (differences := state.describe_differences(settings)):
            status = "a finished run" if self.is_finished else "a run in progress"
            raise InputError(
                f"{self.path} holds {status} with other settings: {differences}. "
                "Repeat its settings, or choose another --name."
            )
        return state

    def restore(self, bundle: ModelBundle, optimizer_state: Mapping[str, Tensor]) -> None:
        """Verify the latest checkpoint, and load it into `bundle` and `optimizer_state` in place."""
        checkpoint = self.list_checkpoints()[-1]
        for file_name, expected_hash in TrainingState.read(checkpoint).checksums.items():
            path = checkpoint / file_name
            if not path.is_file() or hash_file(path) != expected_hash:
                raise InputError(
                    f"{path} is damaged: it is missing or fails its checksum. Restore it, or move "
                    f"{checkpoint} away to resume from an earlier checkpoint or from step 0."
                )
        with handle_load_errors(f"Cannot read {checkpoint}"):
            bundle.restore(checkpoint)
            with safe_open(checkpoint / _OPTIMIZER_FILE, "pt") as file:
                for name, tensor in optimizer_state.items():
                    tensor.copy_(file.get_tensor(name))

    def save_checkpoint(
        self, bundle: ModelBundle, optimizer_state: Mapping[str, Tensor], state: TrainingState
    ) -> Path:
        """Save a checkpoint, delete those that it supersedes, and return its path."""
        checkpoint = self.path / f"{_CHECKPOINT_PREFIX}{state.progress.step}"
        weight_files = [Path(subdirectory, WEIGHTS_FILE).as_posix() for subdirectory in bundle.modules]
        with self._write_atomically(checkpoint) as temporary_directory:
            bundle.save(temporary_directory, is_checkpoint=True)
            save_file(dict(optimizer_state), temporary_directory / _OPTIMIZER_FILE)
            checksums = {
                name: hash_file(temporary_directory / name) for name in [*weight_files, _OPTIMIZER_FILE]
            }
            replace(state, checksums=checksums).write(temporary_directory)
        self.remove_superseded()
        return checkpoint

    def save_model(self, bundle: ModelBundle, state: TrainingState, model_card: str) -> None:
        """Save the final model, and delete the checkpoints that are not pinned."""
        with self._write_atomically(self.model_path) as temporary_directory:
            bundle.save(temporary_directory)
            (temporary_directory / "README.md").write_text(model_card, encoding="utf-8")
            state.write(temporary_directory)
        self.remove_superseded()

    def pin_latest_checkpoint(self) -> None:
        checkpoint = self.list_checkpoints()[-1]
        replace(TrainingState.read(checkpoint), is_pinned=True).write(checkpoint)

    def remove_superseded(self) -> None:
        """Delete each unpinned checkpoint that precedes the final model or the latest checkpoint."""
        checkpoints = self.list_checkpoints()
        for checkpoint in checkpoints if self.is_finished else checkpoints[:-1]:
            if (checkpoint / STATE_FILE).is_file() and not TrainingState.read(checkpoint).is_pinned:
                atomic_rmtree(checkpoint)

    def describe_checkpoint(self) -> str:
        """Return a sentence for an error message that names the checkpoint from which to resume."""
        checkpoints = self.list_checkpoints()
        return f"{checkpoints[-1]} is kept." if checkpoints else "No checkpoint had been saved."

    @contextmanager
    def _write_atomically(self, path: Path) -> Iterator[Path]:
        log_path = self.path / LOG_FILE
        try:
            with silence_transformers(), atomic_directory(path) as temporary_directory:
                yield temporary_directory
                if log_path.exists():  # the saved state records the log's size
                    fsync_path(log_path)
        except WriteError as error:
            raise TrainingError(f"{error} {self.describe_checkpoint()}") from error
