"""A ranking benchmark's data: relations, each with its questions and the options that are ranked."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...core.data.subsampling import sample_rows
from ...core.errors import InputError, suggest_names
from ...core.io.hashing import hash_json
from ...core.io.strings import fold_name
from ...core.models.kinds import MaskedScoring
from ...core.records import LazyDataFrame
from ...core.result_schemas import MeanOver
from ..facts.templates import Template

ALL_CORRECT_REASON = "every option is right"


class FactExample(NamedTuple):
    subject: str
    answer: str


@dataclass(frozen=True, slots=True, kw_only=True)
class RankingQuestion:
    row: int  # identifies it within its relation, such as its row in a file
    subject: str
    answers: tuple[str, ...]  # any of them is correct
    templates: tuple[Template, ...]
    examples: tuple[FactExample, ...] = ()  # few-shot examples, in the order of the prompt


@dataclass(frozen=True, kw_only=True)
class RankingRelation:
    name: str
    questions: list[RankingQuestion]
    options: list[str]
    aliases: dict[str, list[str]] = field(default_factory=dict)  # an option scores as its best spelling
    skip_counts: Counter[str] = field(default_factory=Counter)  # by reason

    @property
    def spellings(self) -> list[list[str]]:
        return [[option, *self.aliases.get(option, [])] for option in self.options]

    def select_questions(self, limit: int | None) -> RankingRelation:
        """Return a sample of `limit` questions, without those that lack a correct or a wrong option."""
        questions, skip_counts, options = [], Counter(self.skip_counts), set(self.options)
        for question in sample_rows(self.questions, limit):
            answers = tuple(answer for answer in question.answers if answer in options)
            if len(options) < 2:
                skip_counts["its relation has one option"] += 1
            elif not answers:
                skip_counts["the answer is not among the options"] += 1
            elif len(answers) == len(options):
                skip_counts[ALL_CORRECT_REASON] += 1
            else:
                questions.append(replace(question, answers=answers))
        return replace(self, questions=questions, skip_counts=skip_counts)


@dataclass(frozen=True, kw_only=True)
class RankingBenchmark:
    dataset: str  # its score key
    title: str
    relations: list[RankingRelation]
    origin: str  # "official", or where the data was read from
    metrics: Sequence[str] = ("p@1", "mrr", "p@10")  # keys of `RANKING_METRICS`; the first is the headline
    mean_over: MeanOver = "relations"
    scoring: MaskedScoring = "within-word"  # the default of --scoring
    capitalize: bool = False  # whether to capitalize a statement's first letter
    partial: list[str] = field(default_factory=list)  # why it is not the complete benchmark
    input_hashes: dict[str, str] = field(default_factory=dict)  # `provenance.inputs`; see `find_outdated`
    input_columns: LazyDataFrame | None = None  # for the items to keep, indexed by each question's `row`
    example_count: int = 0  # requested for each question
    use_chat_template: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # additional entries of a result's settings

    def select_relations(self, requested_names: Sequence[str] | None) -> RankingBenchmark:
        names = set(select_relation_names(requested_names, [relation.name for relation in self.relations]))
        relations = [relation for relation in self.relations if relation.name in names]
        if len(relations) == len(self.relations):
            return self
        reason = f"{len(relations)} of {len(self.relations)} relations"
        return replace(self, relations=relations, partial=[*self.partial, reason])

    def get_score_key(self, relation: RankingRelation) -> str:
        return f"{self.dataset}/{relation.name}"

    def hash_relation(self, relation: RankingRelation) -> str:
        """Return a hash of its facts, options and examples. The items' prompts identify the templates."""
        facts = [(question.row, question.subject, question.answers) for question in relation.questions]
        # This term separates the hash from that of older results, in which a shared alias counted as correct.
        alias_rule = ["unshared aliases"] if relation.aliases else []
        examples = [
            list(map(tuple, question.examples)) for question in relation.questions if self.example_count
        ]
        return hash_json([facts, relation.spellings, self.capitalize, *alias_rule, *examples])[:16]


def deduplicate[Value](values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(values))


def select_relation_names(requested_names: Sequence[str] | None, known_names: Sequence[str]) -> list[str]:
    """Return the requested `known_names`, in their order. Case and a prefix "DATASET/" are ignored."""
    if requested_names is None:
        return list(known_names)
    selected_names = set()
    for name in requested_names:
        keys = {fold_name(name), fold_name(name.partition("/")[2])}
        matches = [known for known in known_names if fold_name(known) in keys]
        if not matches:
            hint = suggest_names(name, known_names) or f" The first is {known_names[0]}."
            raise InputError(f"Unknown relation {name!r}.{hint}")
        selected_names.update([name] if name in known_names else matches)
    return [name for name in known_names if name in selected_names]
