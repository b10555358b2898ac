"""`--by COLUMN`: each table's first metric by the values of an item column. PopQA gets its popularity."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa

from ....core.calibration import assign_quantile_bins
from ....core.errors import InputError, suggest_names
from ....core.intervals import mean_of_means
from ....core.markdown import escape_markdown, format_code
from ....core.records import read_item_schema, read_items
from ...bootstrap import compute_resampled_sums
from ...buckets import ItemBucket, build_buckets, is_numeric
from ...columns import ColumnSpec, MetricColumn, build_metric_column
from ...document import DocumentSection
from ...results import StoredRankingResult
from ...statistics import BootstrapEstimate
from ..base import ReportContext
from ..score_sections import build_run_column_section
from .comparison import RankingComparison, compare_ranking_results
from .paired_items import PairedItems
from .section import RankingSection, is_comparison_requested

POPULARITY_COLUMN = "s_pop"  # PopQA's monthly Wikipedia page views of the subject
POPULARITY_BIN_COUNT = 10
_MAX_LISTED_COLUMNS = 40


@dataclass(frozen=True, kw_only=True)
class PopularityPoint:
    """One group's score in one quantile bin of popularity, with its 95% confidence interval."""

    run: str
    popularity: float  # the bin's median
    value: float
    low: float
    high: float


class BreakdownSection(RankingSection):
    def is_requested(self, context: ReportContext) -> bool:
        """Return True whenever `--by` is given, so that it is never ignored."""
        return bool(context.config.breakdown_columns) or super().is_requested(context)

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        comparisons = [
            comparison
            for comparison in context.compute_once(compare_ranking_results)
            if is_comparison_requested(context, comparison)
        ]
        requested_columns = context.config.breakdown_columns
        _check_columns(requested_columns, comparisons)
        for comparison in comparisons:
            default_columns = [POPULARITY_COLUMN] if comparison.name.startswith("popqa") else []
            for number, column in enumerate(dict.fromkeys([*requested_columns, *default_columns])):
                if section := _build_section(context, comparison, column, number):
                    yield section


def _check_columns(columns: list[str], comparisons: list[RankingComparison]) -> None:
    """Raise `InputError` unless each of `columns` is in some result."""
    if not columns:
        return
    results = [result for comparison in comparisons for result in comparison.items.results]
    if not results:
        raise InputError("--by needs a result of probe qa, facts, bear or pararel in the requested tables.")
    schemas = [read_item_schema(result.items_path) for result in results]
    names = [name for result in results for name in result.provenance.get("input_columns", [])]
    names += [field.name for schema in schemas for field in schema if not pa.types.is_nested(field.type)]
    names = list(dict.fromkeys(names))
    for column in columns:
        if column in names:
            continue
        if any(column in schema.names for schema in schemas):
            raise InputError(f"--by {column!r} is a column of lists. Choose one of text or numbers.")
        listing = ", ".join(name[:40] for name in names[:_MAX_LISTED_COLUMNS])
        hint = suggest_names(column, names) or f" The columns: {listing}."
        raise InputError(f"--by {column!r} is not a column of these runs' items.{hint}")


def _read_column(items: PairedItems, result: StoredRankingResult, column: str) -> pd.Series | None:
    """Return the shared items' values, or None if `result` has no such column of scalars."""
    schema = read_item_schema(result.items_path)
    if column not in schema.names or pa.types.is_nested(schema.field(column).type):
        return None
    return read_items(result.items_path, [column]).take(items.positions[result])[column].to_pandas()


def _build_section(
    context: ReportContext, comparison: RankingComparison, column: str, number: int
) -> DocumentSection | None:
    items = comparison.items
    # The user's column has a prefix if the probe has one of the same name.
    input_names = {name for result in items.results for name in result.provenance.get("input_columns", [])}
    stored_name = (
        f"input_{column}" if f"input_{column}" in input_names and column not in input_names else column
    )
    candidates = ((result, _read_column(items, result, stored_name)) for result in items.results)
    sources = ((result, values) for result, values in candidates if values is not None)
    if (first_source := next(sources, None)) is None:
        return None
    source, values = first_source
    noun = source.item_noun
    notes = [f"Each score is the mean over the row's {noun}."]
    if not all(values.equals(other_values) for _, other_values in sources):
        notes.append(
            f"**{format_code(column)} differs between the runs, and the rows use that of "
            f"{escape_markdown(source.label)},** which can bias the differences."
        )
    item_scores = items.read_metrics(comparison.metrics[:1])
    # The table of relations is named "NAME by relation".
    table = f"{comparison.name} by {'column ' * (column == 'relation')}{column}"
    section = build_run_column_section(
        context,
        table,
        f"{comparison.title}, by {column} ({comparison.primary_metric_label})",
        [_build_column(comparison, bucket, item_scores) for bucket in build_buckets(values)],
        notes,
        text_headers=[column],
        count_header=noun.capitalize(),
        use_holm_correction=True,
    )
    is_popularity = column == POPULARITY_COLUMN and is_numeric(values)
    return replace(
        section,
        name=f"by-{comparison.name}-{_build_file_name(column, number)}",
        has_bucket_plot=True,
        data_rows=list(_compute_popularity_curves(items, values, item_scores)) if is_popularity else [],
    )


def _build_file_name(column: str, number: int) -> str:
    """Return `column` if it is safe in a file name and an HTML anchor, or else its `number`."""
    return column if re.fullmatch(r"[A-Za-z]\w{0,59}", column, re.ASCII) else str(number + 1)


def _average_by_fact(items: PairedItems, item_scores: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return [facts, results] for the items at `indices`, since a fact's templates are not independent."""
    return pd.DataFrame(item_scores[indices]).groupby(items.fact_ids[indices]).mean().to_numpy()


def _build_column(comparison: RankingComparison, bucket: ItemBucket, item_scores: np.ndarray) -> MetricColumn:
    items, metric = comparison.items, comparison.metrics[0]
    scores = np.asfortranarray(_average_by_fact(items, item_scores, bucket.indices))
    draws = compute_resampled_sums(scores, zlib.crc32(bucket.key.encode())) / len(scores)
    is_proportion = all(
        estimate.is_proportion for estimate in comparison.dataset_columns[0].estimates.values()
    )
    seeds = [result.seed for result in items.results]
    estimate = BootstrapEstimate(seeds, np.asfortranarray(draws), scores, is_proportion=is_proportion)
    spec = ColumnSpec(
        probe=comparison.probe, key=bucket.key, name=bucket.label, measure=metric, title=comparison.title
    )
    return build_metric_column(spec, estimate, items.result_indices, items.partial_groups)


def _compute_popularity_curves(
    items: PairedItems, values: pd.Series, item_scores: np.ndarray
) -> Iterator[PopularityPoint]:
    popularities = values.to_numpy(float).clip(1)  # the axis is logarithmic
    known_indices = np.flatnonzero(np.isfinite(popularities))
    bin_indices = assign_quantile_bins(popularities[known_indices], POPULARITY_BIN_COUNT)
    for bin_index in np.unique(bin_indices):
        indices = known_indices[bin_indices == bin_index]
        scores, median = (
            _average_by_fact(items, item_scores, indices),
            float(np.median(popularities[indices])),
        )
        for name, columns in items.result_indices.items():
            value, (low, high) = mean_of_means([scores[:, columns].mean(1)])
            yield PopularityPoint(run=name, popularity=median, value=value, low=low, high=high)
