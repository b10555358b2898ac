"""Reads the requested relations from a directory in LAMA's layout."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...core.errors import InputError
from ...core.io.hashing import hash_json
from ...core.io.strings import fold_name
from ...core.io.text import read_words
from ...core.result_schemas import ConceptNetSettings
from ..data_directory import find_benchmark_directory
from ..facts.names import get_natural_sort_key
from ..facts.templates import Template
from . import official
from .config import FULL_VOCABULARY, SAMPLE, LamaConfig
from .facts import Fact, read_facts
from .names import select_relations
from .official import DATASETS, SENTENCE_DATASETS, get_dataset_name
from .template_files import read_templates

SAMPLE_DIRECTORY = Path(__file__).with_name("sample")


@dataclass(frozen=True, kw_only=True)
class LamaRelation:
    key: str  # TREx/P19, Google_RE/place_of_birth, Squad or ConceptNet
    path: Path
    facts: list[Fact]
    lines: list[int]
    uuids: list[str]
    is_copy: list[bool]
    template: Template | None

    @cached_property
    def sha256(self) -> str:
        return hash_json(self.facts)

    @property
    def facts_hash(self) -> str:
        """A hash that ignores the row order, and T-REx's evidences, which copies often omit."""
        is_trex = get_dataset_name(self.key) == "TREx"
        rows = [
            (fact.subject, fact.object, fact.rejected, () if is_trex else fact.sentences)
            for fact in self.facts
        ]
        return official.compute_short_hash(sorted(rows))

    @property
    def has_changed_template(self) -> bool:
        expected_hash = official.RELEASE.get(self.key, {}).get("template")
        if not (self.template and expected_hash):
            return False
        return official.compute_short_hash(self.template.text) != expected_hash


@dataclass(frozen=True, kw_only=True)
class LamaBenchmark:
    origin: str  # official, sample or a directory
    relations: list[LamaRelation]
    words: list[str] | None  # the candidates; None for the full vocabulary
    words_origin: str  # official, sample, full or a file

    @cached_property
    def sha256(self) -> str:
        """A hash of the parsed facts, so a copy with other line endings is the same data."""
        return hash_json({relation.key: relation.sha256 for relation in self.relations})

    @property
    def settings(self) -> ConceptNetSettings:
        """The data's settings besides `sha256`. A stored result without `conceptnet` ignored the uuids."""
        for relation in self.relations:
            if relation.key == "ConceptNet":
                return {"conceptnet": hash_json([relation.uuids, relation.is_copy])[:16]}
        return {}

    def hash_inputs(self, config: LamaConfig) -> dict[str, str]:
        """Return the provenance entry `inputs`: a hash of each relation's facts, and of its template."""
        templates_origin = Path(config.templates).expanduser().absolute() if config.templates else self.origin
        return {f"{self.origin} {relation.key}": relation.sha256[:16] for relation in self.relations} | {
            f"{templates_origin} {relation.key} template": hash_json(relation.template.identity)[:16]
            for relation in self.relations
            if relation.template
        }


def locate_data(config: LamaConfig, default_directory: Path | None = None) -> tuple[Path, Path | None]:
    """Return the data directory and the word list, which is None for the full vocabulary.

    Without `config.data` or `default_directory`, the official data is downloaded.
    """
    if config.data is None:
        directory = default_directory or official.fetch_data()
    else:
        data = SAMPLE_DIRECTORY if config.data == SAMPLE else config.data
        markers = "TREx/", "Google_RE/", "ConceptNet/", "Squad/test.jsonl"
        directory = find_benchmark_directory(data, "lama", *markers)
        _find_relation_files(directory)  # reports a wrong directory before the word list is downloaded
    if config.vocab is None:
        return directory, official.find_word_list(config.protocol, directory)
    return directory, None if config.vocab == FULL_VOCABULARY else Path(config.vocab).expanduser()


def load_benchmark(directory: Path, word_list: Path | None, config: LamaConfig) -> LamaBenchmark:
    files = _find_relation_files(directory)
    custom_templates = _read_custom_templates(config.templates, files)
    names = config.relation_names
    selected_keys = select_keys(names, files, directory) if names else custom_templates or files
    keys = sorted(selected_keys, key=get_natural_sort_key)
    templates = _resolve_templates(keys, custom_templates, directory) if config.protocol == "lama" else {}
    relations = [read_relation(key, files[key], templates.get(key)) for key in keys]
    words, words_origin = read_word_list(word_list, config.protocol)
    origin = "official" if config.data is None else SAMPLE if config.data == SAMPLE else directory.absolute()
    return LamaBenchmark(origin=str(origin), relations=relations, words=words, words_origin=words_origin)


def read_relation(key: str, path: Path, template: Template | None) -> LamaRelation:
    fact_file = read_facts(path, get_dataset_name(key))
    return LamaRelation(key=key, path=path, template=template, **fact_file._asdict())


def read_word_list(path: Path | None, protocol: str) -> tuple[list[str] | None, str]:
    """Return `LamaBenchmark`'s `words` and `words_origin`."""
    if path is None:
        return None, FULL_VOCABULARY
    words = read_words(path)
    if official.is_official_word_list(protocol, words):
        return words, "official"
    return words, SAMPLE if path.parent == SAMPLE_DIRECTORY else str(path.absolute())


def select_keys(names: list[str], files: dict[str, Path], directory: Path) -> set[str]:
    """Return the keys of `files` that the user's `names` select."""
    keys: set[str] = set()
    for name in names:
        matches = select_relations(name, _list_known_keys(files))
        if matches[0] not in files:
            if matches[0] in official.LISTED_WITHOUT_DATA:
                raise InputError(f"LAMA lists {name} but has no facts for it. Remove it from --relations.")
            file_name = official.get_relative_path(matches[0])
            raise InputError(f"{directory} has no facts for {name}: {file_name} is missing.")
        keys.update(key for key in matches if key in files)
    return keys


def _find_relation_files(directory: Path) -> dict[str, Path]:
    if not directory.is_dir():
        raise InputError(
            f"There is no directory {directory}. --data takes LAMA's data directory, or 'sample'."
        )
    datasets = {fold_name(dataset): dataset for dataset in DATASETS}
    official_keys = {fold_name(key): key for key in official.RELEASE}
    files: dict[str, Path] = {}
    for subdirectory in sorted(directory.glob("*/")):
        if (dataset := datasets.get(fold_name(subdirectory.name))) is None:
            continue
        if dataset in SENTENCE_DATASETS:
            files[dataset] = subdirectory / "test.jsonl"
            continue
        for path in sorted(subdirectory.glob("[!.]*.jsonl", case_sensitive=False)):
            key = f"{dataset}/{path.stem.removesuffix('_test')}"
            key = official_keys.get(fold_name(key), key)
            if files.setdefault(key, path) != path:
                raise InputError(f"{files[key]} and {path} both hold {key}. Remove one.")
    if not files:
        hint = f" Did you mean {directory / 'data'}?" if (directory / "data").is_dir() else ""
        raise InputError(
            f"{directory} has no .jsonl files in a directory named {' or '.join(DATASETS)}.{hint}"
        )
    return files


def _list_known_keys(file_keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*file_keys, *official.RELEASE, *official.LISTED_WITHOUT_DATA]))


def _read_custom_templates(path: str | Path | None, files: dict[str, Path]) -> dict[str, Template]:
    if path is None:
        return {}
    templates = read_templates(Path(path).expanduser(), _list_known_keys(files), ignore_unknown=False)
    if not templates.keys() & files.keys():
        raise InputError(f"{path} has no template for any relation of this data.")
    return {key: template for key, template in templates.items() if key in files}


def _resolve_templates(
    keys: list[str], custom_templates: dict[str, Template], directory: Path
) -> dict[str, Template]:
    templates = {key: Template(text) for key, text in official.GOOGLE_RE_TEMPLATES.items()} | custom_templates
    path = directory / "relations.jsonl"
    missing_keys = [key for key in keys if key not in templates and key not in SENTENCE_DATASETS]
    if missing_keys:
        templates |= read_templates(path, missing_keys, ignore_unknown=True)
    for key in missing_keys:
        if key not in templates:
            raise InputError(f"{path} has no template for {key}. Add one there, or use --templates.")
    return templates
