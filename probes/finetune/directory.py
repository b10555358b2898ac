"""The directory of one fine-tuning: `runs/NAME/finetuned/KEY`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from ...core.distributed import DistributedContext
from ...core.errors import InputError
from ...core.identity import compute_result_key
from ...core.io.atomic import atomic_rmtree, clear_scratch, scratch_directory
from ...core.runs import FINETUNED_DIRECTORY, OWNER_FILE_PREFIX
from ...core.training.directory import TrainingDirectory
from ..model_handle import ModelHandle
from .tasks.base import FinetuneTask

# A trained model can be evaluated with any value of these settings.
_EVALUATION_SETTINGS = ("threshold", "data_sha256", "transfer", "by_character")
_KEEP_MARKER = ".keep"  # a directory with this file is never removed
_REQUEST_MARKER_PREFIX = ".for-"  # followed by a hash of the results for which the model is trained


class FinetuneDirectory(TrainingDirectory):
    """Holds the checkpoints and the final model until the results are saved. Only rank 0 accesses it."""

    def __init__(
        self, parent: Path, task: FinetuneTask[Any, Any], training_settings: dict[str, Any], request_hash: str
    ) -> None:
        super().__init__(parent / compute_result_key(task.probe_name, task.name, training_settings))
        self.training_settings = training_settings
        self._keep_marker = self.path / _KEEP_MARKER
        self._request_marker = self.path / f"{_REQUEST_MARKER_PREFIX}{request_hash[:12]}"

    @property
    def is_pinned(self) -> bool:
        """Whether any invocation has requested `--keep-model`."""
        return self._keep_marker.exists()

    def acquire(self, handle: ModelHandle, exit_stack: ExitStack, *, keep_model: bool) -> None:
        """Lock the directory until `exit_stack` closes, and claim the run for the model of `handle`."""
        run = handle.run
        with run.lock_ownership(handle.source.saved_path, handle.fingerprint) if run else nullcontext():
            exit_stack.enter_context(self.lock())
            (self.path / f"{OWNER_FILE_PREFIX}{handle.fingerprint}").touch()
        (self._keep_marker if keep_model else self._request_marker).touch()

    def remove_unless_pinned(self) -> None:
        if not self.is_pinned:
            atomic_rmtree(self.path)
        self._remove_parent_if_empty()

    def remove_if_stale(self) -> None:
        """Remove the directory of a process that was killed after saving the requested results."""
        if self._request_marker.exists():
            with suppress(InputError, OSError), self.lock():  # another process may be using it
                self.remove_unless_pinned()
        self._remove_parent_if_empty()

    def _remove_parent_if_empty(self) -> None:
        clear_scratch(self.path.parent)
        with suppress(OSError):
            self.path.parent.rmdir()


@contextmanager
def open_finetune_directory(
    handle: ModelHandle,
    task: FinetuneTask[Any, Any],
    settings: Mapping[str, Any],
    request_hash: str,
    distributed: DistributedContext,
) -> Iterator[FinetuneDirectory]:
    """Yield the directory for a result's `settings`, without creating it. Without a run, it is temporary."""
    run = handle.run
    parent_context = (
        nullcontext(run.directory / FINETUNED_DIRECTORY) if run else scratch_directory(Path(gettempdir()))
    )
    with parent_context as parent:
        training_settings = distributed.run_on_rank_zero(
            lambda: _get_training_settings(parent, task, settings)
        )
        yield FinetuneDirectory(parent, task, training_settings, request_hash)


def _get_training_settings(
    parent: Path, task: FinetuneTask[Any, Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings that determine the weights. Those of version 0.5.0 have no `model_sha256`."""
    training_settings = {name: value for name, value in settings.items() if name not in _EVALUATION_SETTINGS}
    legacy_settings = {name: value for name, value in training_settings.items() if name != "model_sha256"}
    legacy_path = parent / compute_result_key(task.probe_name, task.name, legacy_settings)
    return legacy_settings if legacy_path.is_dir() else training_settings
