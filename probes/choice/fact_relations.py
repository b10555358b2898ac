"""Groups the rows of a table of facts into relations and questions."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ...core.errors import InputError
from ...core.io.tables import DataTable
from ..facts.names import normalize_spelling
from ..facts.templates import Template, parse_template
from .benchmark import RankingQuestion, RankingRelation, deduplicate
from .fact_table import FactRow

_DEFAULT_RELATION = "all"
_CHAT_TOKEN = re.compile(r"<\|\w+\|>|<start_of_turn>")


def group_by_relation(
    table: DataTable, rows: Sequence[FactRow], *, has_templates: bool
) -> dict[str, list[FactRow]]:
    first_spellings: dict[str, str] = {}
    names = {
        name: first_spellings.setdefault(normalize_spelling(name), name)
        for name in deduplicate(row.relation for row in rows)
    }
    has_relations, groups = any(names), defaultdict(list)
    for row in rows:
        if has_relations and not row.relation and row.subject and row.answers:
            raise InputError(f"{table.locate(row.line)}: the relation is empty. Fill it in on every row.")
        # Without relations, the facts with the same template share their options.
        groups[names[row.relation] or (not has_templates and row.template) or _DEFAULT_RELATION].append(row)
    return groups


def build_relation(
    name: str,
    rows: Sequence[FactRow],
    templates: tuple[Template, ...],
    custom_options: list[str] | None,
    table: DataTable,
) -> RankingRelation:
    """Make each subject's rows one question, to which each of their objects is a true answer."""
    rows_by_subject = defaultdict[tuple[str, str], list[FactRow]](list)
    aliases = defaultdict[str, list[str]](list)
    for row in rows:
        if row.subject and row.answers:
            rows_by_subject[row.entity].append(row)
            for answer, spellings in row.answers.items():
                aliases[answer] += spellings
    first_lines = {row.template: row.line for row in reversed(rows) if row.template and not templates}
    for text, line in first_lines.items():
        if "[Y]" not in text and _CHAT_TOKEN.search(text):  # a cell loses its final line break
            raise InputError(f"{table.locate(line)}: end the chat template with [Y], where the answer goes.")
    file_templates = {text: parse_template(text, table.locate(line)) for text, line in first_lines.items()}
    options = custom_options or deduplicate(
        answer for subject_rows in rows_by_subject.values() for row in subject_rows for answer in row.answers
    )
    questions, option_names = [], set(options)
    for (subject, _), subject_rows in rows_by_subject.items():
        line, answers_by_template = subject_rows[0].line, defaultdict[str, set[str]](set)
        for row in subject_rows:
            if row.template:
                answers_by_template[row.template].update(row.answers)
        subject_templates = templates or tuple(map(file_templates.__getitem__, answers_by_template))
        if not subject_templates and (name == _DEFAULT_RELATION or len(file_templates) != 1):
            raise InputError(
                f"{table.locate(line)}: there is no template. Fill in a column of that name, "
                'or give --template "[X] was born in [Y] ."'
            )
        if len(set(map(frozenset, answers_by_template.values()))) > 1:
            raise InputError(
                f"{table.locate(line)}: {subject[:60]!r} has other answers under other templates. "
                "A relation's templates must be paraphrases, so put these in separate relations."
            )
        answers = [answer for row in subject_rows for answer in row.answers]
        answers += [answer for row in subject_rows for answer in row.accepted if answer in option_names]
        questions.append(
            RankingQuestion(
                row=line,
                subject=subject,
                answers=tuple(deduplicate(answers)),
                templates=subject_templates or tuple(file_templates.values()),
            )
        )
    return RankingRelation(
        name=name,
        questions=questions,
        options=options,
        aliases={option: deduplicate(aliases[option]) for option in options if aliases.get(option)},
        skip_counts=+Counter(
            {"empty subject or object": len(rows) - sum(map(len, rows_by_subject.values()))}
        ),
    )
