"""Helpers for reading published ranking benchmarks, which have a JSON Lines file for each relation."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import orjson

from ...core.errors import InputError
from ...core.io.limits import enforce_limits
from ..data_directory import find_benchmark_directory
from ..facts.json_rows import read_json_rows
from ..facts.names import get_natural_sort_key
from ..facts.templates import Template
from .benchmark import RankingQuestion, RankingRelation, deduplicate

# By benchmark and file name.
OFFICIAL_ROW_COUNTS: dict[str, dict[str, int]] = orjson.loads(
    Path(__file__).with_name("official.json").read_bytes()
)


def locate_benchmark(
    data: str | Path | None, name: str, marker_pattern: str, fetch: Callable[[], Path]
) -> tuple[Path, str]:
    """Return the benchmark's directory, in which the glob `marker_pattern` matches, and its origin."""
    if data is None:
        return fetch(), "official"
    directory = find_benchmark_directory(data, name, marker_pattern)
    if not any(directory.glob(marker_pattern)):
        matches = [child for child in directory.glob("*/") if any(child.glob(marker_pattern))]
        hint = f" Did you mean {matches[0]}?" if matches else ""
        raise InputError(
            f"There is no {directory / marker_pattern}. --data takes the benchmark's directory.{hint}"
        )
    return directory, str(directory.absolute())


def list_relation_names(directory: Path) -> list[str]:
    if not (names := sorted((path.stem for path in directory.glob("[!.]*.jsonl")), key=get_natural_sort_key)):
        raise InputError(f"{directory} has no .jsonl files.")
    return names


def read_relation_file(
    path: Path, templates: Sequence[Template], options: Sequence[str] | None = None
) -> RankingRelation:
    """Read rows with "sub_label" and "obj_label". By default, the options are the rows' objects."""
    questions, skip_counts = [], Counter[str]()
    pairs = (
        [row.get_text(key, required=index == 0) for key in ("sub_label", "obj_label")]
        for index, row in enumerate(read_json_rows(path))
    )
    for index, (subject, answer) in enumerate(enforce_limits(path, pairs, lambda pair: sum(map(len, pair)))):
        if subject and answer:
            questions.append(
                RankingQuestion(row=index, subject=subject, answers=(answer,), templates=tuple(templates))
            )
        else:
            skip_counts["empty subject or object"] += 1
    options = deduplicate(options or (question.answers[0] for question in questions))
    return RankingRelation(name=path.stem, questions=questions, options=options, skip_counts=skip_counts)


def create_skipped_relation(name: str, row_count: int, reason: str) -> RankingRelation:
    return RankingRelation(name=name, questions=[], options=[], skip_counts=Counter({reason: row_count}))


def compare_row_counts(row_counts: Mapping[str, int], official_counts: Mapping[str, int]) -> list[str]:
    """Return the reasons why files with these `row_counts` are not the complete benchmark."""
    names = {Path(name).name for name in row_counts}
    official_names = {Path(name).name for name in official_counts}
    reasons = []
    if names != official_names:
        reasons.append(f"{len(names)} of {len(official_names)} relations")
    if any(count != official_counts.get(name) for name, count in row_counts.items()):
        reasons.append("other rows than the official data has")
    return reasons
