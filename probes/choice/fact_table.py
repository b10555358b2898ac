"""Reads a table of facts, with the column names and layouts of published datasets."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...core.errors import InputError
from ...core.io.strings import fold_name
from ...core.io.tables import Column, DataTable, TableConfig, TableSource, read_table
from ...core.io.tables.cells import FORMULA_ERRORS
from ...core.logs import get_logger
from ..facts.json_rows import MAX_TEXT_CHARACTERS

logger = get_logger(__name__)

# From LAMA, KAMEL, PopQA, LM-KBC, ROME, CounterFact and Wikidata. Label columns precede id columns.
_SUBJECT_NAMES = (
    "subjectLabel subject sub_label SubjectEntity subj sub head entityLabel entity itemLabel "
    "requested_rewrite.subject"
)
_OBJECT_NAMES = (
    "objectLabel object objects obj_label obj_labels ObjectEntities ObjectEntity obj tail answer answers "
    "target_true requested_rewrite.target_true requested_rewrite.target_true.str valueLabel value attribute"
)
_RELATION_NAMES = (
    "relation relations relation_id predicate_id pred prop propertyLabel requested_rewrite.relation_id"
)
_COLUMNS = [
    Column("subject", _SUBJECT_NAMES.split()),
    Column("object", _OBJECT_NAMES.split(), content="nested"),
    Column("relation", _RELATION_NAMES.split(), required=False),
    Column("template", ["template", "templates", "requested_rewrite.prompt"], required=False),
    Column("aliases", ["aliases", "alias", "obj_aliases", "o_aliases"], required=False, content="nested"),
    Column("subject_id", ["subject_id", "subj_id", "sub_uri", "SubjectEntityID"], required=False),
    Column("accepted", ["possible_answers"], required=False, content="nested"),
]
# The fields of an answer that is a JSON object.
_LABEL_KEYS = ("chosen", "str", "label", "name", "text", "value")
_ALIAS_KEYS = ("alternative", "aliases", "alias")
# An unused column with such a name may separate relations, so the user must decide.
_RELATION_LIKE = re.compile("predicate|property|attribute|relation")
_QUESTION_LIKE = re.compile("question|prompt|query")
_ENTITY_URI = re.compile(r"https?://\S+/(entity|resource)/\S+")
_UNQUOTED_LIST = re.compile(r"\[.*\]")
_INTEGRAL_FLOAT = re.compile(r"-?\d+\.0")
_MISSING_MARKERS = frozenset(["NA", "N/A", "NaN", "nan", "NULL", "NONE"])
_LINE_BREAK = re.compile(r"\s*[\r\n]\s*")


class FactRow(NamedTuple):
    line: int
    subject: str
    answers: dict[str, list[str]]  # the aliases of each true answer
    relation: str
    template: str
    subject_id: str  # distinguishes entities with the same name
    accepted: list[str]  # more true answers, which count if they are options

    @property
    def entity(self) -> tuple[str, str]:
        return self.subject, self.subject_id


def read_fact_rows(source: TableSource, config: TableConfig) -> tuple[DataTable, list[FactRow]]:
    table = read_table(source, _COLUMNS, config, keep_unused=True, keep_cells=True)
    if renamed := [
        f"{role}={name}" for role, name in table.headers.items() if fold_name(role) != fold_name(name)
    ]:
        logger.info(f"{table.name}: the columns are {', '.join(renamed)}.")
    rows, wikidata_ids = [], table.unused.get(table.headers["subject"].removesuffix("Label"), {})
    for line, values in table.rows:
        try:
            answers = _parse_answers(values["object"], values["aliases"])
            accepted = list(_parse_answers(values["accepted"], ""))
        except ValueError as error:
            raise InputError(f"{table.locate(line)}: {error}.") from error
        template = "" if values["template"] in FORMULA_ERRORS else values["template"]
        subject, relation = _clean_name(values["subject"]), _clean_name(values["relation"])
        subject_id = values["subject_id"] or wikidata_ids.get(line, "")
        row = FactRow(line, subject, answers, relation, template, subject_id, accepted)
        aliases = (alias for answer_aliases in answers.values() for alias in answer_aliases)
        if max(map(len, [row.subject, row.relation, template, *answers, *aliases])) > MAX_TEXT_CHARACTERS:
            raise InputError(f"{table.locate(line)}: a cell is over {MAX_TEXT_CHARACTERS:,} characters long.")
        rows.append(row)
    _check_values(table, rows)
    return table, _restore_integers(rows)


def is_answer_heading(text: str) -> bool:
    return fold_name(text) in map(fold_name, _OBJECT_NAMES.split())


def _check_values(table: DataTable, rows: Sequence[FactRow]) -> None:
    """Refuse a column that holds identifiers or unquoted lists, which would be scored as text."""
    answers = {answer: row.line for row in reversed(rows) for answer in row.answers}
    for role, texts in {"subject": [row.subject for row in rows if row.subject], "object": answers}.items():
        if texts and all(map(_ENTITY_URI.fullmatch, texts)):
            raise InputError(
                f"{table.name}: the column {table.headers[role]!r} holds URIs, not names. "
                f"Give the column of labels with --column {role}=NAME."
            )
    if all(map(_UNQUOTED_LIST.fullmatch, answers)) and (lists := [text for text in answers if "," in text]):
        raise InputError(
            f"{table.locate(answers[lists[0]])}: {lists[0][:60]!r} is a list without quotes, so its "
            "commas are ambiguous. Write it as JSON, or put | between the answers."
        )
    for marker in sorted(_MISSING_MARKERS & answers.keys()):
        logger.warning(
            f"{table.locate(answers[marker])}: {marker!r} is scored as an answer. "
            "If it marks a missing value, empty its cells."
        )


def _restore_integers(rows: list[FactRow]) -> list[FactRow]:
    """Strip the `.0` that pandas appends to integers, such as years, in a column with an empty cell."""
    if all(row.answers for row in rows) or not all(
        _INTEGRAL_FLOAT.fullmatch(answer) for row in rows for answer in row.answers
    ):
        return rows
    return [
        row._replace(answers={answer.removesuffix(".0"): aliases for answer, aliases in row.answers.items()})
        for row in rows
    ]


def find_unused_relation_column(table: DataTable) -> str | None:
    """Return the name of an ignored column that seems to hold several relations."""
    return next(
        (
            name
            for name, cells in table.unused.items()
            if _RELATION_LIKE.fullmatch(fold_name(name)) and len(set(cells.values())) > 1
        ),
        None,
    )


def check_no_ignored_relation(table: DataTable, groups: Iterable[Sequence[FactRow]]) -> None:
    """Refuse to merge a subject's rows into one fact when an ignored column says that they are several.

    Such a column differs between a subject's answers, and has few values, each of which comes with several
    answers. An id or an attribute of the answer does not.
    """
    for rows in groups:
        rows_by_subject = defaultdict(list)
        for row in rows:
            if row.subject and row.answers:
                rows_by_subject[row.entity].append(row)
        merged_groups = [
            group for group in rows_by_subject.values() if len({frozenset(row.answers) for row in group}) > 1
        ]
        for name, cells in table.unused.items() if merged_groups else ():
            separated_groups = [
                group for group in merged_groups if len({cells.get(row.line) for row in group} - {None}) > 1
            ]
            if separated_groups and (
                _RELATION_LIKE.search(fold_name(name))
                or _QUESTION_LIKE.fullmatch(fold_name(name))
                or (2 * len(separated_groups) >= len(merged_groups) and _is_categorical(cells, rows))
            ):
                group = separated_groups[0]
                remedy = "delete it" if "relation" in table.headers else "give --column relation="
                values = " and ".join(
                    map(repr, list(dict.fromkeys(cells.get(row.line, "") for row in group))[:2])
                )
                raise InputError(
                    f"{table.locate(group[1].line)}: the column {name!r} separates the rows of "
                    f"{group[0].subject[:60]!r} ({values}), but is ignored, so all of their objects would be "
                    f"correct for one question. Give --column relation={name}, with a template for each "
                    f"relation. To merge the rows, {remedy}."
                )


def _is_categorical(cells: Mapping[int, str], rows: Sequence[FactRow]) -> bool:
    answers_by_value = defaultdict(set)
    for row in rows:
        answers_by_value[cells.get(row.line)].add(frozenset(row.answers))
    reused_count = sum(len(answers) > 1 for answers in answers_by_value.values())
    return 2 * reused_count >= len(answers_by_value)


def _parse_answers(objects: Any, aliases: Any) -> dict[str, list[str]]:
    """Return the aliases by answer. A list holds answers, and a nested list an answer's spellings."""
    if isinstance(objects, str):
        objects = objects.split("|")
    answers = [_parse_spellings(item) for item in (objects if isinstance(objects, list) else [objects])]
    aliases = aliases.split("|") if isinstance(aliases, str) else aliases
    if len(aliases) == len(answers) and all(isinstance(item, list) for item in aliases):
        answers = [
            names and names + _parse_spellings(item) for names, item in zip(answers, aliases, strict=True)
        ]
    elif (spellings := _parse_spellings(aliases)) and any(answers):
        first, *others = filter(None, answers)
        if others:
            raise ValueError("aliases are for one object. Give each object a separate row or alias list")
        first += spellings
    return {names[0]: names[1:] for names in answers if names}


def _parse_spellings(value: Any) -> list[str]:
    if isinstance(value, dict):
        if not (labels := [value[key] for key in _LABEL_KEYS if key in value]):
            raise ValueError(
                f"the answer {reprlib.repr(value)} has none of the keys {', '.join(_LABEL_KEYS)}"
            )
        value = [labels[0], *(value[key] for key in _ALIAS_KEYS if key in value)]
    if isinstance(value, list):
        return [spelling for item in value for spelling in _parse_spellings(item)]
    return [name] if (name := _clean_name(value)) else []


def _clean_name(text: str) -> str:
    """Return a cell's text with line breaks as spaces, or "" for a formula error."""
    return "" if text in FORMULA_ERRORS else _LINE_BREAK.sub(" ", text).strip()
