"""`probe facts`: a user's table of facts as a ranking benchmark."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated

from ...core.config import Flag
from ...core.errors import InputError
from ...core.io.hashing import hash_json
from ...core.io.strings import normalize_name, normalize_nfc
from ...core.io.tables import DataTable, TableConfig, TableSource, clean_list_entry, clean_text
from ...core.io.text import read_all_lines
from ...core.logs import get_logger
from ...core.records import LazyDataFrame, Result
from ..facts.json_rows import MAX_TEXT_CHARACTERS
from ..facts.names import normalize_spelling
from ..facts.templates import parse_template
from ..fewshot import EXAMPLE_COUNT_RANGE, ExamplesOption, FewshotSeedOption
from ..input_columns import build_input_columns
from .benchmark import RankingBenchmark, RankingRelation, deduplicate, select_relation_names
from .config import RankingConfig
from .error_analysis import print_wrong_answers
from .examples import TOO_FEW_FACTS_REASON, draw_relation_examples, hold_out_relation_examples
from .fact_relations import build_relation, group_by_relation
from .fact_table import (
    FactRow,
    check_no_ignored_relation,
    find_unused_relation_column,
    is_answer_heading,
    read_fact_rows,
)
from .probe import RankingProbe

logger = get_logger(__name__)

_HEADING = re.compile(r"(option|object|answer|candidate|label)s?", re.IGNORECASE)
_RECALL_METRICS = ("recall@5", "recall@10")


@dataclass(frozen=True)
class CustomFactsConfig(RankingConfig, TableConfig):
    help_group = RankingConfig.help_group

    file: Annotated[
        TableSource, Flag("Columns: subject, object[, relation, template, aliases].", "FILE", positional=True)
    ]
    _: KW_ONLY
    templates: Annotated[
        str | Sequence[str] | None,
        Flag(
            "A template with [X] and [Y]. Repeat for several. Default: the file's.", "TEXT", name="--template"
        ),
    ] = None
    options: Annotated[
        str | Path | Sequence[str] | None,
        Flag("The answers to rank, one per line. Default: the relation's objects.", "FILE", cli_type=Path),
    ] = None
    num_fewshot: Annotated[
        int, Flag("Examples of the same relation before each statement.", "K"), EXAMPLE_COUNT_RANGE
    ] = 0
    examples: ExamplesOption = None
    fewshot_seed: FewshotSeedOption = 0
    chat_template: Annotated[bool, Flag("Score each statement as a reply in the model's chat template.")] = (
        False
    )

    def validate(self) -> None:
        super().validate()
        if self.examples is not None and not self.num_fewshot:
            raise InputError("--examples requires --num-fewshot K, with K at least 1.")


class CustomFactsProbe(RankingProbe[CustomFactsConfig]):
    """Score any model on your own facts, from CSV, TSV, JSON, Parquet or a spreadsheet.

    Example: probe facts births.csv --model gpt2 --template "[X] was born in [Y]."
    """

    name = "facts"
    config_class = CustomFactsConfig
    _examples_origin: str | None = None

    def read_benchmark(self) -> RankingBenchmark:
        config = self.config
        texts = [config.templates] if isinstance(config.templates, str) else config.templates or []
        templates = tuple(parse_template(normalize_nfc(text), "--template") for text in deduplicate(texts))
        table, rows = read_fact_rows(config.file, config)
        groups = group_by_relation(table, rows, has_templates=bool(templates))
        if "relation" in table.headers or "relation" not in map(normalize_name, config.column_overrides):
            check_no_ignored_relation(table, groups.values())
        options = _read_options(config, {answer for row in rows for answer in row.answers})
        names = select_relation_names(config.relation_names, list(groups))
        _warn_of_empty_rows(table, rows)
        if templates:
            _warn_of_shared_template(table, names, len(groups))

        origin, input_hashes = _identify_table(config.file, table, rows)
        relations = [build_relation(name, groups[name], templates, options, table) for name in names]
        benchmark = RankingBenchmark(
            dataset="facts",
            title=f"facts of {Path(origin).name}",
            relations=relations,
            origin=origin,
            input_hashes=input_hashes,
            input_columns=_build_fact_columns(table, relations),
            use_chat_template=config.chat_template,
            partial=[f"{len(names)} of {len(groups)} relations"] if len(names) < len(groups) else [],
        )
        if any(len(question.answers) > 1 for relation in relations for question in relation.questions):
            benchmark = replace(benchmark, metrics=[*benchmark.metrics, *_RECALL_METRICS])
        return self._add_examples(benchmark, table, len(groups)) if config.num_fewshot else benchmark

    def _add_examples(
        self, benchmark: RankingBenchmark, fact_table: DataTable, relation_count: int
    ) -> RankingBenchmark:
        config, count, seed = self.config, self.config.num_fewshot, self.config.fewshot_seed
        benchmark = replace(
            benchmark, example_count=count, settings={"num_fewshot": count, "fewshot_seed": seed}
        )
        if config.examples is None:
            relations = hold_out_relation_examples(benchmark.relations, count, seed)
            skipped_count = sum(TOO_FEW_FACTS_REASON in relation.skip_counts for relation in relations)
            partial = [f"relations with too few facts for the examples: {skipped_count:,}"] * bool(
                skipped_count
            )
            return replace(benchmark, relations=relations, partial=[*benchmark.partial, *partial])
        table, rows = read_fact_rows(config.examples, config)
        self._examples_origin, input_hashes = _identify_table(config.examples, table, rows)
        groups = group_by_relation(table, rows, has_templates=bool(config.templates))
        both_name_relations = "relation" in table.headers and "relation" in fact_table.headers
        if relation_count == len(groups) == 1 and not both_name_relations:
            groups = {benchmark.relations[0].name: rows}
        groups = {normalize_spelling(name): group for name, group in groups.items()}
        relations = [
            draw_relation_examples(relation, groups, table.name, count, seed)
            for relation in benchmark.relations
        ]
        return replace(benchmark, relations=relations, input_hashes=benchmark.input_hashes | input_hashes)

    def build_rerun_command(self, origin: str) -> list[str]:
        options = self.config.options
        if isinstance(options, str | Path):
            options = Path(options).expanduser().absolute()
        elif options is not None:  # a list in memory is identified by its content
            options = f"FILE-{hash_json(list(map(str, options)))[:8]}"
        flags = {"template": self.config.templates, "options": options, **self.config.table_arguments}
        if count := self.config.num_fewshot:
            seed = self.config.fewshot_seed or None
            flags |= {"num_fewshot": count, "examples": self._examples_origin, "fewshot_seed": seed}
        flags["chat_template"] = self.config.chat_template
        return [self.name, origin, *self.format_selection_flags(flags)]

    def print_result(self, result: Result) -> None:
        super().print_result(result)
        print_wrong_answers(result)


def _identify_table(
    source: TableSource, table: DataTable, rows: Sequence[FactRow]
) -> tuple[str, dict[str, str]]:
    """Return the table's origin, and its entry of `provenance.inputs`."""
    content_hash = hash_json([row[1:] for row in map(tuple, rows)])[:16]
    if isinstance(source, str | os.PathLike):
        origin = str(Path(table.name).absolute())
    else:  # a table in memory is identified by its content
        origin = f"{type(source).__name__}-{content_hash[:8]}"
    return origin, {" ".join([origin, *table.headers.values()]): content_hash}


def _build_fact_columns(table: DataTable, relations: Sequence[RankingRelation]) -> LazyDataFrame:
    """Return the other columns of each fact's first row, indexed by its line."""
    lines = deduplicate(question.row for relation in relations for question in relation.questions)
    omitted_roles = ["subject", "object", "aliases", "template"]
    if table.headers.get("relation") == "relation":  # under another name, `report compare --by` needs it
        omitted_roles.append("relation")
    return build_input_columns(table, lines, omitted_roles).set_axis(lines)


def _warn_of_empty_rows(table: DataTable, rows: Sequence[FactRow]) -> None:
    if lines := [row.line for row in rows if not (row.subject and row.answers)]:
        logger.warning(
            f"{table.locate(lines[0])}: the subject or object is empty. Such rows: {len(lines):,}."
        )


def _warn_of_shared_template(table: DataTable, selected_names: Sequence[str], relation_count: int) -> None:
    if relation_count == 1 and (column := find_unused_relation_column(table)):
        logger.warning(
            f"--template is used for all rows of {table.name}, though the column {column!r} has several "
            f"values. --column relation={column} makes each a relation."
        )
    if len(selected_names) > 1:
        first, second = (name[:40] for name in selected_names[:2])
        logger.warning(
            f"--template is used for all {len(selected_names):,} relations of {table.name}, such as "
            f"{first!r} and {second!r}. --relations selects those that it applies to."
        )


def _read_options(config: CustomFactsConfig, answers: Collection[str]) -> list[str] | None:
    if config.options is None:
        return None
    if isinstance(config.options, str | Path):
        location = f"{config.options}: "
        texts = _read_options_file(Path(config.options).expanduser(), config.text_encoding, answers)
    else:
        location = ""
        texts = [clean_text(str(option)) for option in config.options]
    if len(options := deduplicate(filter(None, texts))) < 2:
        raise InputError(f"{location}--options needs at least two distinct options, one per line.")
    return options


def _read_options_file(path: Path, encoding: str, answers: Collection[str]) -> list[str]:
    """Return the lines, without a first one that looks like a heading and is none of the `answers`."""
    lines = list(map(clean_list_entry, read_all_lines(path, encoding=encoding)))
    for number, line in enumerate(lines, start=1):
        if "\t" in line or len(line) > MAX_TEXT_CHARACTERS:
            raise InputError(f"{path}, line {number}: {line[:40]!r} is not one option. Write one per line.")
    first, *others = [*filter(None, lines)] or [""]
    differs_in_case = first.islower() and len(others) > 1 and all(text[0].isupper() for text in others)
    if (_HEADING.fullmatch(first) or is_answer_heading(first) or differs_in_case) and first not in answers:
        logger.info(f"{path}: the first line, {first!r}, is read as a heading.")
        lines.remove(first)
    return lines
