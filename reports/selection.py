"""The two algorithms that select comparable results: equal conditions, and the largest overlap of items.

Each section supplies its own sort keys. None of them may depend on a score.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..core.io.hashing import hash_json
from .results import ResultSeed, StoredResult
from .run_groups import RunGroups

type SortKey = Any  # the maximum is preferred
type SeedResults[ResultT] = list[ResultT]  # results with equal conditions, in the order of their seeds
type ConditionGroups[ResultT] = dict[str, SeedResults[ResultT]]  # by a hash of the conditions


def group_by_conditions[ResultT: StoredResult](
    results: Iterable[ResultT],
    get_conditions: Callable[[ResultT], Mapping[str, Any]],
    get_priority: Callable[[ResultT], SortKey],
    are_poolable: Callable[[ResultT, ResultT], bool] = lambda _first, _other: True,
) -> ConditionGroups[ResultT]:
    """Return, for each set of conditions, each seed's result with the highest priority.

    A result is left out unless it is poolable with the highest-priority result that has its conditions.
    """
    groups: dict[str, dict[ResultSeed, ResultT]] = {}
    for result in sorted(results, key=get_priority, reverse=True):
        by_seed = groups.setdefault(hash_json(get_conditions(result)), {})
        if are_poolable(next(iter(by_seed.values()), result), result):
            by_seed.setdefault(result.seed, result)
    return {key: [by_seed[seed] for seed in sorted(by_seed)] for key, by_seed in groups.items()}


def select_by_equal_conditions[ResultT](
    candidates: Mapping[str, ConditionGroups[ResultT]],
    get_preference: Callable[[SeedResults[ResultT]], SortKey],
    groups: RunGroups,
) -> dict[str, SeedResults[ResultT]]:
    """Return each group's results under the preferred conditions that all requested groups have.

    `candidates` are by group name. A control is included if it has those conditions. The selection is empty
    if the requested groups have no conditions in common.
    """
    constraining = [candidates[group.name] for group in groups.requested if group.name in candidates]
    constraining = constraining or list(candidates.values())
    common_keys = set.intersection(*map(set, constraining)) if constraining else set()
    if not common_keys:
        return {}
    best_key = max(
        sorted(common_keys), key=lambda key: max(get_preference(by_key[key]) for by_key in constraining)
    )
    return {name: by_key[best_key] for name, by_key in candidates.items() if best_key in by_key}


class OverlapSelection[RunKey, ResultT](NamedTuple):
    anchor: ResultT  # the result that the others were matched to
    results: dict[RunKey, ResultT]
    preference: SortKey


class OverlapPolicy[RunKey, ResultT](Protocol):
    """A section's rules for `select_by_item_overlap`."""

    def is_comparable(self, result: ResultT, anchor: ResultT) -> bool: ...

    def get_similarity(self, result: ResultT, anchor: ResultT) -> SortKey: ...

    def evaluate_matches(
        self, anchor: ResultT, matches: dict[RunKey, ResultT]
    ) -> OverlapSelection[RunKey, ResultT] | None:
        """Return the matches that can be shown together, or None to reject `anchor`."""


def select_by_item_overlap[RunKey, ResultT](
    candidates: Mapping[RunKey, Sequence[ResultT]],
    anchors: Iterable[ResultT],
    policy: OverlapPolicy[RunKey, ResultT],
) -> OverlapSelection[RunKey, ResultT] | None:
    """Match each run's most similar result to each anchor, and return the preferred set of matches."""
    selections = []
    for anchor in anchors:
        matches = {}
        for run_key, results in candidates.items():
            if comparable := [result for result in results if policy.is_comparable(result, anchor)]:
                matches[run_key] = max(comparable, key=lambda result: policy.get_similarity(result, anchor))
        if selection := policy.evaluate_matches(anchor, matches):
            selections.append(selection)
    return max(selections, key=lambda selection: selection.preference, default=None)
