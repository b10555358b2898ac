"""ParaRel (Elazar et al. 2021)."""

from dataclasses import dataclass
from pathlib import Path

from ...core.io.downloads import fetch_json_lines, get_cache_directory
from ..facts.json_rows import read_json_rows
from ..facts.templates import parse_template
from .benchmark import RankingBenchmark, select_relation_names
from .config import BenchmarkDataOption, RankingConfig
from .files import (
    OFFICIAL_ROW_COUNTS,
    compare_row_counts,
    create_skipped_relation,
    list_relation_names,
    locate_benchmark,
    read_relation_file,
)
from .probe import RankingProbe

_URL = "https://raw.githubusercontent.com/yanaiela/pararel/cb5554678457beb5ac163d888f1ce8cf174b3f0b/data"
_PATTERN_DIRECTORY = "pattern_data/graphs_json"
_FACT_DIRECTORY = "trex_lms_vocab"


@dataclass(frozen=True, kw_only=True)
class ParaRelConfig(RankingConfig):
    data: BenchmarkDataOption = None


class ParaRelProbe(RankingProbe[ParaRelConfig]):
    """Measure accuracy and consistency across ParaRel's paraphrases.

    Example: probe pararel --model bert-base-cased --relations P30
    """

    name = "pararel"
    config_class = ParaRelConfig

    def read_benchmark(self) -> RankingBenchmark:
        directory, origin = locate_benchmark(self.config.data, self.name, _PATTERN_DIRECTORY, _fetch_data)
        known_names = list_relation_names(directory / _PATTERN_DIRECTORY)
        relations, row_counts = [], dict[str, int]()
        for name in select_relation_names(self.config.relation_names, known_names):
            pattern_file, fact_file = f"{_PATTERN_DIRECTORY}/{name}.jsonl", f"{_FACT_DIRECTORY}/{name}.jsonl"
            templates = [
                parse_template(row.get_text("pattern"), row.location)
                for row in read_json_rows(directory / pattern_file)
            ]
            relation = read_relation_file(directory / fact_file, templates)
            row_counts |= {pattern_file: len(templates), fact_file: len(relation.questions)}
            if len(templates) < 2:
                relation = create_skipped_relation(
                    name, len(relation.questions), "its relation has one pattern"
                )
            relations.append(relation)
        return RankingBenchmark(
            dataset="ParaRel",
            title="ParaRel",
            relations=relations,
            origin=origin,
            metrics=["accuracy", "first_accuracy", "consistency", "consistent_accuracy"],
            scoring="masks",
            partial=compare_row_counts(row_counts, OFFICIAL_ROW_COUNTS[self.name]),
        )


def _fetch_data() -> Path:
    return fetch_json_lines(_URL, get_cache_directory() / "pararel", OFFICIAL_ROW_COUNTS["pararel"])
