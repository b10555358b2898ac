"""The questions to score and the examples of each, which are the same for every model."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...core.data.subsampling import sample_indices, sample_rows
from ...core.io.hashing import hash_json
from ...core.io.tables import TableConfig, TableSource
from ..fewshot import hold_out_examples, select_examples, select_examples_across_groups
from .config import QaConfig
from .protocols import FILE_PROTOCOL, POPQA, QaExample, QaProtocol
from .questions import QaQuestion, QuestionTable, read_questions
from .sources import BENCHMARK_SOURCES

DEFAULT_FILE_EXAMPLE_COUNT = 5  # with --examples, if the protocol has none


class QaSources(NamedTuple):
    questions: TableSource
    examples: TableSource | None  # None if they are drawn from `questions`
    is_downloaded: bool = False


class QaRequest(NamedTuple):
    question: QaQuestion
    examples: tuple[QaExample, ...]


@dataclass(frozen=True, kw_only=True)
class QaData:
    protocol: QaProtocol
    source: QuestionTable
    origin: str  # "official", a path, or the name of a table in memory
    content_hash: str
    scored_questions: list[QaQuestion]  # before `--limit`
    requests: list[QaRequest]  # after it
    example_count: int
    examples_hash: str  # determines every question's examples, whatever `--limit` is
    partial: list[str]

    def get_score_key(self, relation: str) -> str:
        """Return the key of a relation. If no row has a relation, there is only the dataset's key."""
        dataset = self.protocol.dataset
        return f"{dataset}/{relation or '(none)'}" if "relation" in self.source.table.headers else dataset

    def group_by_score_key(self) -> dict[str, list[QaQuestion]]:
        groups = defaultdict(list)
        for question in self.scored_questions:
            groups[self.get_score_key(question.group)].append(question)
        return dict(groups)

    def count_skipped(self) -> dict[str, Counter[str]]:
        """Return the number of skipped rows by score key and reason, with an entry for every key."""
        skip_counts = {key: Counter[str]() for key in self.group_by_score_key()}
        for (relation, reason), count in self.source.skip_counts.items():
            skip_counts.setdefault(self.get_score_key(relation), Counter())[reason] += count
        return skip_counts


def locate_sources(config: QaConfig) -> QaSources:
    """Return the tables of questions and of examples, after downloading them if necessary."""
    protocol = config.protocol
    if protocol is FILE_PROTOCOL:
        return QaSources(config.questions, config.examples)
    source, examples = BENCHMARK_SOURCES[protocol.task], config.examples
    needs_examples = examples is None and bool(config.num_fewshot)
    if config.data is not None:
        questions_path, examples_path = source.find_files(config.data, protocol.task)
        return QaSources(questions_path, examples_path if needs_examples else examples)
    if needs_examples and source.fetch_examples:
        examples = source.fetch_examples()
    return QaSources(source.fetch_questions(), examples, is_downloaded=True)


def load_qa_data(config: QaConfig, sources: QaSources) -> QaData:
    protocol = config.protocol
    table = _read_table(sources.questions, config, protocol)
    questions, partial = table.questions, []
    content_hash = hash_rows(questions)
    if sources.is_downloaded:
        origin = "official"
    elif isinstance(sources.questions, str | os.PathLike):
        origin = str(Path(table.table.name).absolute())
    else:
        origin = f"{type(sources.questions).__name__}-{content_hash[:8]}"
    if protocol is not FILE_PROTOCOL and not sources.is_downloaded:
        partial += BENCHMARK_SOURCES[protocol.task].describe_differences(questions)

    count = protocol.example_count if config.num_fewshot is None else config.num_fewshot
    pool, scored_indices = questions, list(range(len(questions)))
    indices, seed = sample_rows(scored_indices, config.limit), config.fewshot_seed
    if sources.examples is not None:
        # `--column` describes the user's own tables, and not the benchmark's file of examples.
        pool = _read_table(sources.examples, config, protocol, is_official=config.examples is None).questions
        if config.num_fewshot is None:
            count = min(count or DEFAULT_FILE_EXAMPLE_COUNT, len(pool))
        selections = select_examples([questions[index] for index in indices], pool, count, seed)
    elif not count:
        selections = [()] * len(indices)
    elif protocol is POPQA:
        if config.num_fewshot is None:  # a small sample of the benchmark has too few rows for the default
            count = min(count, len(questions) - 1)
        selections = select_examples_across_groups(indices, questions, count, seed)
    else:
        selection_by_index = hold_out_examples(questions, count, seed)
        scored_indices = list(selection_by_index)
        indices = _sample_scored_indices(len(questions), selection_by_index.keys(), config.limit)
        selections = [selection_by_index[index] for index in indices]
        if protocol is not FILE_PROTOCOL:
            partial.append(f"{len(questions) - len(scored_indices):,} questions held out as examples")
    if config.limit is not None and config.limit < len(scored_indices):
        partial.append(f"--limit {config.limit}")
    examples_by_selection = {
        selection: tuple((pool[index].question, pool[index].shown_answer) for index in selection)
        for selection in set(selections)
    }
    return QaData(
        protocol=protocol,
        source=table,
        origin=origin,
        content_hash=content_hash,
        scored_questions=[questions[index] for index in scored_indices],
        requests=[
            QaRequest(questions[index], examples_by_selection[selection])
            for index, selection in zip(indices, selections, strict=True)
        ],
        example_count=count,
        examples_hash=hash_json([hash_rows(pool), sources.examples is None, seed])[:16],
        partial=partial,
    )


def _sample_scored_indices(row_count: int, scored_indices: Collection[int], limit: int | None) -> list[int]:
    """Return the sample of all rows with held-out ones replaced, so that it barely depends on them."""
    expected_count = sample_size = min(limit or row_count, len(scored_indices))
    while True:
        indices = [index for index in sample_indices(row_count, sample_size) if index in scored_indices]
        if len(indices) == expected_count:
            return indices
        sample_size += expected_count - len(indices)


def hash_rows(questions: Sequence[QaQuestion]) -> str:
    rows = [
        (row.row, row.question, row.answers, row.shown_answer, row.subject, row.group) for row in questions
    ]
    return hash_json(rows)[:16]


def _read_table(
    source: TableSource, config: TableConfig, protocol: QaProtocol, *, is_official: bool = False
) -> QuestionTable:
    return read_questions(
        source,
        TableConfig() if is_official else config,
        verbatim=protocol is not FILE_PROTOCOL,
        prefers_object=protocol in (POPQA, FILE_PROTOCOL),
    )
