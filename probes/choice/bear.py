"""BEAR (Wiland et al. 2024)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

from annotated_types import Ge

from ...core.config import Flag
from ...core.errors import InputError, summarize_error
from ...core.io.downloads import fetch_file, fetch_json_lines, get_cache_directory
from ...core.io.tables import clean_text
from ...core.io.text import read_json
from ...core.schema import validate_schema
from ..facts.templates import Template, parse_template
from .benchmark import RankingBenchmark, select_relation_names
from .config import BenchmarkDataOption, RankingConfig
from .files import (
    OFFICIAL_ROW_COUNTS,
    compare_row_counts,
    list_relation_names,
    locate_benchmark,
    read_relation_file,
)
from .probe import RankingProbe

_URL = "https://raw.githubusercontent.com/lm-pub-quiz/BEAR/725b4e3139d0a5fdf914b0419ba744273dddc689/BEAR"
_METADATA_FILE = "metadata_relations.json"


class _RelationMetadata(TypedDict):
    templates: list[str]
    answer_space_labels: list[str]


@dataclass(frozen=True, kw_only=True)
class BearConfig(RankingConfig):
    help_group = RankingConfig.help_group

    data: BenchmarkDataOption = None
    template_index: Annotated[
        int | None, Flag("Use only the template with this 0-based index. Default: all.", "I"), Ge(0)
    ] = None


class BearProbe(RankingProbe[BearConfig]):
    """Score any model on BEAR's 60 relations.

    Example: probe bear --model gpt2 --relations P30 --template-index 0
    """

    name = "bear"
    config_class = BearConfig

    def read_benchmark(self) -> RankingBenchmark:
        directory, origin = locate_benchmark(self.config.data, self.name, _METADATA_FILE, _fetch_data)
        metadata = _read_metadata(directory / _METADATA_FILE)
        file_names = set(list_relation_names(directory))
        if not (known_names := [name for name in metadata if name in file_names]):
            raise InputError(f"{directory / _METADATA_FILE} lists none of the .jsonl files beside it.")
        relations, index = [], self.config.template_index
        for name in select_relation_names(self.config.relation_names, known_names):
            templates, options = metadata[name]
            if index is not None and index >= len(templates):
                raise InputError(
                    f"{name} has {len(templates)} templates, and --template-index counts from 0."
                )
            templates = templates if index is None else [templates[index]]
            relations.append(read_relation_file(directory / f"{name}.jsonl", templates, options))
        row_counts = {f"{relation.name}.jsonl": len(relation.questions) for relation in relations}
        partial = compare_row_counts(row_counts, OFFICIAL_ROW_COUNTS[self.name])
        return RankingBenchmark(
            dataset="BEAR",
            title="BEAR",
            relations=relations,
            origin=origin,
            metrics=["accuracy"],
            mean_over="facts",
            capitalize=True,
            partial=partial if index is None else [*partial, f"template {index} only"],
        )


def _fetch_data() -> Path:
    directory = fetch_json_lines(_URL, get_cache_directory() / "bear", OFFICIAL_ROW_COUNTS["bear"])
    fetch_file(
        f"{_URL}/{_METADATA_FILE}",
        directory / _METADATA_FILE,
        lambda path: bool(_read_metadata(path)),
        f"bear/{_METADATA_FILE}",
    )
    return directory


def _read_metadata(path: Path) -> dict[str, tuple[list[Template], list[str]]]:
    """Return each relation's templates and options."""
    content, metadata = read_json(path), {}
    try:
        if not content or not isinstance(content, dict):
            raise ValueError("it has no relations")
        for name, fields in content.items():
            validate_schema(fields, _RelationMetadata, name)
            templates = [parse_template(clean_text(text), f"{path}, {name}") for text in fields["templates"]]
            options = list(map(clean_text, fields["answer_space_labels"]))
            if not (templates and options and all(options)):
                raise ValueError(f"{name[:40]} has no templates, no answers or an empty one")
            metadata[name] = templates, options
    except ValueError as error:
        cause = summarize_error(error)
        raise InputError(f"{path} is not BEAR's list of templates and answers ({cause}).") from error
    return metadata
