"""LAMA's facts as cloze examples."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...core.tokenization.cloze import Cloze
from .data import LamaRelation
from .facts import Fact
from .official import get_dataset_name


@dataclass(frozen=True, slots=True, kw_only=True)
class LamaExample:
    row: int  # the fact's index in its file
    fact: Fact
    cloze: Cloze
    answers: tuple[str, ...]  # any of them is correct
    true_answers: frozenset[str]  # of all facts about the same subject
    contrast: Cloze = ()  # a variant's second prompt


@dataclass(frozen=True)
class RelationExamples:
    """A relation's examples, and how many of its rows were skipped for each reason."""

    relation: LamaRelation
    examples: list[LamaExample]
    skip_counts: Counter[str]

    @property
    def key(self) -> str:
        return self.relation.key

    def skip_examples(self, is_skipped: Iterable[bool], reason: str) -> RelationExamples:
        """Return a copy without the flagged examples, which are counted under `reason`."""
        examples = [example for example, skip in zip(self.examples, is_skipped, strict=True) if not skip]
        skip_counts = self.skip_counts + Counter({reason: len(self.examples) - len(examples)})
        return RelationExamples(self.relation, examples, skip_counts)


def count_hidden_subjects(relations: Sequence[RelationExamples]) -> Counter[str]:
    """Count, by score key, the examples whose subject follows the mask, unseen by a causal model."""
    counts: Counter[str] = Counter()
    for relation in relations:
        if template := relation.relation.template:
            count = 0 if "[X]" in template.text.partition("[Y]")[0] else len(relation.examples)
        else:
            count = sum(map(_has_subject_after_mask, relation.examples))
        counts.update(dict.fromkeys([relation.key, get_dataset_name(relation.key)], count))
    return counts


def _has_subject_after_mask(example: LamaExample) -> bool:
    subject, (prefix, *suffixes) = example.fact.subject.lower(), example.cloze
    return subject not in prefix.lower() and subject in "".join(suffixes).lower()
