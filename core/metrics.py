"""Metrics that are computed from the rank of the correct answer."""

from typing import Literal, cast

import numpy as np

RankMetric = Literal["mrr", "p@1", "p@10"]

MAX_RANK = 10_000  # the original LAMA code ranks only this many tokens
METRIC_LABELS: dict[RankMetric, str] = {"mrr": "MRR", "p@1": "P@1", "p@10": "P@10"}


def compute_rank_metric(ranks: np.ndarray, metric: RankMetric) -> np.ndarray:
    """Return the per-item value of `metric` for 1-based `ranks`.

    A rank that is inf or NaN scores 0. For "mrr", so does a rank above `MAX_RANK`.
    """
    if metric == "mrr":
        return np.divide(1, ranks, out=np.zeros_like(ranks, float), where=ranks <= MAX_RANK)
    return (ranks <= (1 if metric == "p@1" else 10)).astype(float)


def get_metric_label(metric: str) -> str:
    return METRIC_LABELS.get(cast(RankMetric, metric), metric)
