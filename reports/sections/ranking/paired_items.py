"""The items that the results of one table share, in one order."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
lazy import pandas as pd

from ...columns import index_by_group
from ...results import StoredQaResult, StoredRankingResult
from .item_index import FACT_COLUMNS, ItemIndex
from .selection import RankingRun


def _is_ranked_qa(result: StoredRankingResult) -> bool:
    return isinstance(result, StoredQaResult) and not result.is_generated


class PairedItems:
    """Reads columns of the shared items.

    Attributes:
        result_indices: By group name, the indices of its seeds in `results`.
        partial_groups: The names of the groups whose scores are partial.
    """

    def __init__(self, results_by_run: Mapping[RankingRun, StoredRankingResult], index: ItemIndex) -> None:
        self.results = list(results_by_run.values())
        self.result_indices = index_by_group(run.group_name for run in results_by_run)
        self.is_narrowed = index.is_narrowed(self.results)
        # A masked model's QA result is partial because of its method, which does not affect other runs.
        is_partial = self.is_narrowed or any(
            result.partial for result in self.results if not _is_ranked_qa(result)
        )
        self.partial_groups = {
            run.group_name for run, result in results_by_run.items() if is_partial or result.partial
        }
        self.positions = index.locate_shared_items(self.results)

    @cached_property
    def facts(self) -> pd.DataFrame:
        """The `FACT_COLUMNS` of each item."""
        first = self.results[0]
        return first.read_items(FACT_COLUMNS).take(self.positions[first]).to_pandas()

    @cached_property
    def fact_ids(self) -> np.ndarray:
        """[items]: equal for the templates of one fact."""
        return self.facts.groupby(FACT_COLUMNS, sort=False).ngroup().to_numpy()

    def read_values(self, result: StoredRankingResult, column: str) -> np.ndarray:
        """Return a numeric column as floats [items], with NaN for null."""
        values = result.read_items([column])[column].to_numpy()
        return values[self.positions[result]].astype(float)

    def read_metrics(
        self, metrics: list[str], results: list[StoredRankingResult] | None = None
    ) -> np.ndarray:
        """Return [items, results * metrics]: each result's `metrics` in turn. The default is all results."""
        columns = [
            column.to_numpy()[self.positions[result]]
            for result in results or self.results
            for column in result.read_items(metrics, are_metrics=True).columns
        ]
        return np.stack(columns, dtype=float, casting="unsafe").T

    def average_templates(self, item_values: np.ndarray) -> pd.DataFrame:
        """Return each fact's mean of `item_values` [items, columns], indexed by (relation, row)."""
        keys = [self.facts[name] for name in FACT_COLUMNS]
        return pd.DataFrame(item_values).groupby(keys, sort=False).mean()
