"""The evaluation of a probe whose items have a column for each metric.

Ranking benchmarks and LAMA's variants use it. Reports build a table from any such result's provenance.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ...core.errors import InputError
from ...core.result_schemas import BackendProvenance, MeanOver, RankingProvenance
from ..base import Evaluation
from ..context import EvaluationContext
from ..input_columns import join_input_columns
from ..shards import Shard
from .aggregation import FACT_COLUMNS, aggregate_metrics

# In the resume key only. Increment it when a shard's columns change.
_SHARD_FORMAT = {"shard_format": 2}


@dataclass(frozen=True, kw_only=True)
class TaskMetadata:
    """The part of a result that does not depend on the model."""

    task: str
    title: str
    metric_labels: dict[str, str]  # by column of the items; the first is the headline metric
    report_metrics: list[str]  # those that `report compare` shows
    mean_over: MeanOver  # in a dataset's score
    relation_hashes: dict[str, str]  # of the facts and options, by score key
    skip_counts: Mapping[str, Counter[str]]  # by score key and reason
    partial: list[str]
    data_origin: str
    input_hashes: dict[str, str]
    rerun_command: list[str]  # the arguments of `probe`, without the models
    settings: dict[str, Any] = field(default_factory=dict)
    input_columns: pd.DataFrame | None = None  # for the items to keep, indexed by `row`


def evaluate_shards(
    metadata: TaskMetadata,
    shards: Sequence[Shard],
    context: EvaluationContext,
    *,
    precision: str,
    backend: BackendProvenance,
    scoring: str,
    partial: Sequence[str] = (),
) -> Evaluation:
    """Run `shards`, and aggregate their items.

    Each shard returns a row for each fact and template, with the columns `dataset`, `relation`, `row`,
    `template`, one for each metric, and `skipped`, which is null or the reason to exclude the fact.
    The columns `confidence` and `agreement` add calibration to the scores.
    """
    settings = metadata.settings | {
        "relations": metadata.relation_hashes,
        "scoring": scoring,
        **context.handle.describe_setup(precision),
    }
    shard_items = context.run_shards(metadata.task, settings | _SHARD_FORMAT, shards)
    all_items = pd.concat(shard_items, ignore_index=True)
    items, model_skip_counts = _drop_skipped_facts(all_items)
    total_skip_counts = sum(model_skip_counts.values(), Counter())
    if items.empty:
        raise InputError(f"{context.handle.name} can be asked no fact: {'; '.join(total_skip_counts)}.")
    skip_counts = {
        key: metadata.skip_counts.get(key, Counter()) + model_skip_counts.get(key, Counter())
        for key in metadata.relation_hashes
    }
    skip_reasons = [f"{count:,} facts skipped ({reason})" for reason, count in total_skip_counts.items()]
    provenance: RankingProvenance = {
        **backend,
        "probed_together": context.model_labels,
        "title": metadata.title,
        "data": metadata.data_origin,
        "inputs": metadata.input_hashes,
        "command": metadata.rerun_command,
        "compared": metadata.report_metrics,
        "mean_over": metadata.mean_over,
        "measures": metadata.metric_labels,
    }
    if "agreement" in items and items["agreement"].isna().all():
        items = items.drop(columns="agreement")
    scores = aggregate_metrics(items, list(metadata.metric_labels), metadata.mean_over, skip_counts)
    if metadata.input_columns is not None:
        column_count = len(items.columns)
        items = join_input_columns(items, metadata.input_columns.loc[items["row"]])
        provenance["input_columns"] = list(items.columns[column_count:])
    return Evaluation(
        task=metadata.task,
        settings=settings,
        scores=scores,
        items=items,
        partial=[*metadata.partial, *partial, *skip_reasons],
        provenance=provenance,
    )


def _drop_skipped_facts(items: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Counter[str]]]:
    """Drop each fact that is skipped under any template, and count those by relation and reason."""
    reasons = items.groupby(FACT_COLUMNS)["skipped"].transform("first")
    skipped_facts = items.assign(skipped=reasons)[reasons.notna()].drop_duplicates(FACT_COLUMNS)
    skip_counts: dict[str, Counter[str]] = {}
    for key, reason in zip(skipped_facts["relation"], skipped_facts["skipped"], strict=True):
        skip_counts.setdefault(key, Counter())[reason] += 1
    return items[reasons.isna()].drop(columns="skipped").reset_index(drop=True), skip_counts
