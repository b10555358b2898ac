"""Ranks the options of a relation's questions, which gives a row for each question and template."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from ...core.metrics import METRIC_LABELS, RankMetric, compute_rank_metric
from ...core.statements import OptionScorer
from ...core.tokenization.cloze import MASK, Cloze
from ..facts.ranks import SAVED_PREDICTION_COUNT
from .benchmark import ALL_CORRECT_REASON, RankingBenchmark, RankingQuestion, RankingRelation
from .option_set import OptionSet
from .prompts import ContextBuilder

TOO_LONG_REASON = "a statement is too long for the model"
CONTEXT_TOO_LONG_REASON = "a prompt is too long for the model, with its examples or chat template"
ALL_TIED_REASON = "the model cannot tell any options apart"


class RankingMetric(NamedTuple):
    label: str
    compute: Callable[[pd.DataFrame], np.ndarray | pd.Series]  # each item's value; a fact scores their mean


def _compute_from_rank(metric: RankMetric, items: pd.DataFrame) -> np.ndarray:
    return compute_rank_metric(items["rank"].to_numpy(), metric)


def _compute_recall(top_count: int, items: pd.DataFrame) -> pd.Series:
    return items["answer_ranks"].map(lambda ranks: sum(rank <= top_count for rank in ranks) / len(ranks))


def _count_agreeing_templates(items: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return how many of a fact's templates give each item's prediction, and how many the fact has."""
    agreeing_counts = items.groupby(["row", items["predictions"].str[0]])["row"].transform("size")
    return agreeing_counts, items.groupby("row")["row"].transform("size")


def _compute_consistency(items: pd.DataFrame) -> pd.Series:
    """Return the fraction of a fact's other templates that give the same prediction."""
    agreeing_counts, template_counts = _count_agreeing_templates(items)
    return (agreeing_counts - 1) / (template_counts - 1)


def _compute_agreement(items: pd.DataFrame) -> pd.Series:
    """Return the prediction's fraction of the votes of a fact's templates, or NaN if it has only one."""
    agreeing_counts, template_counts = _count_agreeing_templates(items)
    return agreeing_counts / template_counts.where(template_counts > 1)


def _reduce_accuracy(reduction: str, items: pd.DataFrame) -> pd.Series:
    """Apply `reduction` to each fact's accuracies under its templates."""
    return (items["rank"] == 1).astype(float).groupby(items["row"]).transform(reduction)


RANKING_METRICS: dict[str, RankingMetric] = {
    "accuracy": RankingMetric("Accuracy", partial(_compute_from_rank, "p@1")),
    "first_accuracy": RankingMetric("First pattern", partial(_reduce_accuracy, "first")),
    "consistency": RankingMetric("Consistency", _compute_consistency),
    "consistent_accuracy": RankingMetric("Always right", partial(_reduce_accuracy, "min")),
    "recall@5": RankingMetric("Recall@5", partial(_compute_recall, 5)),
    "recall@10": RankingMetric("Recall@10", partial(_compute_recall, 10)),
} | {
    metric: RankingMetric(label, partial(_compute_from_rank, metric))
    for metric, label in METRIC_LABELS.items()
}


class OptionRanker:
    """Ranks one relation's options with one model. The majority baseline uses all of its questions."""

    def __init__(
        self,
        scorer: OptionScorer,
        benchmark: RankingBenchmark,
        relation: RankingRelation,
        option_set: OptionSet,
        context_builder: ContextBuilder | None = None,
    ) -> None:
        self._context_builder = context_builder
        self._scorer = scorer
        self._benchmark = benchmark
        self._key = benchmark.get_score_key(relation)
        self._option_set = option_set
        answer_counts = Counter(
            index
            for question in relation.questions
            for index in dict.fromkeys(map(option_set.indices.get, question.answers))
        )
        self._majority_index = answer_counts.most_common(1)[0][0]  # None if that answer is not an option

    def rank_options(
        self, questions: Sequence[RankingQuestion], on_progress: Callable[[float], None]
    ) -> pd.DataFrame:
        """Return the items of `questions`. `on_progress` receives the number of scored statements."""
        benchmark, spellings = self._benchmark, self._option_set.spellings
        item_questions = [question for question in questions for _ in question.templates]
        clozes, prompt_columns = self._build_clozes(questions)
        texts = [text for option_spellings in spellings for text in option_spellings]
        spelling_scores = self._scorer.scores(clozes, texts, capitalize=benchmark.capitalize)
        on_progress(spelling_scores.size)

        is_finite = np.isfinite(spelling_scores).all(1)
        option_starts = np.cumsum([0, *map(len, spellings)])[:-1]
        scores = np.maximum.reduceat(spelling_scores, option_starts, axis=1)  # [items, options]
        gold_indices = [
            sorted({self._option_set.indices[answer] for answer in question.answers})
            for question in item_questions
        ]
        gold_scores = np.array([row[gold].max() for row, gold in zip(scores, gold_indices, strict=True)])
        finite_scores = np.where(is_finite[:, None], scores, 0)
        probabilities = softmax(finite_scores, axis=1)
        wrong_scores = [np.delete(row, gold) for row, gold in zip(scores, gold_indices, strict=True)]
        top_count = min(SAVED_PREDICTION_COUNT, len(spellings))
        top_columns = np.argpartition(-finite_scores, top_count - 1, axis=1)[:, :top_count]
        # Among tied options, a wrong one is listed first, as in the rank.
        top_indices = [
            sorted(indices, key=lambda index: (-row[index], index in gold, index))
            for indices, row, gold in zip(top_columns.tolist(), scores, gold_indices, strict=True)
        ]
        skip_reasons = (
            pd.Series(ALL_TIED_REASON, range(len(clozes)), "string")
            .where(np.ptp(spelling_scores, axis=1) == 0)
            .mask(np.array([len(gold) == len(spellings) for gold in gold_indices]), ALL_CORRECT_REASON)
            .where(is_finite, CONTEXT_TOO_LONG_REASON if self._context_builder else TOO_LONG_REASON)
        )
        answer_ranks = [
            [
                int(number + (wrong >= score).sum())
                for number, score in enumerate(sorted(row[gold], reverse=True), start=1)
            ]
            for row, gold, wrong in zip(scores, gold_indices, wrong_scores, strict=True)
        ]
        items = pd.DataFrame(
            {
                "dataset": benchmark.dataset,
                "relation": self._key,
                "row": [question.row for question in item_questions],
                "template": [index for question in questions for index in range(len(question.templates))],
                "subject": [question.subject for question in item_questions],
                "answers": [list(question.answers) for question in item_questions],
                **prompt_columns,
                "options": len(spellings),
                "rank": [ranks[0] for ranks in answer_ranks],
                "answer_ranks": answer_ranks,
                "score": gold_scores,
                "tied": [(row == best).any() for row, best in zip(wrong_scores, gold_scores, strict=True)],
                "unknown": [
                    all(map(self._scorer.has_unknown_tokens, question.answers)) for question in item_questions
                ],
                "probability": [
                    row[gold].max() for row, gold in zip(probabilities, gold_indices, strict=True)
                ],
                "predictions": [[spellings[index][0] for index in indices] for indices in top_indices],
                "probabilities": list(np.take_along_axis(probabilities, np.array(top_indices), axis=1)),
                "confidence": probabilities.max(1),
                "chance": [len(gold) / len(spellings) for gold in gold_indices],
                "majority": [float(self._majority_index in gold) for gold in gold_indices],
                "skipped": skip_reasons,
            }
        )
        return items.assign(
            agreement=_compute_agreement(items),
            **{metric: RANKING_METRICS[metric].compute(items) for metric in benchmark.metrics},
        )

    def _build_clozes(self, questions: Sequence[RankingQuestion]) -> tuple[list[Cloze], dict[str, Any]]:
        """Return each item's cloze, and the columns that describe it."""
        pairs = [(question, template) for question in questions for template in question.templates]
        clozes = [template.build_cloze(question.subject) for question, template in pairs]
        statements = list(map(MASK.join, clozes))
        if (builder := self._context_builder) is None:
            return clozes, {"prompt": statements}
        clozes = list(starmap(builder.build_cloze, pairs))
        return clozes, {
            "prompt": list(map(builder.format_prompt, clozes)),
            "statement": statements,
            "fewer_examples": [
                len(question.examples) < self._benchmark.example_count for question, _ in pairs
            ],
        }
