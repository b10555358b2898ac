"""Exact match and F1, as SQuAD's official script for each version defines them.

Chinese and Japanese answers are compared by character, as MLQA's script does for Chinese.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ....core.intervals import mean_of_means
from ....core.result_schemas import FinetuneScoreEntry
from ..config import SquadName

SQUAD_METRICS = ("exact_match", "f1")
_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")
_HAN_OR_KANA = re.compile("[\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]")

type References = Sequence[Sequence[str]]  # the gold answers of each question


def is_chinese_or_japanese(context: str) -> bool:
    """Return whether `context` has more Han and kana characters than space-separated words."""
    return not context.isascii() and len(_HAN_OR_KANA.findall(context)) > len(context.split())


def _split_words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_DELETE_PUNCTUATION)).split()


def _split_characters(text: str) -> list[str]:
    """Return each Han or kana character as a token. Numbers and words of other scripts are not split."""
    text = text.lower().translate(_DELETE_PUNCTUATION)
    text = "".join(character for character in text if not unicodedata.category(character).startswith("P"))
    return _HAN_OR_KANA.sub(r" \g<0> ", text).split()


def split_answer(text: str, by_character: bool) -> list[str]:
    """Return the normalized tokens that exact match and F1 compare."""
    return _split_characters(text) if by_character else _split_words(text)


def compute_f1(predicted_tokens: list[str], gold_tokens: list[str], version: SquadName) -> float:
    if not (predicted_tokens and gold_tokens):
        return float(version == "v2" and predicted_tokens == gold_tokens)
    overlap = (Counter(predicted_tokens) & Counter(gold_tokens)).total()
    return 2 * overlap / (len(predicted_tokens) + len(gold_tokens))


def _score_prediction(
    prediction: str | None, answers: Sequence[str], by_character: bool, version: SquadName
) -> tuple[float, float]:
    if prediction is None:
        return 0.0, 0.0
    predicted_tokens = split_answer(prediction, by_character)
    gold_answers = [split_answer(answer, by_character) for answer in answers]
    if version == "v2":  # its script drops answers that are empty after normalization
        gold_answers = [tokens for tokens in gold_answers if tokens] or [[]]
    f1 = max(compute_f1(predicted_tokens, tokens, version) for tokens in gold_answers)
    return float(predicted_tokens in gold_answers), f1


def compute_item_scores(
    predictions: Sequence[str | None],
    references: References,
    version: SquadName,
    by_character: Sequence[bool] = (),
) -> np.ndarray:
    """Return [questions, `SQUAD_METRICS`]. An empty prediction means no answer, and None scores 0."""
    rows = zip(predictions, references, by_character or [False] * len(references), strict=True)
    return np.array([_score_prediction(*row, version) for row in rows])


def aggregate_item_scores(
    item_scores: np.ndarray, references: References, version: SquadName
) -> FinetuneScoreEntry:
    """Return a score entry. For v2 it also has the subsets `has_answer` and `no_answer`."""
    entry = _compute_means(item_scores)
    if version == "v2":
        has_answer = np.array([len(answers) > 0 for answers in references])
        entry["has_answer"] = _compute_means(item_scores[has_answer])
        entry["no_answer"] = _compute_means(item_scores[~has_answer])
    return cast(FinetuneScoreEntry, entry)


def _compute_means(item_scores: np.ndarray) -> dict[str, Any]:
    means: dict[str, float | None] = {}
    intervals: dict[str, list[float] | None] = {}
    for metric, column in zip(SQUAD_METRICS, item_scores.T, strict=True):
        means[metric], intervals[metric] = mean_of_means([column]) if len(column) else (None, None)
    return {"n": len(item_scores), **means, "ci95": intervals}


def find_best_thresholds(
    spans: Sequence[str], null_margins: np.ndarray, references: References, by_character: Sequence[bool] = ()
) -> dict[str, float]:
    """Return each metric's maximum over all no-answer thresholds, and that threshold as `METRIC_threshold`.

    A question's prediction is its span if its null margin is at most the threshold, and no answer otherwise.
    """
    null_scores = compute_item_scores([""] * len(spans), references, "v2", by_character)
    span_scores = compute_item_scores(spans, references, "v2", by_character)
    order = np.argsort(null_margins, kind="stable")
    is_last_of_ties = np.append(np.diff(null_margins[order]) > 0, True)
    # The first threshold is below every margin, so that no question is answered.
    thresholds = np.append(null_margins.min() - 1, null_margins[order][is_last_of_ties])
    gains = (span_scores - null_scores)[order].cumsum(0)[is_last_of_ties]
    totals = null_scores.sum(0) + np.vstack([np.zeros(len(SQUAD_METRICS)), gains])
    best = {}
    for metric, metric_totals in zip(SQUAD_METRICS, totals.T, strict=True):
        best[metric] = float(metric_totals.max() / len(spans))
        best[f"{metric}_threshold"] = float(thresholds[metric_totals.argmax()])
    return best
