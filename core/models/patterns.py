"""Glob patterns that name several checkpoints, such as `runs/vw/checkpoint-*`."""

import glob
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..logs import get_logger
from .adapters import ADAPTER_CONFIG

logger = get_logger(__name__)


def is_model_directory(directory: Path) -> bool:
    return any((directory / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def is_pattern(spec: Any, runs_directory: Path | None) -> bool:
    """Return whether `spec` has wildcards and is not the literal name of a directory or a run."""
    if not isinstance(spec, str | Path) or not glob.has_magic(str(spec)):
        return False
    path = Path(spec).expanduser()
    return not (path.exists() or (runs_directory and (runs_directory / path).exists()))


def expand_pattern(pattern: str | Path, runs_directory: Path | None) -> list[Path]:
    """Return the model directories and finished runs that match, with numbers in numerical order.

    A pattern without a model in the working directory is matched in `runs_directory`.

    Raises:
        ModelError: If it matches no model.
    """
    all_matches = []
    for root in [Path(), *([runs_directory] if runs_directory else [])]:
        names = glob.glob(str(Path(pattern).expanduser()), root_dir=root, recursive=True)  # noqa: PTH207
        matches = [root / name for name in sorted(names, key=_split_numbers)]
        directories: dict[Path, Path] = {}  # by target, because `**` matches both a run and its model
        for path in filter(Path.is_dir, matches):
            directory = path if is_model_directory(path) else path / "model"
            if is_model_directory(directory):
                directories.setdefault(directory.absolute(), directory)
        if directories:
            _warn_of_skipped(pattern, matches, list(directories.values()))
            return list(directories.values())
        all_matches += matches
    if all_matches:
        raise ModelError(
            f"The pattern {str(pattern)!r} matches no model: its matches, such as {all_matches[0]}, are not "
            f"directories with a config.json or {ADAPTER_CONFIG}."
        )
    searched = f"the working directory or {runs_directory}" if runs_directory else "the working directory"
    origin = "" if Path(pattern).expanduser().is_absolute() else f" in {searched}"
    raise ModelError(
        f"The pattern {str(pattern)!r} matches nothing{origin}. Check its path; the Hub is not searched."
    )


def _split_numbers(text: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", text))]


def _warn_of_skipped(pattern: str | Path, matches: Sequence[Path], directories: Sequence[Path]) -> None:
    used = {path for directory in directories for path in (directory, *directory.parents)}
    if skipped := [path for path in matches if path.is_dir() and path not in used]:
        logger.warning(
            f"Skipping {len(skipped)} of the directories that match {str(pattern)!r}, such as {skipped[0]}: "
            "they contain no model."
        )


def disambiguate_names(names: Sequence[str], directories: Sequence[Path]) -> list[str]:
    """Replace each duplicate in `names` by enough components of its directory to tell it apart."""
    unique_names = list(names)
    for depth in range(2, max((len(directory.parts) for directory in directories), default=0)):
        counts = Counter(unique_names)
        unique_names = [
            "-".join(directory.parts[1:][-depth:]) if counts[name] > 1 else name
            for name, directory in zip(unique_names, directories, strict=True)
        ]
    return unique_names
