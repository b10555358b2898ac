"""The numbers behind every table: one score for each run group and column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .columns import SCORE_DIGITS, MetricColumn
from .run_groups import GroupPair
from .statistics import adjust_p_values, compute_difference

SIGNIFICANCE_LEVEL = 0.05
MEASURED_SOURCE, PUBLISHED_SOURCE = "measured", "published"
# The rows of these tables repeat a score, with its difference from another group than the baseline.
CONTROLS_TABLE, PAIRS_TABLE = "controls", "pairs"
DIFFERENCE_TABLES = (CONTROLS_TABLE, PAIRS_TABLE)


@dataclass(frozen=True, kw_only=True)
class Score:
    """A row of `Report.scores`. The fields are the columns of the CSV."""

    table: str
    probe: str
    protocol: str | None
    key: str
    name: str
    measure: str
    run: str
    source: str = MEASURED_SOURCE
    value: float
    n: int | None = None
    partial: bool = False
    best: bool = False
    seeds: int | None = None
    sd: float | None = None
    against: str | None = None
    difference: float | None = None
    low: float | None = None  # `low` and `high` are the confidence interval of `difference`
    high: float | None = None
    p: float | None = None
    p_holm: float | None = None
    covers: str | None = None
    value_low: float | None = None  # `value_low` and `value_high` are the confidence interval of `value`
    value_high: float | None = None
    title: str | None = None

    @property
    def is_significant(self) -> bool:
        p_value = self.p if self.p_holm is None else self.p_holm
        return p_value is not None and p_value < SIGNIFICANCE_LEVEL

    def belongs_to(self, column: MetricColumn) -> bool:
        spec = column.spec
        return (self.probe, self.key, self.measure) == (spec.probe, spec.key, spec.measure)


def compute_scores(table: str, columns: Sequence[MetricColumn], baseline_name: str) -> list[Score]:
    """Return each group's score in each column, with its difference from the baseline group."""
    return [
        _compute_score(table, column, name, baseline_name) for column in columns for name in column.estimates
    ]


def compute_pair_scores(
    table: str, columns: Sequence[MetricColumn], pairs: Sequence[GroupPair]
) -> list[Score]:
    """Return a score for each pair in each column that has both of its groups."""
    return [
        _compute_score(table, column, pair.name, pair.baseline_name)
        for column in columns
        for pair in pairs
        if set(pair) <= column.estimates.keys()
    ]


def apply_holm_correction(scores: Sequence[Score]) -> list[Score]:
    """Return `scores` with `p_holm`, corrected over all of their tests."""
    adjusted = iter(adjust_p_values([score.p for score in scores if score.p is not None]))
    return [score if score.p is None else replace(score, p_holm=next(adjusted)) for score in scores]


def _compute_score(table: str, column: MetricColumn, name: str, baseline_name: str) -> Score:
    estimate, baseline = column.estimates[name], column.estimates.get(baseline_name)
    comparison: dict[str, Any] = {}
    if name != baseline_name and baseline and baseline.item_set == estimate.item_set:
        difference, margin, p_value, covers = compute_difference(estimate, baseline)
        comparison = {"against": baseline_name, "difference": difference, "p": p_value, "covers": covers}
        if margin is not None:
            comparison |= {"low": difference - margin, "high": difference + margin}
    value_low, value_high = estimate.compute_interval()
    return Score(
        table=table,
        **vars(column.spec),
        run=name,
        value=estimate.value,
        n=column.item_count,
        partial=name in column.partial_groups,
        best=round(estimate.value, SCORE_DIGITS) == column.best_value,
        seeds=len(estimate.seeds),
        sd=estimate.seed_standard_deviation,
        value_low=value_low,
        value_high=value_high,
        **comparison,
    )
