"""Aggregates per-item metric values into the scores of relations and datasets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...core.calibration import CALIBRATION_PREFIXES, compute_calibration
from ...core.intervals import mean_of_means
from ...core.result_schemas import MeanOver
from .display import FLAG_DESCRIPTIONS

FACT_COLUMNS = ["relation", "row"]  # together they identify a fact

_LOWER_BOUNDS = {"spearman": -1}  # every other metric lies in [0, 1]


def aggregate_metrics(
    items: pd.DataFrame,
    metrics: list[str],
    mean_over: MeanOver,
    skip_counts: Mapping[str, Counter[str]],
) -> dict[str, dict[str, Any]]:
    """Return each dataset's score entry, followed by those of its relations.

    A fact counts once, with the mean over its templates, but calibration pools all items. `skip_counts` has
    every relation's score key. If the items have `confidence`, the first metric must be their correctness.
    """
    is_macro = mean_over == "relations"
    fact_values = items.groupby(FACT_COLUMNS, sort=False)[metrics].mean()
    values_by_relation = {key: group.to_numpy() for key, group in fact_values.groupby("relation", sort=False)}
    template_statistics = items.groupby(["relation", "template"])[metrics[0]].agg(["mean", "size"])
    flag_counts = {
        flag: items.groupby(FACT_COLUMNS)[flag].any().groupby("relation").sum()
        for flag in FLAG_DESCRIPTIONS
        if flag in items
    }
    indices_by_relation = items.groupby("relation").indices
    confidences = {
        prefix: items[column].to_numpy() for column, prefix in CALIBRATION_PREFIXES.items() if column in items
    }
    is_correct = items[metrics[0]].to_numpy()

    def build_entry(keys: Sequence[str]) -> dict[str, Any]:
        scored_keys = [key for key in keys if key in values_by_relation]
        groups = [values_by_relation[key] for key in scored_keys]
        pooled = [np.vstack(groups)] if groups else []
        entry = {"n": sum(map(len, groups)), **_compute_means(groups if is_macro else pooled, metrics)}
        if len(keys) > 1:
            entry["relations"] = len(groups)
            other_average = "over_facts" if is_macro else "over_relations"
            entry[other_average] = _compute_means(pooled if is_macro else groups, metrics)
        entry |= {flag: int(counts.reindex(keys).sum()) for flag, counts in flag_counts.items()}
        entry |= _compute_template_scores(template_statistics.loc[scored_keys], is_macro)
        indices = np.concatenate([np.zeros(0, int), *(indices_by_relation[key] for key in scored_keys)])
        for prefix, values in confidences.items():
            calibration = compute_calibration(values[indices], is_correct[indices])
            entry |= {prefix + name: value for name, value in calibration.items()}
        entry["skipped"] = dict(sum((skip_counts[key] for key in keys), Counter()))
        return entry

    keys_by_dataset: dict[str, list[str]] = {}
    for key in skip_counts:
        keys_by_dataset.setdefault(key.partition("/")[0], []).append(key)
    scores: dict[str, dict[str, Any]] = {}
    for dataset, keys in keys_by_dataset.items():
        scores |= {dataset: build_entry(keys)} | {key: build_entry([key]) for key in keys}
    return scores


def _compute_means(groups: Sequence[np.ndarray], metrics: Sequence[str]) -> dict[str, Any]:
    """Return each metric's mean over groups of shape [facts, metrics], or None if there are no groups."""
    means, intervals = dict.fromkeys(metrics), dict.fromkeys(metrics)
    for column, metric in enumerate(metrics if groups else []):
        low = _LOWER_BOUNDS.get(metric, 0)
        mean, interval = mean_of_means([(group[:, column] - low) / (1 - low) for group in groups])
        means[metric] = mean * (1 - low) + low
        intervals[metric] = [bound * (1 - low) + low for bound in interval]
    return means | {"ci95": intervals}


def _compute_template_scores(template_statistics: pd.DataFrame, is_macro: bool) -> dict[str, Any]:
    """Return the headline metric under each template, if all facts have the same number of them."""
    means, sizes = template_statistics["mean"].unstack(), template_statistics["size"].unstack()
    if means.shape[1] < 2 or sizes.nunique(axis=1, dropna=False).max() > 1:
        return {}
    scores = np.average(means, 0, None if is_macro else sizes.iloc[:, 0])
    return {"by_template": scores.tolist(), "template_sd": float(scores.std(ddof=1))}
