"""Which ranking results share a table, and how the tables of one title are labeled."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...descriptions import shorten_path
from ...results import StoredQaResult, StoredRankingResult
from ...selection import OverlapSelection, SortKey, select_by_item_overlap
from .item_index import ItemIndex

# These options select a subset of an experiment's items. Any other option defines another experiment.
_SUBSET_FLAGS = ("--limit", "--relations", "--template-index")

_FLAG_PATTERN = re.compile(r"--[a-z-]*")


class RankingRun(NamedTuple):
    group_name: str
    run_name: str
    is_requested: bool


type RankingCandidates = Mapping[RankingRun, Sequence[StoredRankingResult]]
type RankingSelection = OverlapSelection[RankingRun, StoredRankingResult]


class _RankingOverlapPolicy:
    """Prefers the most requested runs, then the most shared items, the same method and the newest."""

    def __init__(self, index: ItemIndex) -> None:
        self._index = index

    def is_comparable(self, result: StoredRankingResult, anchor: StoredRankingResult) -> bool:
        return self._index.count_shared([result, anchor]) > 0

    def get_similarity(self, result: StoredRankingResult, anchor: StoredRankingResult) -> SortKey:
        return (
            self._index.count_shared([result, anchor]),
            _have_same_method([result, anchor]),
            -self._index.count_items(result),
            result.created,
        )

    def evaluate_matches(
        self, anchor: StoredRankingResult, matches: dict[RankingRun, StoredRankingResult]
    ) -> RankingSelection:
        index = self._index
        # A control never narrows the items on which the requested runs are compared.
        constraining = [result for run, result in matches.items() if run.is_requested] or [*matches.values()]
        distinct = list({index.get_signature(result): result for result in constraining}.values())
        shared_count = index.count_shared(distinct)
        if shared_count:
            results = {
                run: result
                for run, result in matches.items()
                if index.count_shared([*distinct, result]) == shared_count
            }
        else:  # the runs share items with the anchor, but not with each other
            signature = index.get_signature(anchor)
            results = {
                run: result for run, result in matches.items() if index.get_signature(result) == signature
            }
        requested_count = sum(run.is_requested for run in results)
        preference = (
            shared_count > 0,
            requested_count,
            shared_count,
            _have_same_method(constraining),
            anchor.created,
        )
        return OverlapSelection(anchor, results, preference)


def select_tables(candidates: RankingCandidates, index: ItemIndex) -> Iterator[RankingSelection]:
    """Yield the results of each table.

    A run that was probed with other templates, options, scorings or files has a table for each.
    """
    policy = _RankingOverlapPolicy(index)
    pending = {run: results for run, results in candidates.items() if run.is_requested} or candidates
    shown: set[StoredRankingResult] = set()
    while selection := select_by_item_overlap(candidates, _list_anchors(pending, index), policy):
        anchor = selection.anchor
        results = {
            run: result
            for run, result in selection.results.items()
            if result not in shown or _can_be_repeated(result, anchor)
        }
        yield selection._replace(results=results)
        shown.update(results.values())
        pending = {
            run: [
                result
                for result in pending_results
                if result is not anchor and not _is_covered(result, results.get(run), index)
            ]
            for run, pending_results in pending.items()
            if len(candidates[run]) > 1
        }


def _list_anchors(candidates: RankingCandidates, index: ItemIndex) -> list[StoredRankingResult]:
    """Return the newest result for each set of items and scoring."""
    results = [result for run_results in candidates.values() for result in run_results]
    results.sort(key=lambda result: result.created)
    return list(
        {(index.get_signature(result), result.settings["scoring"]): result for result in results}.values()
    )


def _have_same_method(results: Iterable[StoredRankingResult], *ignored: str) -> bool:
    first, *others = (result.method | dict.fromkeys(ignored) for result in results)
    return all(method == first for method in others)


def _can_be_repeated(result: StoredRankingResult, anchor: StoredRankingResult) -> bool:
    """Return False if `anchor` is another method on the same kind of model as `result`.

    A base model has no chat template, so it is repeated beside a chat model's result with one.
    """
    if isinstance(result, StoredQaResult):  # causal and text-to-text models accept the same options
        is_other_kind = result.settings["scoring"] != anchor.settings["scoring"]
    else:
        is_other_kind = result.model_provenance.get("kind") != anchor.model_provenance.get("kind")
    return is_other_kind or _have_same_method([result, anchor], "chat_template")


def _is_covered(result: StoredRankingResult, shown: StoredRankingResult | None, index: ItemIndex) -> bool:
    """Return whether `result` differs from its run's `shown` result only in precision or in its subset."""
    if shown is None or not _have_same_method([result, shown]):
        return False
    has_same_options = _get_experiment_options(result) == _get_experiment_options(shown)
    has_shared_relation = not result.settings["relations"].keys().isdisjoint(shown.settings["relations"])
    if has_same_options and has_shared_relation:
        return True
    return index.get_signature(result) == index.get_signature(shown)


def _get_experiment_options(result: StoredRankingResult) -> dict[str, list[str]]:
    options = parse_command(result)
    return {flag: values for flag, values in options.items() if flag not in (*_SUBSET_FLAGS, "--scoring")}


def parse_command(result: StoredRankingResult) -> dict[str, list[str]]:
    """Return the values of each option of the command that gave `result`. Its data is under `--data`."""
    options = {"--data": [result.provenance["data"]]}
    argument_pairs = pairwise([*result.provenance["command"], "--"])
    for flag, value in argument_pairs:
        if not flag.startswith("--") or flag == "--data":
            continue
        is_boolean = _FLAG_PATTERN.fullmatch(value)
        options.setdefault(flag, []).append("on" if is_boolean else value)
        if not is_boolean:
            next(argument_pairs, None)
    return options


def _get_effective_options(selection: RankingSelection) -> dict[str, list[str]]:
    """Return a table's options, with the effective values of those whose default depends on the model."""
    all_settings = [result.settings for result in selection.results.values()]
    options = parse_command(selection.anchor) | {
        "--scoring": [selection.anchor.settings["scoring"]],
        "--chat-template": ["on"] * any(settings.get("chat_template") for settings in all_settings),
        "--no-chat-template": [],
    }
    if isinstance(selection.anchor, StoredQaResult):  # a masked model has no examples
        counts = {
            settings.get("num_fewshot") for settings in all_settings if settings["scoring"] == "generation"
        }
        options["--num-fewshot"] = sorted(map(str, counts))
    return options


def label_tables(selections: Sequence[RankingSelection]) -> list[str]:
    """Return, for each table of one title, the options in which it differs from the others."""
    anchors = [selection.anchor for selection in selections]
    commands = list(map(_get_effective_options, selections))
    all_parts: list[list[str]] = [[] for _ in anchors]
    for flag in dict.fromkeys(flag for command in commands for flag in command):
        values = [" and ".join(command.get(flag, [])) for command in commands]
        for parts, value in zip(all_parts, values, strict=True):
            if value and len(set(values)) > 1:
                parts.append(f"{flag[2:]} {value if flag == '--template' else shorten_path(value, values)}")
    labels = list(map(", ".join, all_parts))
    return [
        label if labels.count(label) == 1 else ", ".join([*parts, anchor.key])
        for label, parts, anchor in zip(labels, all_parts, anchors, strict=True)
    ]
