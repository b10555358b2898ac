"""Which of the runs' LAMA results are compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ....core.identity import have_same_sampling, select_conditions
from ....core.io.hashing import hash_json
from ....core.markdown import escape_markdown, format_code
from ...rerun_commands import build_lama_command
from ...results import StoredLamaResult, StoredRun
from ...run_groups import RunGroup, RunGroups
from ...selection import OverlapSelection, SortKey, select_by_item_overlap

# The labels of settings in messages, in their order there.
_CONDITION_LABELS = {
    "relations": "relations",
    "limit": "limit",
    "sampling": "rule for --limit",
    "data_sha256": "data",
    "conceptnet": "rule for ConceptNet",
    "templates": "templates",
    "candidates": "candidates",
}


@dataclass(frozen=True, eq=False)
class RunCandidates:
    """One run of a group, with its results under one protocol."""

    group: RunGroup
    run: StoredRun
    results: list[StoredLamaResult]
    # Whether it limits the compared facts. Other seeds and controls are shown only if they have those facts.
    constrains_selection: bool


def collect_candidates(groups: RunGroups, protocol: str) -> list[RunCandidates]:
    """Return the runs that have results under `protocol`, in row order."""
    candidates: list[RunCandidates] = []
    for group in groups:
        for run in group.runs:
            results = [
                result
                for result in run.get_results(StoredLamaResult)
                if result.task == protocol and result.is_tilted == group.is_tilted
            ]
            if results:
                constrains = not candidates or (group.is_requested and candidates[-1].group is not group)
                candidates.append(RunCandidates(group, run, results, constrains))
    return candidates


class _LamaOverlapPolicy:
    """Prefers real data to the sample, then the most shared rows, the standard setup and equal conditions."""

    def __init__(self, candidates: Sequence[RunCandidates]) -> None:
        self._constraining = [run for run in candidates if run.constrains_selection]

    def is_comparable(self, result: StoredLamaResult, anchor: StoredLamaResult) -> bool:
        has_same_candidates = result.settings["candidates"] == anchor.settings["candidates"]
        return has_same_candidates and have_same_sampling([result.settings, anchor.settings])

    def get_similarity(self, result: StoredLamaResult, anchor: StoredLamaResult) -> SortKey:
        return (
            _is_sample(result) == _is_sample(anchor),
            _count_shared_rows([result, anchor]),
            not list_differences([result, anchor]),
            _get_preference(result),
        )

    def evaluate_matches(
        self, anchor: StoredLamaResult, matches: dict[RunCandidates, StoredLamaResult]
    ) -> OverlapSelection[RunCandidates, StoredLamaResult] | None:
        if any(run not in matches for run in self._constraining):
            return None
        results = [matches[run] for run in self._constraining]
        if not have_same_sampling(result.settings for result in results):
            return None
        row_count = _count_shared_rows(results)
        preference = (
            row_count > 0,
            not _is_sample(anchor),
            row_count,
            _get_standard_setup_flags(anchor),
            not list_differences(results),
            _get_preference(anchor),
        )
        return OverlapSelection(anchor, matches, preference)


def select_results(candidates: Sequence[RunCandidates]) -> dict[RunCandidates, StoredLamaResult]:
    """Return a result for each run that has a comparable one. It is empty if a constraining run has none."""
    results = [result for run in candidates if run.constrains_selection for result in run.results]
    # Anchors with the same conditions lead to the same selection, so only the preferred one is tried.
    anchors = {
        hash_json([get_conditions(result), _is_sample(result), _get_standard_setup_flags(result)]): result
        for result in sorted(results, key=_get_preference)
    }
    results_by_run = {run: run.results for run in candidates}
    selection = select_by_item_overlap(results_by_run, anchors.values(), _LamaOverlapPolicy(candidates))
    return selection.results if selection else {}


def get_conditions(result: StoredLamaResult) -> dict[str, Any]:
    """Return the settings that fully comparable results share, under their labels."""
    ignored = ["protocol", "tilt"]  # a tilted result has a separate row
    if result.settings["protocol"] == "paper":  # it skips facts by each model's own token counts
        ignored.append("facts")
    conditions = dict.fromkeys(_CONDITION_LABELS) | select_conditions(result.settings, *ignored)
    return {_CONDITION_LABELS.get(key, key): value for key, value in conditions.items()}


def list_differences(results: Sequence[StoredLamaResult]) -> list[str]:
    """Return the labels of the conditions that differ, without those that follow from another difference."""
    first, *others = map(get_conditions, results)
    labels = [label for label in first if any(other.get(label) != first[label] for other in others)]
    implied = {"facts"}
    if "limit" in labels:
        implied.add("rule for --limit")
    if "data" in labels:
        implied.add("rule for ConceptNet")
    if "relations" in labels:
        implied |= {"rule for ConceptNet", "data", "templates"}
    return [label for label in labels if label not in implied] or labels


def count_benchmark_rows(result: StoredLamaResult) -> int:
    """Return the number of rows that were read. Those of the bundled sample do not count."""
    return 0 if _is_sample(result) else sum(result.row_counts.values())


def _is_sample(result: StoredLamaResult) -> bool:
    return result.provenance["data"] == "sample"


def _count_shared_rows(results: Sequence[StoredLamaResult]) -> int:
    all_counts = [result.row_counts for result in results]
    return sum(min(counts.get(key, 0) for counts in all_counts) for key in all_counts[0])


def _get_preference(result: StoredLamaResult) -> SortKey:
    """Return the sort key: the most rows, the standard setup, the most scored facts, the newest."""
    return (
        count_benchmark_rows(result),
        _get_standard_setup_flags(result),
        -len(result.partial),
        result.settings["facts"]["n"],
        result.created,
    )


def _get_standard_setup_flags(result: StoredLamaResult) -> tuple[bool, bool, bool]:
    """Return whether the templates, the word list and the rule for ConceptNet are the standard ones."""
    may_be_doubled = "ConceptNet" in result.settings["relations"] and "conceptnet" not in result.settings
    provenance = result.provenance
    return not provenance["changed_templates"], provenance["vocab"] == "official", not may_be_doubled


class ResultMismatch(NamedTuple):
    problem: str
    commands: list[str]  # the commands that produce comparable results

    def format_text(self) -> str:
        return f"{self.problem} {' && '.join(self.commands)}"

    def format_markdown(self) -> str:
        return f"{escape_markdown(self.problem)} {' and '.join(map(format_code, self.commands))}"


def describe_mismatch(candidates: Sequence[RunCandidates], runs_directory: Path) -> ResultMismatch:
    """Return how the runs' preferred results differ."""
    results = [max(run.results, key=_get_preference) for run in candidates]
    labels = ", ".join(dict.fromkeys(result.label for result in results))
    problem = (
        f"The fullest {results[0].task}-protocol results of {labels} differ in their "
        f"{' and '.join(list_differences(results)) or 'facts'}. To compare them, probe them together:"
    )
    reference = max(results, key=_get_preference)
    tilted = [result for result in results if result.is_tilted]
    commands = []
    if len(tilted) < len(results):
        commands.append(build_lama_command(reference, results, runs_directory))
    if tilted:
        tilt = tilted[0].provenance["tilt"] or "RELEVANCE"
        commands.append(build_lama_command(reference, tilted, runs_directory, tilt))
    return ResultMismatch(problem, commands)
