"""The facts that LAMA results share, and each run's rank for each."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pyarrow import compute

from ....core.io.hashing import hash_json
from ....core.system import count_usable_cores
from ...columns import align_items
from ...results import StoredLamaResult
from .selection import RunCandidates, get_conditions, list_differences

_METADATA_COLUMNS = ["dataset", "relation", "row", "subject", "object", "prompt"]
_CONCEPTNET = "ConceptNet"
_MAX_NATURAL_DUPLICATE_FRACTION = 0.05  # under 1% of the official facts have the text of another


@dataclass(frozen=True, kw_only=True)
class SharedFacts:
    """Within a dataset, a run has all of these facts or none. The matrices are column-major."""

    runs: list[RunCandidates]
    results: list[StoredLamaResult]  # one for each run
    metadata: pd.DataFrame  # a row for each fact: _METADATA_COLUMNS, `uuid`, and comma-separated `answers`
    item_indices: np.ndarray  # [facts, runs]: the fact's index in the result's items, or -1
    ranks: np.ndarray  # [facts, runs]: NaN for a miss
    incomplete_runs: list[RunCandidates]  # runs that are excluded from a dataset because they lack facts
    is_doubled: list[bool]  # by run: whether its result scored each ConceptNet fact twice

    @property
    def protocol(self) -> str:
        return self.results[0].task

    @cached_property
    def constraining_indices(self) -> list[int]:
        return [index for index, run in enumerate(self.runs) if run.constrains_selection]

    @cached_property
    def constraining_results(self) -> list[StoredLamaResult]:
        return [self.results[index] for index in self.constraining_indices]

    @cached_property
    def differences(self) -> list[str]:
        """The conditions in which the constraining results differ."""
        return list_differences(self.constraining_results)

    def is_partial(self, run_index: int, score_key: str, fact_count: int) -> bool:
        """Return whether a run's score on `fact_count` shared facts is not that of the full benchmark."""
        result = self.results[run_index]
        if (entry := result.scores.get(score_key)) is None:
            raise result.build_corrupt_error(f"scores.{score_key}: missing")
        if entry["partial"] or (score_key == _CONCEPTNET and self.is_doubled[run_index]):
            return True
        return fact_count < entry["n"] and bool(
            self.differences or list_differences([self.constraining_results[0], result])
        )


def select_rows(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `matrix[rows]` in column-major order, since statistics are computed one run at a time."""
    return matrix.T.take(rows, axis=1).T


def align_facts(selection: Mapping[RunCandidates, StoredLamaResult]) -> SharedFacts:
    """Return, for each dataset, the facts of all constraining runs that have the dataset."""
    runs, results = list(selection), list(selection.values())
    # Results with the same signature have the same items, which are read once.
    signatures = [hash_json([get_conditions(result), result.settings["facts"]]) for result in results]
    representatives = dict(zip(signatures, results, strict=True))
    tables = {signature: _read_metadata(result) for signature, result in representatives.items()}
    if len(tables) > 1:
        tables = {
            key: table.set_axis(_hash_facts(table, representatives[key])) for key, table in tables.items()
        }
    positions = align_items({signature: table.index for signature, table in tables.items()})
    item_indices = np.stack([positions[signature] for signature in signatures], dtype=np.int32).T
    metadata = pd.concat(tables.values())
    metadata = metadata[~metadata.index.duplicated()]

    is_shared, is_incomplete = _restrict_to_shared_facts(item_indices, metadata, runs, results)
    item_indices = select_rows(item_indices, np.flatnonzero(is_shared))
    ranks = np.empty_like(item_indices, float)

    def read_ranks(run_index: int) -> None:
        result, signature = results[run_index], signatures[run_index]
        item_ranks = result.read_items(["rank"])["rank"].to_numpy()
        if len(item_ranks) != len(tables[signature]):
            raise result.build_corrupt_error(f"its rows are not those of {representatives[signature].path}")
        ranks[:, run_index] = np.append(item_ranks, np.nan)[item_indices[:, run_index]]

    with ThreadPoolExecutor(count_usable_cores()) as executor:  # Parquet is decoded without the GIL
        list(executor.map(read_ranks, range(len(results))))
    has_duplicates = {signature: _has_duplicate_facts(table) for signature, table in tables.items()}
    return SharedFacts(
        runs=runs,
        results=results,
        metadata=metadata[is_shared].reset_index(drop=True),
        item_indices=item_indices,
        ranks=ranks,
        incomplete_runs=[runs[index] for index in np.flatnonzero(is_incomplete)],
        is_doubled=[results[0].task == "lama" and has_duplicates[signature] for signature in signatures],
    )


def _restrict_to_shared_facts(
    item_indices: np.ndarray,
    metadata: pd.DataFrame,
    runs: Sequence[RunCandidates],
    results: Sequence[StoredLamaResult],
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the shared facts and of the incomplete runs.

    Where a run lacks a shared fact, its `item_indices` of that dataset are set to -1 in place.
    """
    constrains = np.array([run.constrains_selection for run in runs])
    has_uuids = np.array(["conceptnet" in result.settings for result in results])
    is_shared, is_incomplete = np.zeros(len(metadata), bool), np.zeros(len(runs), bool)
    for dataset, rows in metadata.groupby("dataset").indices.items():
        is_present = select_rows(item_indices, rows) >= 0
        constrains_dataset = constrains & is_present.any(0)
        if dataset == _CONCEPTNET and (constrains_dataset & has_uuids).any():  # doubled results are excluded
            is_incomplete |= constrains_dataset & ~has_uuids
            constrains_dataset &= has_uuids
        is_shared[rows] = is_present[:, constrains_dataset].all(1) & constrains_dataset.any()
        lacks_facts = (~is_present & is_shared[rows, None]).any(0)
        item_indices[np.ix_(rows, lacks_facts)] = -1
        is_incomplete |= lacks_facts & ~constrains
    return is_shared, is_incomplete


def _read_metadata(result: StoredLamaResult) -> pd.DataFrame:
    has_uuids = "conceptnet" in result.settings
    items = result.read_items([*_METADATA_COLUMNS, "answers", *(["uuid"] if has_uuids else [])])
    if len(items):  # an empty column has no element type
        items = items.set_column(
            len(_METADATA_COLUMNS), "answers", compute.binary_join(items["answers"], ",")
        )
    metadata = items.to_pandas()
    if not has_uuids:  # copies of a fact are recognized by their text
        texts = metadata["subject"] + "\n" + metadata["prompt"] + "\n" + metadata["object"].str.lower()
        metadata["uuid"] = texts.where(metadata["dataset"] == _CONCEPTNET, "")
    return metadata


def _has_duplicate_facts(metadata: pd.DataFrame) -> bool:
    uuids = metadata.loc[metadata["uuid"] != "", "uuid"]
    return bool(uuids.duplicated().sum() > _MAX_NATURAL_DUPLICATE_FRACTION * len(uuids))


def _hash_facts(metadata: pd.DataFrame, result: StoredLamaResult) -> pd.Index:
    """Return unique ids that are equal for the same prompt and answer, at whatever row of a file."""
    template_hashes = {key: hash_json(template) for key, template in result.settings["templates"].items()}
    templates = [template_hashes.get(key, "") for key in metadata["relation"]]
    hashes = pd.util.hash_pandas_object(metadata.drop(columns="row").assign(template=templates), index=False)
    return pd.Index(hashes + hashes.groupby(hashes).cumcount().astype(np.uint64))
