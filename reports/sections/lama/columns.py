"""The columns of LAMA's relations, datasets and fact buckets, all from the same resamples."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

from ....core.intervals import assign_clusters
from ....core.metrics import RankMetric, compute_rank_metric
from ...bootstrap import RESAMPLE_COUNT, compute_resampled_sums
from ...columns import ColumnSpec, MetricColumn, build_metric_column, index_by_group
from ...statistics import BootstrapEstimate, build_strata
from .facts import SharedFacts, select_rows

_DATASET_LABELS = {"ConceptNet": "ConceptNet", "Google_RE": "Google-RE", "Squad": "SQuAD", "TREx": "T-REx"}
_MIN_RESAMPLED_COUNT = 1e-3  # a smaller count is 0 with a rounding error


@dataclass(frozen=True)
class FactBucket:
    """A subset of the facts that spans relations."""

    name: str
    mask: np.ndarray  # [facts, 1], or [facts, runs] if the subset depends on the run
    is_partial: bool = False


class LamaColumns(NamedTuple):
    datasets: list[MetricColumn]
    relations: list[MetricColumn]
    buckets: list[MetricColumn]


def build_lama_columns(facts: SharedFacts, buckets: Sequence[FactBucket], metric: RankMetric) -> LamaColumns:
    """Resample the facts within each relation. A dataset's score is the mean of its relations' means."""
    builder = _LamaColumnBuilder(facts, metric)
    relation_names = orjson.loads(Path(__file__).with_name("relation_names.json").read_bytes())
    rows_by_relation = facts.metadata.groupby("relation", sort=False).indices
    run_count = len(facts.runs)
    # The resampled matrix has the runs' scores, then each bucket's masked scores and its mask.
    widths = [run_count, *(width for bucket in buckets for width in (run_count, bucket.mask.shape[1]))]
    totals = np.zeros((1 + RESAMPLE_COUNT, sum(widths)))
    dataset_columns, relation_columns = [], []
    for dataset, label in _DATASET_LABELS.items():
        dataset_rows = {
            key: rows for key, rows in rows_by_relation.items() if key.partition("/")[0] == dataset
        }
        relation_means = []
        for key, rows in dataset_rows.items():
            sums = builder.resample_relation(key, rows, buckets)
            totals += sums
            means = np.divide(sums[:, :run_count], len(rows), order="F")
            relation_means.append(means)
            name = relation_names.get(key, _DATASET_LABELS.get(key, key.rpartition("/")[2].replace("_", " ")))
            relation_columns.append(builder.build_macro_column(key, name, [means], [rows]))
        dataset_columns.append(
            builder.build_macro_column(dataset, label, relation_means, [*dataset_rows.values()])
        )
    _, *bucket_totals = np.hsplit(totals, np.cumsum(widths)[:-1])
    bucket_columns = [
        builder.build_bucket_column(bucket, sums, counts)
        for bucket, sums, counts in zip(buckets, bucket_totals[::2], bucket_totals[1::2], strict=True)
    ]
    return LamaColumns(dataset_columns, relation_columns, bucket_columns)


class _LamaColumnBuilder:
    def __init__(self, facts: SharedFacts, metric: RankMetric) -> None:
        self._facts = facts
        self._metric = metric
        self._seeds = [result.seed for result in facts.results]
        self._item_scores = compute_rank_metric(facts.ranks, metric)
        self._is_present = np.asarray(facts.item_indices >= 0)
        self._rows_by_dataset = facts.metadata.groupby("dataset").indices

    def resample_relation(self, key: str, rows: np.ndarray, buckets: Sequence[FactBucket]) -> np.ndarray:
        """Return the resampled sums of the runs' scores, then of each bucket's masked scores and its mask."""
        item_scores = select_rows(self._item_scores, rows)
        blocks = [item_scores]
        for bucket in buckets:
            blocks += [item_scores * bucket.mask[rows], bucket.mask[rows]]
        values = np.hstack(blocks) if buckets else item_scores
        return compute_resampled_sums(values, zlib.crc32(key.encode()), self._assign_clusters(rows))

    def build_macro_column(
        self, key: str, name: str, relation_means: list[np.ndarray], relation_rows: list[np.ndarray]
    ) -> MetricColumn:
        """Return the mean over relations. Each of `relation_means` is [1 + RESAMPLE_COUNT, runs]."""
        spec = self._build_spec(key, name)
        if not relation_rows:
            return MetricColumn(spec)
        rows = np.concatenate(relation_rows)
        clusters = self._assign_clusters(rows)  # only ConceptNet has any, and it is one relation
        estimate = BootstrapEstimate(
            self._seeds,
            np.asfortranarray(sum(relation_means[1:], relation_means[0]) / len(relation_means)),
            select_rows(self._item_scores, rows),
            build_strata(list(map(len, relation_rows))) if clusters is None else [],
            clusters=clusters,
        )
        return self._build_column(spec, estimate, self._is_present[rows[0]], {key: len(rows)})

    def build_bucket_column(self, bucket: FactBucket, sums: np.ndarray, counts: np.ndarray) -> MetricColumn:
        """Return the mean over a bucket's facts, from the resampled sums of its scores and of its mask."""
        is_included = np.asarray(bucket.mask.any(1))
        masks = np.broadcast_to(bucket.mask, self._item_scores.shape)
        estimate = BootstrapEstimate(
            self._seeds,
            np.asfortranarray(sums / np.where(counts > _MIN_RESAMPLED_COUNT, counts, np.nan)),
            np.asfortranarray((self._item_scores * bucket.mask)[is_included]),
            # If the runs' buckets differ, a run's item scores include facts of the others' buckets.
            is_proportion=bool(bucket.mask[is_included].all()),
            clusters=self._assign_clusters(is_included),
        )
        has_score = np.logical_and(self._is_present[is_included].all(0), bucket.mask.any(0))
        fact_counts = {
            key: len(rows) for key, rows in self._rows_by_dataset.items() if is_included[rows].any()
        }
        column = self._build_column(
            self._build_spec(bucket.name, bucket.name), estimate, has_score, fact_counts
        )
        estimates = {
            name: replace(column.estimates[name], item_set={masks[:, index].tobytes() for index in indices})
            for name, indices in self._index_by_group(has_score).items()
        }
        partial_groups = frozenset(estimates) if bucket.is_partial else column.partial_groups
        return replace(column, estimates=estimates, partial_groups=partial_groups)

    def _build_column(
        self,
        spec: ColumnSpec,
        estimate: BootstrapEstimate,
        has_score: np.ndarray,
        fact_counts: Mapping[str, int],
    ) -> MetricColumn:
        """Return the column of the runs in the mask `has_score`. `fact_counts` are by score key."""
        run_indices = self._index_by_group(has_score)
        partial_groups = [
            name
            for name, indices in run_indices.items()
            if any(
                self._facts.is_partial(index, *entry) for index in indices for entry in fact_counts.items()
            )
        ]
        return build_metric_column(spec, estimate, run_indices, partial_groups)

    def _build_spec(self, key: str, name: str) -> ColumnSpec:
        return ColumnSpec(
            probe="lama", protocol=self._facts.protocol, key=key, name=name, measure=self._metric
        )

    def _index_by_group(self, has_score: np.ndarray) -> dict[str, list[int]]:
        runs = zip(self._facts.runs, has_score.tolist(), strict=True)
        return index_by_group(run.group.name if is_scored else None for run, is_scored in runs)

    def _assign_clusters(self, rows: np.ndarray) -> np.ndarray | None:
        return assign_clusters(self._facts.metadata["uuid"].iloc[rows].tolist())
