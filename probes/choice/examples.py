"""Assigns few-shot examples to the questions of a table of facts. Examples are of the question's relation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...core.errors import InputError
from ..facts.names import normalize_spelling
from ..fewshot import ExampleIndices, FewshotRow, hold_out_examples, select_examples
from .benchmark import FactExample, RankingRelation
from .fact_table import FactRow

HELD_OUT_REASON = "used as an example"
TOO_FEW_FACTS_REASON = "its relation has too few facts for --num-fewshot"


def hold_out_relation_examples(
    relations: Sequence[RankingRelation], count: int, seed: int
) -> list[RankingRelation]:
    """Return `relations` without the questions that become examples. A relation that is too small is skipped.

    Raises:
        InputError: If no relation has more than `count` questions.
    """
    if count >= (max_size := max(len(relation.questions) for relation in relations)):
        raise InputError(
            f"--num-fewshot {count:,} needs more rows: the largest relation has {max_size:,} facts, and one "
            "must remain to be scored. Pass a smaller number, or a table of examples to --examples."
        )

    def hold_out(relation: RankingRelation) -> RankingRelation:
        rows = _build_target_rows(relation)
        indices = hold_out_examples(rows, count, seed) if len(rows) > count else {}
        reason = HELD_OUT_REASON if indices else TOO_FEW_FACTS_REASON
        skip_counts = relation.skip_counts + Counter({reason: len(rows) - len(indices)})
        return replace(_attach_examples(relation, rows, indices), skip_counts=skip_counts)

    return list(map(hold_out, relations))


def draw_relation_examples(
    relation: RankingRelation, groups: Mapping[str, Sequence[FactRow]], table_name: str, count: int, seed: int
) -> RankingRelation:
    """Return `relation` with examples from its rows in `groups`, which are by normalized relation name.

    Raises:
        InputError: If it has fewer than `count` subjects there.
    """
    rows = groups.get(normalize_spelling(relation.name), [])
    first_rows = {row.entity: row for row in reversed(rows) if row.subject and row.answers}
    pool = [_build_row(row.subject, list(row.answers)) for row in reversed(first_rows.values())]
    if not relation.questions:
        return relation
    if len(pool) < count:
        raise InputError(
            f"--num-fewshot {count:,} needs more rows: {table_name} has {len(pool):,} facts of the relation "
            f"{relation.name[:60]!r}. Add some, pass a smaller number, or select others with --relations."
        )
    indices = select_examples(_build_target_rows(relation), pool, count, seed)
    return _attach_examples(relation, pool, dict(enumerate(indices)))


def _build_row(subject: str, spellings: Sequence[str]) -> FewshotRow:
    return FewshotRow(question=subject, subject=subject, answers=spellings, shown_answer=spellings[0])


def _build_target_rows(relation: RankingRelation) -> list[FewshotRow]:
    return [
        _build_row(
            question.subject,
            [text for answer in question.answers for text in (answer, *relation.aliases.get(answer, ()))],
        )
        for question in relation.questions
    ]


def _attach_examples(
    relation: RankingRelation, pool: Sequence[FewshotRow], indices_by_question: Mapping[int, ExampleIndices]
) -> RankingRelation:
    """Return `relation` with only the questions at the keys of `indices_by_question`."""
    examples = {
        indices: tuple(FactExample(pool[index].subject, pool[index].shown_answer) for index in indices)
        for indices in set(indices_by_question.values())
    }
    questions = [
        replace(relation.questions[index], examples=examples[indices])
        for index, indices in indices_by_question.items()
    ]
    return replace(relation, questions=questions)
