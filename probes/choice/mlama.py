"""mLAMA (Kassner et al. 2021), which `probe lama --language` runs."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from ...core.config import format_flags
from ...core.errors import InputError
from ...core.io.downloads import fetch_archive, get_cache_directory
from ..facts.json_rows import JsonRow, read_json_rows
from ..facts.templates import parse_template
from .benchmark import RankingBenchmark, RankingRelation, select_relation_names
from .config import BenchmarkDataOption, RankingConfig
from .files import create_skipped_relation, list_relation_names, locate_benchmark, read_relation_file
from .probe import RankingProbe

_URL = "http://cistern.cis.lmu.de/mlama/mlama1.1.zip"
_SHA256 = "043dc82b1b4b72de10ec98fb3a75341af13a1b439f6ee8e769398f42bd6d5883"
_TEMPLATE_FILE = "templates.jsonl"


@dataclass(frozen=True)
class MlamaConfig(RankingConfig):
    language: str
    _: KW_ONLY
    data: BenchmarkDataOption = None


class MlamaProbe(RankingProbe[MlamaConfig]):
    name = "lama"

    @property
    def task(self) -> str:
        return f"mlama-{self.config.language.lower()}"

    def build_rerun_command(self, origin: str) -> list[str]:
        flags = {"data": origin if self.config.data else None, "language": self.config.language}
        return [self.name, *format_flags(flags), *self.format_selection_flags({})]

    def read_benchmark(self) -> RankingBenchmark:
        root, origin = locate_benchmark(self.config.data, "mlama", f"*/{_TEMPLATE_FILE}", _fetch_data)
        languages = sorted(path.parent.name for path in root.glob(f"*/{_TEMPLATE_FILE}"))
        if (language := self.config.language.lower()) not in languages:
            raise InputError(f"mLAMA has no language {language!r}. It has {', '.join(languages)}.")
        directory = root / language
        template_rows = {row.get_text("relation"): row for row in read_json_rows(directory / _TEMPLATE_FILE)}
        if not (known_names := [name for name in list_relation_names(directory) if name in template_rows]):
            raise InputError(f"{directory / _TEMPLATE_FILE} lists none of the .jsonl files beside it.")
        relations = [
            _read_relation(directory / f"{name}.jsonl", template_rows[name])
            for name in select_relation_names(self.config.relation_names, known_names)
        ]
        partial = []
        if len(relations) < len(known_names):
            partial.append(f"{len(relations)} of {len(known_names)} relations")
        if origin != "official":
            partial.append("a copy that is not checked against the official one")
        return RankingBenchmark(
            dataset="mLAMA",
            title=f"mLAMA, {language}",
            relations=relations,
            origin=origin,
            scoring="masks",
            partial=partial,
        )


def _read_relation(path: Path, template_row: JsonRow) -> RankingRelation:
    try:
        template = parse_template(template_row.get_text("template"), template_row.location)
    except InputError:  # machine translation lost a slot
        row_count = sum(1 for _ in read_json_rows(path))
        return create_skipped_relation(path.stem, row_count, "its template lacks [X] or [Y]")
    return read_relation_file(path, [template])


def _fetch_data() -> Path:
    return fetch_archive(_URL, get_cache_directory() / "mlama" / "mlama1.1.zip", "mlama1.1", [], _SHA256)
