"""AutoPrompt's columns: those of the paper's Table 1, and those for a user's data and for T-REx."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...core.identity import select_conditions
from ...core.markdown import escape_markdown, format_code
from ...core.metrics import get_metric_label
from ..columns import ColumnSpec, MetricColumn
from ..descriptions import (
    describe_differences,
    describe_results,
    format_names,
    format_reasons,
    get_short_name,
    shorten_path,
)
from ..document import PARTIAL_SYMBOL, DocumentSection
from ..rerun_commands import build_autoprompt_command
from ..results import StoredAutoPromptResult
from ..run_groups import RunGroups
from ..selection import group_by_conditions, select_by_equal_conditions
from .base import ReportContext, ReportSection
from .score_sections import build_run_row_section
from .task_columns import build_task_column

type _ResultsByGroup = dict[str, list[StoredAutoPromptResult]]

_PAPER_TASK_HEADERS = {"sst2": "SST-2", "nli3": "NLI (3 way)", "nli2": "NLI (2 way)"}
# Token ids differ between vocabularies, so runs are compared only on whether the user set these.
_TOKEN_SETTINGS = ("start", "label_words")


class _Experiment(NamedTuple):
    """The candidates for one column."""

    task: str
    header: str
    results: _ResultsByGroup


class AutoPromptSection(ReportSection):
    """A column for each file of `probe autoprompt custom`, and one for `probe autoprompt facts`."""

    table_names = ("autoprompt",)

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        columns, notes = _build_columns(_list_custom_experiments(context.groups), context)
        if columns:
            title = "AutoPrompt on your data and on T-REx"
            yield build_run_row_section(context, "autoprompt", title, _make_keys_unique(columns), notes)


def build_paper_columns(context: ReportContext) -> tuple[list[MetricColumn], list[str]]:
    """Return all three columns of Table 1 and their notes, if any run has a result for any of them."""
    experiments = [
        _Experiment(task, header, _collect_results(context.groups, task))
        for task, header in _PAPER_TASK_HEADERS.items()
    ]
    if not any(experiment.results for experiment in experiments):
        return [], []
    return _build_columns(experiments, context)


def _collect_results(groups: RunGroups, task: str) -> _ResultsByGroup:
    """Return the results of searches. A prompt from a file may have been found for another model."""
    results: _ResultsByGroup = {}
    for group in groups:
        for result in group.get_results(StoredAutoPromptResult):
            if result.task == task and result.item_count and not result.settings.get("from_prompt"):
                results.setdefault(group.name, []).append(result)
    return results


def _list_custom_experiments(groups: RunGroups) -> list[_Experiment]:
    results_by_header: dict[tuple[str, str], _ResultsByGroup] = {}
    for task in ("custom", "facts"):
        for group_name, results in _collect_results(groups, task).items():
            for result in results:
                header = "T-REx" if task == "facts" else get_short_name(_get_test_file(result))
                results_by_header.setdefault((task, header), {}).setdefault(group_name, []).append(result)
    return [
        experiment
        for (task, header), results in results_by_header.items()
        for experiment in _split_experiment(_Experiment(task, header, results))
    ]


def _split_experiment(experiment: _Experiment) -> Iterator[_Experiment]:
    """Yield an experiment for each file and template if any run group has several, or else `experiment`."""

    def get_variant(result: StoredAutoPromptResult) -> tuple[str, str]:
        return _get_test_file(result), result.settings["template"]

    if all(len(set(map(get_variant, results))) == 1 for results in experiment.results.values()):
        yield experiment
        return
    results_by_variant: dict[tuple[str, str], _ResultsByGroup] = {}
    for group_name, results in experiment.results.items():
        for result in results:
            results_by_variant.setdefault(get_variant(result), {}).setdefault(group_name, []).append(result)
    files = sorted({file for file, _ in results_by_variant})
    templates = {template for _, template in results_by_variant}
    for file, template in sorted(results_by_variant):
        header = shorten_path(file, files) if len(files) > 1 else experiment.header
        if len(templates) > 1:
            header += f", {template}"
        yield _Experiment(experiment.task, header, results_by_variant[file, template])


def _get_test_file(result: StoredAutoPromptResult) -> str:
    return result.provenance.get("test") or result.provenance["data"]


def _make_keys_unique(columns: Sequence[MetricColumn]) -> list[MetricColumn]:
    key_counts = Counter(column.spec.key for column in columns)
    return [
        replace(column, spec=replace(column.spec, key=f"{column.spec.key}/{column.spec.name}"))
        if key_counts[column.spec.key] > 1
        else column
        for column in columns
    ]


def _build_columns(
    experiments: Sequence[_Experiment], context: ReportContext
) -> tuple[list[MetricColumn], list[str]]:
    columns, notes = [], []
    for task, header, results_by_group in experiments:
        candidates = {
            name: group_by_conditions(results, _get_conditions, _get_priority, _have_same_tokens)
            for name, results in results_by_group.items()
        }
        selection = select_by_equal_conditions(candidates, _get_preference, context.groups)
        key, metric = StoredAutoPromptResult.get_primary_score(task)
        spec = ColumnSpec(probe="autoprompt", key=key, name=header, measure=metric)
        columns.append(build_task_column(spec, key, selection))
        if selection:
            notes.append(_describe_column(spec, selection))
        if excluded_names := [name for name in candidates if name not in selection]:
            preferred = {
                name: max(by_key.values(), key=_get_preference) for name, by_key in candidates.items()
            }
            runs_directory = context.config.runs_directory
            notes.append(_describe_exclusion(header, excluded_names, preferred | selection, runs_directory))
    return columns, notes


def _count_iterations(result: StoredAutoPromptResult) -> int:
    return sum(result.iteration_counts)


def _get_conditions(result: StoredAutoPromptResult) -> dict[str, Any]:
    conditions = select_conditions(result.settings, "iterations", "manual", *_TOKEN_SETTINGS)
    return conditions | {f"given {name}": result.settings.get(name) is not None for name in _TOKEN_SETTINGS}


def _get_priority(result: StoredAutoPromptResult) -> tuple[int, str]:
    """Return the sort key among the results of one seed: the longest search, then the newest."""
    return _count_iterations(result), result.created


def _have_same_tokens(first: StoredAutoPromptResult, second: StoredAutoPromptResult) -> bool:
    return all(first.settings.get(name) == second.settings.get(name) for name in _TOKEN_SETTINGS)


def _get_preference(seed_results: Sequence[StoredAutoPromptResult]) -> tuple[bool, int, bool, int, str]:
    """Return the sort key: the largest test set, the default prompt, the most iterations, the newest."""
    first = seed_results[0]
    iteration_count = sum(map(_count_iterations, seed_results))
    return not first.partial, first.item_count, not _describe_overrides(first), iteration_count, first.created


def _describe_overrides(result: StoredAutoPromptResult) -> list[str]:
    sentences = []
    if not result.provenance.get("has_usual_template"):
        sentences.append(f"The template is {format_code(result.settings['template'])}.")
    if any(result.settings.get(name) is not None for name in _TOKEN_SETTINGS):
        sentences.append("The first triggers or the label words were given.")
    return sentences


def _describe_column(spec: ColumnSpec, selection: _ResultsByGroup) -> str:
    results = [result for seed_results in selection.values() for result in seed_results]
    first = results[0]
    entry = first.scores[spec.key]
    sentences = [
        f"{escape_markdown(spec.name)}: AutoPrompt {get_metric_label(spec.measure)} "
        f"on {entry['n']:,} examples; the majority class gives {entry['majority'][spec.measure]:.3f}.",
        *_describe_overrides(first),
    ]
    if first.settings["exact"]:
        sentences.append(f"The search was {format_code('--exact')}.")
    if len(set(map(_count_iterations, results))) > 1:
        sentences.append("**The searches had different numbers of iterations.**")
    if first.task == "custom":
        if skipped_count := sum(entry.get("skipped", {}).values()):
            sentences.append(f"{skipped_count:,} test rows that were also trained on are left out.")
        elif entry["also_in_training"]:
            sentences.append(
                f"**{entry['also_in_training']:,} of these were also trained on.** Probe it again."
            )
    if first.partial:
        sentences.append(f"{PARTIAL_SYMBOL} Partial: {format_reasons(first.partial)}.")
    return " ".join([*sentences, describe_results(results, _describe_search)])


def _describe_search(result: StoredAutoPromptResult) -> str:
    return f" (seed {result.settings['seed']}, iterations: {_count_iterations(result):,})"


def _describe_exclusion(
    header: str,
    excluded_names: Sequence[str],
    preferred: Mapping[str, Sequence[StoredAutoPromptResult]],
    runs_directory: Path,
) -> str:
    first_results = {name: seed_results[0] for name, seed_results in preferred.items()}
    reference = max(preferred.values(), key=_get_preference)[0]
    command = build_autoprompt_command(reference, list(first_results.values()), runs_directory)
    differences = describe_differences(
        {name: {"sampling": None} | _get_conditions(result) for name, result in first_results.items()}
    )
    return (
        f"{escape_markdown(header)} is not shown for {format_names(excluded_names)}: the results differ in "
        f"{differences}. To compare them: {format_code(command)}"
    )
