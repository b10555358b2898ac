"""Which items the ranking results share."""

from collections.abc import Collection
from functools import reduce

import numpy as np
lazy import pandas as pd

from ....core.identity import have_same_sampling, select_conditions
from ....core.io.hashing import hash_arrays, hash_json
from ....core.result_schemas import has_context
from ...columns import align_items
from ...results import StoredQaResult, StoredRankingResult

FACT_COLUMNS = ["relation", "row"]


class ItemIndex:
    """The item ids of results. Results with equal items share one copy, so the cost per run is constant."""

    def __init__(self) -> None:
        self._signatures: dict[StoredRankingResult, str] = {}
        self._item_ids: dict[str, pd.Index] = {}
        self._shared_counts: dict[frozenset[str], int] = {}

    def get_signature(self, result: StoredRankingResult) -> str:
        """Return a key that is equal for results with the same items in the same order."""
        if result not in self._signatures:
            rows = result.read_items(["row"])["row"].to_numpy()  # each model may skip different rows
            counts = {key: entry["n"] for key, entry in result.scores.items()}
            signature = hash_json([select_conditions(result.settings, "scoring"), counts, hash_arrays(rows)])
            self._signatures[result] = signature
            if signature not in self._item_ids:
                self._item_ids[signature] = _hash_items(result)
        return self._signatures[result]

    def count_items(self, result: StoredRankingResult) -> int:
        return self.count_shared([result])

    def count_shared(self, results: Collection[StoredRankingResult]) -> int:
        """Return the number of items that all of `results` have, or 0 if their samples are not comparable."""
        signatures = frozenset(map(self.get_signature, results))
        if signatures not in self._shared_counts:
            shared_ids = reduce(pd.Index.intersection, (self._item_ids[key] for key in signatures))
            is_comparable = have_same_sampling(result.settings for result in results)
            self._shared_counts[signatures] = shared_ids.nunique() if is_comparable else 0
        return self._shared_counts[signatures]

    def is_narrowed(self, results: Collection[StoredRankingResult]) -> bool:
        """Return whether any of `results` has items that another lacks."""
        return self.count_shared(results) < max(map(self.count_items, results))

    def locate_shared_items(
        self, results: Collection[StoredRankingResult]
    ) -> dict[StoredRankingResult, np.ndarray]:
        """Return each result's positions of the items that all of `results` have, in one order."""
        signatures = map(self.get_signature, results)
        positions = align_items({signature: self._item_ids[signature] for signature in signatures})
        is_shared = np.logical_and.reduce([indices >= 0 for indices in positions.values()])
        positions = {signature: indices[is_shared] for signature, indices in positions.items()}
        return {result: positions[self.get_signature(result)] for result in results}


def _hash_items(result: StoredRankingResult) -> pd.Index:
    """Return a hash for each item, which is equal for items that can be paired."""
    items = _identify_questions(result) if isinstance(result, StoredQaResult) else _identify_facts(result)
    return pd.Index(pd.util.hash_pandas_object(items, index=False))


def _identify_facts(result: StoredRankingResult) -> pd.DataFrame:
    """Return each statement, with its options, its examples and whether a chat template surrounds it."""
    columns = [*FACT_COLUMNS, "statement" if has_context(result.settings) else "prompt"]
    if "contrast_p@1" in result.provenance["measures"]:
        columns.append("contrast_prompt")
    items = result.read_items(columns).to_pandas()
    relation_hashes = items["relation"].map(result.settings["relations"]).astype(str)
    return items.assign(relation_hash=relation_hashes, is_chat="chat_template" in result.settings)


def _identify_questions(result: StoredQaResult) -> pd.DataFrame:
    """Return each question with its answers. The table's notes state differences in the method."""
    items = result.read_items([*FACT_COLUMNS, "question", "answers"]).to_pandas()
    return items.assign(answers=items["answers"].str.join("\0"), task=result.task)
