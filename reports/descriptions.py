"""Text fragments that the notes of several sections use."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from ..core.markdown import escape_markdown, format_code
from .results import StoredResult

_SETTING_LABELS = {
    "train_sha256": "training data",
    "data_sha256": "data",
    "vocabulary": "tokenizer",
    "start": "size or starting point",
}
_MAX_HASH_LENGTH, _MAX_VALUE_LENGTH = 8, 80


def format_names(names: Iterable[str]) -> str:
    """Return a comma-separated list as Markdown."""
    return escape_markdown(", ".join(names))


def format_reasons(reasons: Iterable[str]) -> str:
    """Return the distinct reasons for partial results as Markdown."""
    return escape_markdown("; ".join(dict.fromkeys(reasons)))


def describe_differences(settings_by_run: Mapping[str, Mapping[str, Any]]) -> str:
    """Return Markdown such as "steps (uu 6, uw 3)", or "" if no setting differs.

    A setting is compared among the runs that have it.
    """
    differences = []
    for key in dict.fromkeys(key for settings in settings_by_run.values() for key in settings):
        values = {run: settings[key] for run, settings in settings_by_run.items() if key in settings}
        first_value = next(iter(values.values()))
        if any(value != first_value for value in values.values()):
            label = _SETTING_LABELS.get(key, key if " " in key else key.replace("_", "-"))
            listing = ", ".join(f"{run} {_format_setting(key, value)}" for run, value in values.items())
            differences.append(f"{label} ({listing})")
    return escape_markdown("; ".join(differences))


def _format_setting(key: str, value: Any) -> str:
    if value is None:
        return "unset"
    return str(value)[: _MAX_HASH_LENGTH if key.endswith("sha256") else _MAX_VALUE_LENGTH]


def describe_results[ResultT: StoredResult](
    results: Sequence[ResultT], describe_details: Callable[[ResultT], str] = lambda _: ""
) -> str:
    """Return the note that lists each distinct result key with the runs that have it."""
    labels_by_key: dict[str, list[str]] = {}
    for result in results:
        labels_by_key.setdefault(format_code(result.key) + describe_details(result), []).append(result.label)
    entries = [f"{key} of {format_names(dict.fromkeys(labels))}" for key, labels in labels_by_key.items()]
    note = f"Results: {'; '.join(entries)}."
    if served_labels := [result.label for result in results if "endpoint" in result.model_provenance]:
        note += (
            f" Scored through a server, in its own precision: {format_names(dict.fromkeys(served_labels))}."
        )
    if len({result.model_provenance.get("versions", {}).get("factlab") for result in results}) > 1:
        note += (
            " **Several versions of factlab produced them:** its changelog says which results to run again."
        )
    return note


def get_short_name(location: str) -> str:
    """Return the name of an absolute path. A published report must not reveal its author's directories."""
    path = PurePath(location)
    if not path.is_absolute():
        return location
    return path.parent.name if path.name == "model" else path.name


def shorten_path(location: str, all_locations: Sequence[str]) -> str:
    """Return the shortest suffix of an absolute path that no other of `all_locations` has."""
    path = PurePath(location)
    if not path.is_absolute():
        return location
    other_parts = [PurePath(other).parts for other in all_locations if other != location]
    for length in range(1, len(path.parts)):
        if all(parts[-length:] != path.parts[-length:] for parts in other_parts):
            return str(PurePath(*path.parts[-length:]))
    return str(path)
