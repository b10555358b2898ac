"""Where each benchmark's questions and examples come from, and whether a copy is the official one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.data.subsampling import sample_rows
from ...core.errors import InputError
from ...core.io.downloads import (
    create_sha256_validator,
    fetch_file,
    fetch_json_lines,
    get_cache_directory,
    load_hub_rows,
)
from ...core.io.hashing import hash_json
from ...core.io.tables import TableSource
from ..data_directory import find_benchmark_directory
from .questions import QaQuestion

_GITHUB_URL = "https://raw.githubusercontent.com"
_POPQA_URL = f"{_GITHUB_URL}/AlexTMallen/adaptive-retrieval/8172ab04794a1651488207c230286b0b3786d736/data"
_POPQA_SHA256 = "9a5227f41bff0e4c331d4a774d946b12f95307892b58f860a9606ef356e6089b"
_NQ_COMMIT = "fb26a3073b1fe636c97302890a27b491d6530130"
_NQ_URL = f"{_GITHUB_URL}/google-research-datasets/natural-questions/{_NQ_COMMIT}/nq_open"
_NQ_FILE, _NQ_EXAMPLES_FILE = "NQ-open.dev.jsonl", "NQ-open.efficientqa.dev.1.1.jsonl"
_TRIVIAQA_DATASET = ("mandarjoshi/trivia_qa", "rc.nocontext")
_TRIVIAQA_EXAMPLE_COUNT = 2000  # of the 138,384 training rows
_TABLE_SUFFIXES = frozenset([".jsonl", ".json", ".tsv", ".csv", ".parquet", ".gz"])


@dataclass(frozen=True, kw_only=True)
class BenchmarkSource:
    """A benchmark's official data, and globs for its files in a local directory, by preference."""

    fetch_questions: Callable[[], TableSource]
    fetch_examples: Callable[[], TableSource] | None = None
    question_patterns: Sequence[str]
    example_patterns: Sequence[str] = ()
    row_count: int
    content_hash: str | None = None  # `hash_questions` of the official rows

    def describe_differences(self, questions: Sequence[QaQuestion]) -> list[str]:
        """Return the reasons why `questions` are not the complete benchmark."""
        if len(questions) != self.row_count:
            return [f"{len(questions):,} rows, and the official data has {self.row_count:,}"]
        if self.content_hash not in (None, hash_questions(questions)):
            return ["other rows than the official data has"]
        return []

    def find_files(self, data: str | Path, name: str) -> tuple[Path, Path | None]:
        """Return the file of questions that `--data` names or contains, and that of examples beside it."""
        path = Path(data).expanduser()
        if not path.exists():
            raise InputError(f"There is no file or directory {path}. --data takes the benchmark's data.")
        if path.is_file():  # a file named "train" beside it may be of anything
            return path, _find_table(path.parent, [_NQ_EXAMPLES_FILE] if name == "nq-open" else [], path)
        directory = find_benchmark_directory(path, name, self.question_patterns[0])
        if not (questions_path := _find_table(directory, self.question_patterns)):
            raise InputError(
                f"{directory} has no file named {' or '.join(self.question_patterns)}. "
                "Pass the file of questions to --data."
            )
        return questions_path, _find_table(directory, self.example_patterns, questions_path)


def hash_questions(questions: Sequence[QaQuestion]) -> str:
    """Return a hash of the questions and answers, in any order."""
    return hash_json(sorted((question.question, sorted(question.answers)) for question in questions))[:16]


def _find_table(directory: Path, patterns: Sequence[str], excluded: Path | None = None) -> Path | None:
    paths = (path for pattern in patterns for path in sorted(directory.glob(pattern, case_sensitive=False)))
    return next((path for path in paths if path.suffix.lower() in _TABLE_SUFFIXES and path != excluded), None)


def _fetch_popqa() -> Path:
    path = get_cache_directory() / "popqa" / "popQA.tsv"
    validator = create_sha256_validator(_POPQA_SHA256)
    return fetch_file(f"{_POPQA_URL}/{path.name}", path, validator, f"popqa/{path.name}")


def _fetch_nq_file(name: str, row_count: int) -> Path:
    return fetch_json_lines(_NQ_URL, get_cache_directory() / "nq-open", {name: row_count}) / name


def _fetch_triviaqa(split: str, limit: int | None = None) -> TableSource:
    rows = sample_rows(load_hub_rows(*_TRIVIAQA_DATASET, split), limit)
    names = ("question", "question_id", "question_source", "answer")  # the others are empty
    return [{name: row[name] for name in names if name in row} for row in rows]


BENCHMARK_SOURCES = {
    "popqa": BenchmarkSource(
        fetch_questions=_fetch_popqa,
        question_patterns=["popqa.*", "test.*"],
        row_count=14_267,
        content_hash="89fa037eba95a823",
    ),
    "nq-open": BenchmarkSource(
        fetch_questions=lambda: _fetch_nq_file(_NQ_FILE, 3610),
        fetch_examples=lambda: _fetch_nq_file(_NQ_EXAMPLES_FILE, 1800),
        question_patterns=["nq-open.dev.*", "validation*", "dev.*", "test.*"],
        example_patterns=[_NQ_EXAMPLES_FILE, "nq-open.train.*", "train*"],
        row_count=3610,
        content_hash="0e2b44c716d91067",
    ),
    "triviaqa": BenchmarkSource(
        fetch_questions=lambda: _fetch_triviaqa("validation"),
        fetch_examples=lambda: _fetch_triviaqa("train", _TRIVIAQA_EXAMPLE_COUNT),
        question_patterns=["validation*", "dev.*", "test.*"],
        example_patterns=["train*"],
        row_count=17_944,
    ),
}
