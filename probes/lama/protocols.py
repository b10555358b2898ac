"""The two protocols: which facts are evaluated, with which prompts, and what counts as the answer."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.data.subsampling import sample_rows
from ...core.errors import InputError
from ...core.tokenization.cloze import MASK, Cloze
from .candidates import Candidates, build_lowercase_candidates, build_shared_candidates
from .data import LamaRelation
from .examples import LamaExample, RelationExamples
from .facts import Fact

NO_EVIDENCE_REASON = "no evidence"
COPY_REASON = "a copy of another row"


class EvaluationProtocol(ABC):
    name: str
    top_k: int | None = None  # an answer outside a model's top k predictions has no rank
    max_text_tokens: int | None = None  # a longer sentence is skipped
    scores_copies = False  # whether the duplicate rows of a ConceptNet fact are scored

    def build_examples(self, relation: LamaRelation, limit: int | None) -> RelationExamples:
        """Return the examples of a sample of `limit` rows. All rows count as true answers."""
        rows = [row for row, is_copy in enumerate(relation.is_copy) if self.scores_copies or not is_copy]
        true_answers = self._collect_true_answers([relation.facts[row] for row in rows])
        sampled_rows = sample_rows(rows, limit)
        skip_counts = +Counter({COPY_REASON: len(relation.facts) - len(rows)} if sampled_rows == rows else {})
        examples = []
        for row, cloze in zip(sampled_rows, self.build_clozes(relation, sampled_rows), strict=True):
            if isinstance(cloze, str):
                skip_counts[cloze] += 1
                continue
            fact = relation.facts[row]
            examples.append(
                LamaExample(
                    row=row,
                    fact=fact,
                    cloze=cloze,
                    answers=self.get_answers(fact),
                    true_answers=true_answers.get(_get_query_key(fact), frozenset()),
                )
            )
        return RelationExamples(relation, examples, skip_counts)

    def _collect_true_answers(self, facts: Sequence[Fact]) -> dict[tuple[str, ...], frozenset[str]]:
        answers_by_query = defaultdict[tuple[str, ...], set[str]](set)
        for fact in facts:
            if not fact.rejected:
                answers_by_query[_get_query_key(fact)].update(
                    self.get_answers(fact), self.get_spellings(fact.object)
                )
        return {query: frozenset(answers) for query, answers in answers_by_query.items()}

    @abstractmethod
    def build_clozes(self, relation: LamaRelation, rows: Sequence[int]) -> Iterator[Cloze | str]:
        """Yield, for each of `rows`, its cloze or the reason why it is skipped."""

    @abstractmethod
    def get_spellings(self, answer: str) -> tuple[str, ...]:
        """Return the words that count as `answer`."""

    @abstractmethod
    def get_answers(self, fact: Fact) -> tuple[str, ...]:
        """Return the words that are correct for `fact`."""

    @abstractmethod
    def build_candidates(
        self,
        tokenizers: Sequence[Any],
        logit_counts: Sequence[int],
        words: list[str] | None,
        answers: set[str],
    ) -> list[Candidates]:
        """Return each model's candidates for the word list `words`; None is the full vocabulary."""

    def filter_answerable(
        self, relation: RelationExamples, all_candidates: Sequence[Candidates]
    ) -> RelationExamples:
        """Return the examples on which the models with these candidates are evaluated."""
        return relation


class LamaProtocol(EvaluationProtocol):
    """Petroni et al. 2019."""

    name = "lama"
    max_words = 100

    def build_clozes(self, relation: LamaRelation, rows: Sequence[int]) -> Iterator[Cloze | str]:
        seen_pairs = set()
        for row in rows:
            fact = relation.facts[row]
            text = " ".join(fact.sentences)
            if fact.rejected:
                yield "rejected by its raters"
            elif (fact.subject, fact.object) in seen_pairs:
                yield "repeated"
            elif relation.template:
                seen_pairs.add((fact.subject, fact.object))
                yield relation.template.build_cloze(fact.subject)
            elif len(text.split()) > self.max_words:
                yield f"over {self.max_words} words"
            elif MASK in text:
                yield tuple(text.split(MASK))
            else:
                location = f"{relation.path}, line {relation.lines[row]}"
                raise InputError(f'{location}: "masked_sentences" has no {MASK} for the answer.')

    def get_spellings(self, answer: str) -> tuple[str, ...]:
        return (answer,)

    def get_answers(self, fact: Fact) -> tuple[str, ...]:
        return self.get_spellings(fact.object)

    def build_candidates(
        self,
        tokenizers: Sequence[Any],
        logit_counts: Sequence[int],
        words: list[str] | None,
        answers: set[str],
    ) -> list[Candidates]:
        return build_shared_candidates(tokenizers, logit_counts, words, answers)

    def filter_answerable(
        self, relation: RelationExamples, all_candidates: Sequence[Candidates]
    ) -> RelationExamples:
        is_missing = [
            any(example.fact.object not in candidates.columns for candidates in all_candidates)
            for example in relation.examples
        ]
        return relation.skip_examples(is_missing, "object is not a candidate")


class PaperProtocol(EvaluationProtocol):
    """Sadeq et al. 2023, after the script released with InforMask (Sadeq et al. 2022)."""

    name = "paper"
    top_k = 30
    max_text_tokens = 500
    scores_copies = True

    def build_clozes(self, relation: LamaRelation, rows: Sequence[int]) -> Iterator[Cloze | str]:
        for row in rows:
            sentences = relation.facts[row].sentences
            if not sentences:
                yield NO_EVIDENCE_REASON
            else:
                yield tuple(sentences[0].split(MASK)) if MASK in sentences[0] else "no mask"

    def get_spellings(self, answer: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(str.strip, answer.lower().split(",")))))

    def get_answers(self, fact: Fact) -> tuple[str, ...]:
        return self.get_spellings(fact.object_in_sentence)

    def build_candidates(
        self,
        tokenizers: Sequence[Any],
        logit_counts: Sequence[int],
        words: list[str] | None,
        answers: set[str],
    ) -> list[Candidates]:
        return [
            build_lowercase_candidates(tokenizer, logit_count, words, answers)
            for tokenizer, logit_count in zip(tokenizers, logit_counts, strict=True)
        ]


PROTOCOLS = {protocol.name: protocol for protocol in (LamaProtocol(), PaperProtocol())}


def _get_query_key(fact: Fact) -> tuple[str, ...]:
    """Return a key that is equal for a relation's facts that answer the same query."""
    return (fact.predicate, fact.subject) if fact.subject else ("", "", *fact.sentences)
