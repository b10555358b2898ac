"""A study's design: the settings that all of its runs share. It is frozen once a run has a checkpoint."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict

import orjson

from ...core.errors import InputError, summarize_error
from ...core.schema import validate_schema
from ...core.training.state import STATE_FILE, describe_changes
from .stages import to_json_values, write_json


class InputSettings(TypedDict):
    """The keys of a design that identify the text and its tokenizer. The other keys are training options."""

    corpus: str  # a hash of its content
    start: str | None  # the model or the tokenizer that the study starts from
    vocab_size: int | None
    text_version: NotRequired[int]  # absent for version 1


def read_frozen_design(runs_directory: Path) -> dict[str, Any] | None:
    """Return the stored design, or None if no run has a checkpoint or a model yet."""
    path = _get_design_path(runs_directory)
    if not (path.exists() and any(runs_directory.glob(f"*/*/{STATE_FILE}"))):
        return None
    try:
        design = orjson.loads(path.read_bytes())
        validate_schema(design, InputSettings)
    except ValueError as error:
        raise InputError(f"{path} is corrupt ({summarize_error(error)}). Choose another --runs.") from error
    return design


def check_design(runs_directory: Path, design: dict[str, Any]) -> None:
    """Raise `InputError` if the directory has a frozen design that differs from `design`."""
    frozen_design = read_frozen_design(runs_directory)
    if frozen_design is None:
        return
    # A key that `design` lacks is compared as None.
    changes = describe_changes(frozen_design, dict.fromkeys(frozen_design) | to_json_values(design))
    if changes:
        raise InputError(
            f"{runs_directory} contains a study with other settings: {changes}. "
            "Restore them, or choose another --runs."
        )


def save_design(runs_directory: Path, design: dict[str, Any]) -> None:
    write_json(_get_design_path(runs_directory), to_json_values(design))


def _get_design_path(runs_directory: Path) -> Path:
    return runs_directory / "study" / "design.json"
