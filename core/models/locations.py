"""What a model argument names, and the default name of its run. The Hub is not contacted."""

import re
from pathlib import Path
from typing import NamedTuple

from ..errors import ModelError
from ..io.hub import is_hub_id
from .layout import LOG_FILE
from .patterns import expand_pattern, is_model_directory, is_pattern

_GENERIC_DIRECTORY_NAME = re.compile(r"model|checkpoint-\d+")


class ModelLocation(NamedTuple):
    location: str  # a Hub id, ID@REVISION or an absolute path
    default_name: str


def locate_model(spec: str | Path, runs_directory: Path | None) -> ModelLocation:
    """Resolve `spec` as a directory, else a run's name, else a Hub id. A pattern must match one model."""
    if is_pattern(spec, runs_directory):
        matches = expand_pattern(spec, runs_directory)
        if len(matches) > 1:
            raise ModelError(
                f"The pattern {str(spec)!r} matches {len(matches)} models, from {matches[0]} to "
                f"{matches[-1]}. Pass one of them."
            )
        return locate_directory(matches[0], runs_directory)
    path = Path(spec).expanduser()
    run_candidates = [path, runs_directory / path] if runs_directory else [path]
    for directory in [path, *(run_directory / "model" for run_directory in run_candidates)]:
        if is_model_directory(directory):
            return locate_directory(directory, runs_directory)
    for directory in run_candidates:
        if (directory / LOG_FILE).is_file():
            raise ModelError(
                f"The run {spec} has not finished training. Repeat its command, or pass one of its "
                f"checkpoints: {directory}/checkpoint-STEP."
            )
    if path.exists():
        raise ModelError(
            f"{spec} is not a model: pass a directory with a config.json, as save_pretrained writes."
        )
    name, separator, revision = str(spec).partition("@")
    is_run = runs_directory and (runs_directory / name / "model").is_dir()
    if name and revision and (Path(name).expanduser().exists() or is_run):
        raise ModelError(
            f"{name} is a local path or a run, so it has no revision {revision!r}. "
            "Only a Hub id takes @REVISION; for a checkpoint, pass its directory."
        )
    if isinstance(spec, Path) or not is_hub_id(spec):
        raise ModelError(
            f"There is no model at {spec}. Pass a Hub id, ID@REVISION, a directory or the name of a run."
        )
    return ModelLocation(spec, Path(name).name + separator + revision.replace("/", "-"))


def locate_directory(directory: Path, runs_directory: Path | None) -> ModelLocation:
    # Symlinks stay unresolved where possible: `best` is a better name than the checkpoint it points to.
    directory = directory.resolve() if ".." in directory.parts else directory.absolute()
    name, parent = directory.name, directory.parent
    if name == "model" and runs_directory and parent.parent.resolve() == runs_directory.resolve():
        name = parent.name
    elif _GENERIC_DIRECTORY_NAME.fullmatch(name):
        name = f"{parent.name}-{name}"
    return ModelLocation(str(directory), name)
