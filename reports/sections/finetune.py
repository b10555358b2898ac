"""The paper's Table 2, and the table of transfer to other dev sets."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...core.identity import select_conditions
from ...core.markdown import escape_markdown, format_code
from ..columns import ColumnSpec, MetricColumn
from ..descriptions import describe_differences, describe_results, format_names, format_reasons
from ..document import PARTIAL_SYMBOL, DocumentSection
from ..rerun_commands import build_finetune_command
from ..results import StoredFinetuneResult
from ..run_groups import RunGroups
from ..selection import ConditionGroups, group_by_conditions, select_by_equal_conditions
from .base import ReportContext, ReportSection
from .score_sections import build_run_row_section
from .task_columns import build_task_column

type _ResultsByGroup = dict[str, list[StoredFinetuneResult]]
type _Candidates = Mapping[str, ConditionGroups[StoredFinetuneResult]]  # by group name


class _TaskColumn(NamedTuple):
    header: str
    metric: str = "accuracy"
    probe: str = "glue"


# By score key, in the paper's order.
_TASK_COLUMNS = {
    "v1": _TaskColumn("SQuAD v1", "f1", "squad"),
    "v2": _TaskColumn("SQuAD v2", "f1", "squad"),
    "cola": _TaskColumn("CoLA", "matthews"),
    "sst2": _TaskColumn("SST-2"),
    "mnli": _TaskColumn("MNLI"),
    "mnli-mm": _TaskColumn("MNLI-mm"),
    "qnli": _TaskColumn("QNLI"),
    "qqp": _TaskColumn("QQP"),
    "stsb": _TaskColumn("STS-B", "pearson"),
    "rte": _TaskColumn("RTE"),
    "wnli": _TaskColumn("WNLI"),
    "mrpc": _TaskColumn("MRPC"),
}
# By `provenance["pretraining"]`.
_EVAL_ONLY_DESCRIPTIONS = {
    None: "Fine-tuned elsewhere",
    "with the task": "As trained on several tasks",
    "without the task": "**Scored as it is, though its training here did not include this task**",
}
_LEGEND = (
    "Dev sets. F1 for SQuAD, with v2 at a fixed no-answer threshold; Matthews' correlation for CoLA, "
    "Pearson's for STS-B, and accuracy elsewhere."
)


class FinetuneSection(ReportSection):
    """A column for every task, if any run has a result for any."""

    table_names = ("2",)

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        if results := _collect_results(context.groups).get(None):
            columns, notes = _build_columns(results, _TASK_COLUMNS, None, context)
            title = "Table 2: SQuAD and GLUE, after fine-tuning"
            yield build_run_row_section(context, "2", title, columns, [_LEGEND, *notes], is_in_paper=True)


class TransferSection(ReportSection):
    """A column for each task and each transfer set that it was scored on."""

    table_names = ("transfer",)

    def build(self, context: ReportContext) -> Iterator[DocumentSection]:
        results_by_transfer = _collect_results(context.groups)
        all_columns, all_notes = [], [_LEGEND]
        for transfer in sorted(filter(None, results_by_transfer)):
            results = results_by_transfer[transfer]
            keys = {
                key for group_results in results.values() for result in group_results for key in result.scores
            }
            columns, notes = _build_columns(results, keys, transfer, context)
            all_columns += columns
            all_notes += notes
        if all_columns:
            title = "Transfer: trained on one set and scored on others"
            yield build_run_row_section(
                context, "transfer", title, all_columns, list(dict.fromkeys(all_notes))
            )


def _collect_results(groups: RunGroups) -> dict[str | None, _ResultsByGroup]:
    """Return the results by transfer set. Those on a task's own dev set are under None."""
    results: dict[str | None, _ResultsByGroup] = {}
    for group in groups:
        for result in group.get_results(StoredFinetuneResult):
            if unknown_keys := result.scores.keys() - _TASK_COLUMNS.keys():
                raise result.build_corrupt_error(f"scores.{min(unknown_keys)}: unknown task")
            results.setdefault(result.settings.get("transfer"), {}).setdefault(group.name, []).append(result)
    return results


def _build_columns(
    results: _ResultsByGroup, keys: Collection[str], transfer: str | None, context: ReportContext
) -> tuple[list[MetricColumn], list[str]]:
    columns, notes = [], []
    previous_selection: _ResultsByGroup = {}
    for key, task in _TASK_COLUMNS.items():
        if key not in keys:
            continue
        candidates = {name: _group_results(group_results, key) for name, group_results in results.items()}
        candidates = {name: by_conditions for name, by_conditions in candidates.items() if by_conditions}
        selection = _select_results(candidates, context.groups) if candidates else {}
        spec = ColumnSpec(
            probe=task.probe,
            key=f"{key}/{transfer}" if transfer else key,
            name=f"{task.header} to {transfer}" if transfer else task.header,
            measure=task.metric,
        )
        columns.append(build_task_column(spec, key, selection))
        if selection and selection != previous_selection:  # MNLI's two columns have the same results
            sentences = [
                *_describe_column(spec.name, key, selection),
                *_describe_unselected(candidates, selection, context.config.runs_directory),
            ]
            notes.append(" ".join(sentences))
        previous_selection = selection
    return columns, notes


def _get_conditions(result: StoredFinetuneResult) -> dict[str, Any]:
    return select_conditions(result.settings, "labels")


def _group_results(
    results: Sequence[StoredFinetuneResult], key: str
) -> ConditionGroups[StoredFinetuneResult]:
    """Return each seed's newest result for `key`. Fine-tuning supersedes zero-shot and multitask scores."""
    results = [result for result in results if key in result.scores]
    if any("training" in result.provenance for result in results):
        results = [result for result in results if _is_finetuned(result)]
    return group_by_conditions(results, _get_conditions, lambda result: result.created)


def _is_finetuned(result: StoredFinetuneResult) -> bool:
    is_pretrained_only = result.settings["eval_only"] and result.provenance.get("pretraining")
    return not is_pretrained_only and result.settings.get("form") != "zero-shot"


def _select_results(candidates: _Candidates, groups: RunGroups) -> _ResultsByGroup:
    """Select each group's largest training on one dev set, with a common recipe where there is one."""
    selection = _select_dev_set(candidates, groups)
    equivalent_candidates = {
        name: {
            conditions: other_results
            for conditions, other_results in candidates[name].items()
            if _get_coverage(other_results) == _get_coverage(seed_results)
            and _get_dev_set(other_results) == _get_dev_set(seed_results)
        }
        for name, seed_results in selection.items()
    }
    return select_by_equal_conditions(equivalent_candidates, _get_preference, groups) or selection


def _select_dev_set(candidates: _Candidates, groups: RunGroups) -> _ResultsByGroup:
    """Select the preferred results on the largest dev set that all groups have, or else that any has."""
    by_dev_set = {
        name: {
            _get_dev_set(results): results for results in sorted(by_conditions.values(), key=_get_preference)
        }
        for name, by_conditions in candidates.items()
    }
    if selection := select_by_equal_conditions(by_dev_set, _get_preference, groups):
        return selection
    all_results = (results for dev_sets in by_dev_set.values() for results in dev_sets.values())
    dev_set = _get_dev_set(max(all_results, key=_get_preference))
    return {name: dev_sets[dev_set] for name, dev_sets in by_dev_set.items() if dev_set in dev_sets}


def _get_dev_set(seed_results: Sequence[StoredFinetuneResult]) -> str:
    return seed_results[0].settings["data_sha256"]


def _get_coverage(seed_results: Sequence[StoredFinetuneResult]) -> tuple[bool, int, float]:
    """Return whether the result is complete, its dev row count and its trained row count."""
    first = seed_results[0]
    training = first.provenance.get("training")
    trained_row_count = training["rows"] * min(1, training["epochs"]) if training else 0
    return not first.partial, first.item_count, trained_row_count


def _get_preference(seed_results: Sequence[StoredFinetuneResult]) -> tuple[Any, ...]:
    """Return the sort key: the coverage, the paper's recipe, the most seeds, the newest."""
    has_paper_recipe = not seed_results[0].provenance["departures"]
    newest = max(result.created for result in seed_results)
    return _get_coverage(seed_results), has_paper_recipe, len(seed_results), newest


def _describe_unselected(
    candidates: _Candidates, selection: _ResultsByGroup, runs_directory: Path
) -> Iterator[str]:
    reference = next(iter(selection.values()))[0]
    for name, by_conditions in candidates.items():
        label = escape_markdown(name)
        if name not in selection:
            targets = max(by_conditions.values(), key=_get_preference)
            command = build_finetune_command(reference, targets, runs_directory)
            yield f"{label} was scored on other rows. To compare it: {format_code(command)}."
        elif max(map(_get_coverage, by_conditions.values())) > _get_coverage(selection[name]):
            yield f"**{label} has a fuller result,** on rows that not every run has."
        elif len(by_conditions) > 1:
            yield f"Other settings of {label} that are not shown: {len(by_conditions) - 1}."


def _describe_column(header: str, key: str, selection: _ResultsByGroup) -> Iterator[str]:
    results = [result for seed_results in selection.values() for result in seed_results]
    first_results = {name: seed_results[0] for name, seed_results in selection.items()}
    yield f"{escape_markdown(header)}: {results[0].scores[key]['n']:,} rows."
    yield from _describe_modes(first_results)
    yield from _describe_recipes(first_results)
    if any(result.settings.get("by_character") for result in first_results.values()):
        yield "Chinese and Japanese answers are scored by character."
    precisions = sorted({result.settings["precision"] for result in results})
    if len(precisions) > 1:
        yield f"Precisions: {format_names(precisions)}."
    if reasons := [reason for result in first_results.values() for reason in result.partial]:
        yield f"{PARTIAL_SYMBOL} Partial: {format_reasons(reasons)}."
    constant_names = [
        name
        for name, seed_results in selection.items()
        if any(result.scores[key].get("constant") for result in seed_results)
    ]
    if constant_names:
        yield f"A result of {format_names(constant_names)} has one prediction for every row."
    yield describe_results(results)


def _describe_modes(results: Mapping[str, StoredFinetuneResult]) -> Iterator[str]:
    """Yield a sentence for each way of scoring other than a task head that factlab fine-tuned."""
    names_by_mode: dict[str, list[str]] = {}
    for name, result in results.items():
        if mode := _describe_mode(result):
            names_by_mode.setdefault(mode, []).append(name)
    for mode, names in names_by_mode.items():
        yield f"{mode}: {format_names(names)}."


def _describe_mode(result: StoredFinetuneResult) -> str | None:
    task_format = result.settings.get("form")
    if task_format == "zero-shot":
        return "**Zero-shot, with no training**"
    if not result.settings["eval_only"]:
        return "As text" if task_format else None
    description = _EVAL_ONLY_DESCRIPTIONS[result.provenance.get("pretraining")]
    return f"{description}, as text" if task_format else description


def _describe_recipes(results: Mapping[str, StoredFinetuneResult]) -> Iterator[str]:
    recipes = {
        name: _get_conditions(result) | {"length": result.provenance["max_tokens"], "eval_only": None}
        for name, result in results.items()
    }
    if differences := describe_differences(recipes):
        yield f"**The recipes differ:** {differences}."
    first_overrides, *other_overrides = (result.provenance["departures"] for result in results.values())
    shared_overrides = [
        f"{setting.replace('_', '-')} {value}"
        for setting, value in first_overrides.items()
        if all((setting, value) in overrides.items() for overrides in other_overrides)
    ]
    if shared_overrides:
        yield f"**Not the paper's recipe:** {format_names(shared_overrides)}."
