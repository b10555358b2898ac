"""Negated LAMA (Kassner and Schütze 2020)."""

from collections.abc import Sequence
from pathlib import Path

from ....core.errors import InputError
from ....core.io.downloads import create_sha256_validator, fetch_archive, fetch_file, get_cache_directory
from ....core.io.strings import fold_name
from ...facts.json_rows import read_json_rows
from ...facts.templates import Template, parse_template
from .. import official
from ..config import LamaConfig
from ..examples import RelationExamples
from ..names import index_keys_by_name
from ..official import get_dataset_name, get_relative_path
from .contrasts import add_field_contrasts, add_template_contrasts

_DATA_URL = "https://dl.fbaipublicfiles.com/LAMA/negated_data.tar.gz"
_DATA_SHA256 = "1a151058e6608e47983ea4c99c50bb69248c1c0763a04a3793b0a0b657aa0b61"
_TEMPLATES_URL = "https://s3.amazonaws.com/datasets.huggingface.co/lama/relations.jsonl"
_TEMPLATES_SHA256 = "154be499a67d5a681bdeaff3bce578a64064c6ce73e471523c6423071e3e5298"
_GOOGLE_RE_NEGATIONS = {
    "Google_RE/date_of_birth": "[X] (not born [Y]).",
    "Google_RE/place_of_birth": "[X] was not born in [Y] .",
    "Google_RE/place_of_death": "[X] did not die in [Y] .",
}
# The official file gives each of these the negation of the relation in the line above it.
_CORRECTIONS = {
    ("TREx/P103", "[X] is not owned by [Y] ."): "The native language of [X] is not [Y] .",
    ("TREx/P190", "The native language of [X] is not [Y] ."): "[X] and [Y] are not twin cities .",
}
_SKIP_REASON = "no negation"


def fetch_negated_data() -> Path:
    archive_path = get_cache_directory() / "negated" / "negated_data.tar.gz"
    directory = fetch_archive(
        _DATA_URL, archive_path, ".", map(get_relative_path, official.RELEASE), _DATA_SHA256
    )
    _fetch_templates(directory / "relations.jsonl")
    return directory


def add_negations(
    relations: Sequence[RelationExamples], data_directory: Path, config: LamaConfig
) -> list[RelationExamples]:
    negations = {key: Template(text) for key, text in _GOOGLE_RE_NEGATIONS.items()}
    if trex_keys := [relation.key for relation in relations if get_dataset_name(relation.key) == "TREx"]:
        path = Path(config.variant_data or data_directory).expanduser() / "relations.jsonl"
        if not any(row.get_text("template_negated", required=False) for row in read_json_rows(path)):
            if config.variant_data:
                raise InputError(f'{path} has no "template_negated".')
            path = _fetch_templates(get_cache_directory() / "negated" / "relations.jsonl")
        negations |= _read_negations(path, trex_keys)
    return [
        add_template_contrasts(relation, negations.get(relation.key), _SKIP_REASON)
        if relation.relation.template
        else add_field_contrasts(relation, "negated", _SKIP_REASON)
        for relation in relations
    ]


def _fetch_templates(path: Path) -> Path:
    if path.exists():
        return path
    return fetch_file(_TEMPLATES_URL, path, create_sha256_validator(_TEMPLATES_SHA256))


def _read_negations(path: Path, keys: list[str]) -> dict[str, Template]:
    keys_by_name = index_keys_by_name(keys)
    negations: dict[str, Template] = {}
    for row in read_json_rows(path):
        if not (text := row.get_text("template_negated", required=False)):
            continue
        for key in keys_by_name.get(fold_name(row.get_text("relation")), []):
            negation = parse_template(_CORRECTIONS.get((key, text), text), row.location)
            if negations.setdefault(key, negation) != negation:
                raise InputError(f"{row.location}: a second negation for {key}. Keep one for each relation.")
    return negations
