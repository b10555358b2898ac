"""Builds a column of scores, with one bootstrap estimate for each run group, from the items of results."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
lazy import pandas as pd

from .statistics import BootstrapEstimate

SCORE_DIGITS = 3


@dataclass(frozen=True, kw_only=True)
class ColumnSpec:
    """What a column measures. Each field is also one of `Score`."""

    probe: str
    protocol: str | None = None
    key: str
    name: str  # the column header
    measure: str
    title: str | None = None  # the table's title, if its name does not identify the data


@dataclass(frozen=True)
class MetricColumn:
    """The run groups' estimates of one metric on the same items."""

    spec: ColumnSpec
    item_count: int = 0
    estimates: dict[str, BootstrapEstimate] = field(default_factory=dict)  # by group name
    partial_groups: frozenset[str] = frozenset()  # for these, the items are not the full benchmark
    best: Literal["max", "min"] | None = "max"  # None if neither direction is better

    @cached_property
    def best_value(self) -> float | None:
        """The best value as displayed. None if all are equal, or the estimates are not of the same items."""
        values = {round(estimate.value, SCORE_DIGITS) for estimate in self.estimates.values()}
        first, *others = (estimate.item_set for estimate in self.estimates.values())
        if self.best is None or len(values) < 2 or any(item_set != first for item_set in others):
            return None
        return max(values) if self.best == "max" else min(values)


def align_items(item_ids: Mapping[str, pd.Index]) -> dict[str, np.ndarray]:
    """Return where each item of the union is in each sequence of ids: its first position, or -1.

    The union is in order of first appearance. Results with the same items should share one entry of
    `item_ids`, which keeps the cost per result constant.
    """
    first_ids, *other_ids = item_ids.values()
    union = first_ids.append(other_ids).unique()
    positions = {}
    for signature, ids in item_ids.items():
        is_first = ~ids.duplicated()
        # An absent item has index -1, which selects the appended -1.
        positions[signature] = np.append(np.flatnonzero(is_first), -1)[ids[is_first].get_indexer(union)]
    return positions


def index_by_group(group_names: Iterable[str | None]) -> dict[str, list[int]]:
    """Return the indices of each group's results. A result whose group name is None is left out."""
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(group_names):
        if name is not None:
            indices.setdefault(name, []).append(index)
    return indices


def build_metric_column(
    spec: ColumnSpec,
    estimate: BootstrapEstimate,
    result_indices: Mapping[str, Sequence[int]],
    partial_groups: Collection[str],
    *,
    average_probe_seeds: bool = False,
) -> MetricColumn:
    """Split the joint `estimate` of all results by run group.

    Args:
        estimate: Column-major arrays are fastest, since statistics are computed one result at a time.
        result_indices: By group name, the indices of its columns in `estimate`.
        average_probe_seeds: Whether a group with several pretrained models counts each of them once.
    """
    estimates = {name: estimate.select_results(indices) for name, indices in result_indices.items()}
    if average_probe_seeds:
        estimates = {name: per_seed.average_probe_seeds() for name, per_seed in estimates.items()}
    return MetricColumn(spec, len(estimate.item_scores), estimates, frozenset(partial_groups))
