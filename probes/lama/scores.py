"""Aggregates the facts' ranks into the scores of relations and datasets."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from ...core.intervals import assign_clusters, collapse_clusters, mean_of_means
from ...core.metrics import METRIC_LABELS, compute_rank_metric
from .examples import RelationExamples
from .official import SENTENCE_DATASETS, get_dataset_name

RANK_METRICS = tuple(METRIC_LABELS)


def aggregate_scores(
    items: pd.DataFrame, relations: Sequence[RelationExamples], protocol: str
) -> dict[str, dict[str, Any]]:
    """Return each dataset's score entry, followed by those of its relations."""
    items_by_key = dict(iter(items.groupby("relation")))
    scores = {}
    for dataset, group in groupby(relations, key=lambda relation: get_dataset_name(relation.key)):
        skip_counts = {relation.key: relation.skip_counts for relation in group}
        scored_groups = [items_by_key[key] for key in skip_counts if key in items_by_key]
        dataset_items = items[items["dataset"] == dataset]
        scores[dataset] = _build_entry(scored_groups, dataset_items, protocol) | {
            "relations": len(scored_groups),
            "over_facts": _compute_all_metrics([dataset_items]),
            "skipped": dict(sum(skip_counts.values(), Counter())),
        }
        if dataset in SENTENCE_DATASETS:
            for predicate, rows in dataset_items[dataset_items["predicate"] != ""].groupby("predicate"):
                scores[f"{dataset}/{predicate}"] = _build_entry([rows], rows, protocol)
            continue
        for key, counts in skip_counts.items():
            rows = items_by_key.get(key, items[:0])
            scores[key] = _build_entry([rows], rows, protocol) | {"skipped": dict(counts)}
    return scores


def compute_rank_metrics(
    ranks: list[np.ndarray], clusters: Sequence[np.ndarray | None] = (None,)
) -> dict[str, Any]:
    """Return each metric's mean over the groups of `ranks`, and its interval. Without facts, both are None.

    `clusters` has each group's cluster ids, or None if its facts are independent.
    """
    groups = [(group, ids) for group, ids in zip(ranks, clusters, strict=True) if len(group)]
    means, intervals = dict.fromkeys(RANK_METRICS), dict.fromkeys(RANK_METRICS)
    for metric in RANK_METRICS if groups else ():
        values = [collapse_clusters(compute_rank_metric(group, metric), ids) for group, ids in groups]
        means[metric], intervals[metric] = mean_of_means(values)
    return {**means, "ci95": intervals}  # type: ignore[dict-item]


def _build_entry(groups: list[pd.DataFrame], items: pd.DataFrame, protocol: str) -> dict[str, Any]:
    """Build the entry of `items`, whose metrics are means over `groups`."""
    entry = {"n": len(items), **_compute_all_metrics(groups), "cut": int(items["cut"].sum())}
    if protocol == "paper":
        single_mask_ranks = [group["rank"].where(group["masks"] == 1) for group in groups]
        entry["mrr_several_masks_zero"] = _compute_metrics(single_mask_ranks, [None] * len(groups))["mrr"]
        entry["not_one_token"] = float((~items["one_token"]).mean()) if len(items) else None
    return entry


def _compute_all_metrics(groups: list[pd.DataFrame]) -> dict[str, Any]:
    clusters = [assign_clusters(group["uuid"].tolist()) for group in groups]
    return {
        **_compute_metrics([group["rank"] for group in groups], clusters),
        "filtered": _compute_metrics([group["filtered_rank"] for group in groups], clusters),
        "baseline": _compute_metrics([group["baseline_rank"] for group in groups], clusters),
    }


def _compute_metrics(groups: list[pd.Series], clusters: Sequence[np.ndarray | None]) -> dict[str, Any]:
    return compute_rank_metrics([group.to_numpy(float, na_value=np.inf) for group in groups], clusters)
