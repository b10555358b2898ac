"""Divides the questions into shards, and scores each answer, which gives a row for each question."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched

import pandas as pd

from ...core.system import ceil_div
from ...core.terminal import ProgressCallback
from ..shards import Shard
from .answering import Answerer
from .data import QaData, QaRequest
from .matching import compute_overlap_metrics, is_abstention


def build_shards(data: QaData, answerer: Answerer) -> Iterator[Shard]:
    """Yield shards of about equal size, in which requests that share examples are adjacent."""
    requests = sorted(data.requests, key=lambda request: (request.question.group, request.examples))
    shard_size = ceil_div(len(requests), ceil_div(len(requests), answerer.shard_size))
    majority_answers = {
        key: Counter(question.shown_answer for question in questions).most_common(1)[0][0]
        for key, questions in data.group_by_score_key().items()
    }
    for batch in batched(requests, shard_size, strict=False):
        yield Shard(len(batch), partial(_evaluate_requests, data, answerer, majority_answers, batch))


def _evaluate_requests(
    data: QaData,
    answerer: Answerer,
    majority_answers: dict[str, str],
    requests: Sequence[QaRequest],
    on_progress: ProgressCallback,
) -> pd.DataFrame:
    rows = []
    for (question, _), answer in zip(requests, answerer.answer(requests, on_progress), strict=True):
        key = data.get_score_key(question.group)
        is_correct = answerer.match(answer.prediction, question.answers)
        exact_match, f1, contains = compute_overlap_metrics(answer.prediction, question.answers)
        rows.append(
            {
                "dataset": data.protocol.dataset,
                "relation": key,
                "row": question.row,
                "template": 0,
                "question": question.question,
                "answers": list(question.answers),
                "prompt": answer.prompt,
                "prediction": answer.prediction,
                "correct": is_correct,
                "confidence": answer.confidence,
                "finish_reason": answer.finish_reason,
                "accuracy": float(is_correct),
                "exact_match": exact_match,
                "f1": f1,
                "contains": contains,
                "abstained": float(not is_correct and is_abstention(answer.prediction)),
                "echo": float(answerer.match(question.question, question.answers)),
                "majority": float(answerer.match(majority_answers[key], question.answers)),
                "skipped": answer.skipped,
            }
        )
    return pd.DataFrame(rows).astype({"skipped": "string"})
