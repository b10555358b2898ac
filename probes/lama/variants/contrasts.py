"""Gives each example a second prompt, whose predictions are compared with those of the first."""

from collections.abc import Callable
from dataclasses import replace

from ....core.tokenization.cloze import MASK, Cloze
from ...facts.json_rows import read_json_rows
from ...facts.templates import Template
from ..examples import LamaExample, RelationExamples

CONTENT_FREE_SUBJECT = "N/A"  # Zhao et al. 2021


def add_template_contrasts(
    relation: RelationExamples, template: Template | None, reason: str
) -> RelationExamples:
    """Contrast each example with `template`. Without one, all are skipped for `reason`."""
    return _add_contrasts(
        relation, lambda example: template.build_cloze(example.fact.subject) if template else (), reason
    )


def add_field_contrasts(relation: RelationExamples, key: str, reason: str) -> RelationExamples:
    """Contrast each example with the sentences in its row's field `key`."""
    texts = [" ".join(row.get_texts(key)) for row in read_json_rows(relation.relation.path)]
    return _add_contrasts(relation, lambda example: tuple(texts[example.row].split(MASK)), reason)


def add_subjectless_contrasts(relation: RelationExamples) -> RelationExamples:
    assert relation.relation.template
    contrast = relation.relation.template.build_cloze(CONTENT_FREE_SUBJECT)
    return replace(relation, examples=[replace(example, contrast=contrast) for example in relation.examples])


def _add_contrasts(
    relation: RelationExamples, build_contrast: Callable[[LamaExample], Cloze], reason: str
) -> RelationExamples:
    """Skip, for `reason`, each example whose contrast has no mask or equals its cloze."""
    examples = [replace(example, contrast=build_contrast(example)) for example in relation.examples]
    is_skipped = [len(example.contrast) < 2 or example.contrast == example.cloze for example in examples]
    return replace(relation, examples=examples).skip_examples(is_skipped, reason)
