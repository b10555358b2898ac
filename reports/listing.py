"""`report list`: the runs and their results."""

from collections.abc import Sequence
from itertools import batched, groupby
from pathlib import Path
from typing import NamedTuple

from ..core.errors import InputError
from ..core.logs import escape_unprintable
from ..core.terminal import create_table, print_table, print_wrapped
from .document import PARTIAL_SYMBOL
from .results import TILT_SUFFIX, StoredResult, StoredRun, find_runs

# In column order. Any other probe follows, under its own name.
_PROBE_HEADERS = {
    "lama": "LAMA",
    "exposure": "Exposure",
    "autoprompt": "AutoPrompt",
    "glue": "GLUE",
    "squad": "SQuAD",
    "bear": "BEAR",
    "pararel": "ParaRel",
    "facts": "Facts",
    "qa": "QA",
}
_TASKS_PER_LINE = 3  # so that GLUE's nine tasks do not widen the table


class RunSummary(NamedTuple):
    """One result of a run, or a run without results. The fields are the keys of `report list --json`."""

    run: str
    training: str | None = None
    problem: str | None = None
    probe: str | None = None
    task: str | None = None
    tilt: bool | None = None
    partial: bool | None = None
    items: int | None = None
    created: str | None = None
    key: str | None = None


def summarize_runs(runs_directory: Path) -> list[RunSummary]:
    """Return the summaries of all runs. A corrupt file is its run's `problem`, and hides no other run."""
    runs = find_runs(runs_directory)
    if not runs:
        study_manifests = runs_directory.parent.glob("*/study/ledger.json")
        studies = ", ".join(sorted(path.parents[1].name for path in study_manifests))
        hint = f", such as {studies}" if studies else ""
        raise InputError(f"{runs_directory} holds no runs. --runs selects another directory{hint}.")
    return [summary for run in runs for summary in _summarize_run(run)]


def _summarize_run(run: StoredRun) -> list[RunSummary]:
    try:
        results = run.all_results
        training = _describe_training(run)
    except InputError as error:
        return [RunSummary(run.name, problem=str(error))]
    return [_summarize_result(result, training) for result in results] or [RunSummary(run.name, training)]


def _describe_training(run: StoredRun) -> str | None:
    if run.incomplete_reason:
        return f"unfinished: {run.incomplete_reason}"
    if settings := run.training_settings:
        return f"{settings.get('arm')}, seed {settings.get('seed')}, {settings.get('steps') or 0:,} steps"
    return None


def _summarize_result(result: StoredResult, training: str | None) -> RunSummary:
    items_path = result.items_path
    return RunSummary(
        run=result.run_name,
        training=training,
        problem=None if items_path.is_file() else f"{items_path} is missing.",
        probe=result.probe,
        task=result.task,
        tilt=result.is_tilted,
        partial=bool(result.partial),
        items=result.item_count,
        created=result.created,
        key=result.path.stem,
    )


def print_run_summaries(summaries: Sequence[RunSummary]) -> None:
    present_probes = [summary.probe for summary in summaries if summary.probe]
    probes = [probe for probe in dict.fromkeys([*_PROBE_HEADERS, *present_probes]) if probe in present_probes]
    headers = [escape_unprintable(_PROBE_HEADERS.get(probe, probe)) for probe in probes]
    table = create_table("Run", "Training", *headers)
    for name, group in groupby(summaries, key=lambda summary: summary.run):
        rows = list(group)
        status = "corrupt" if any(row.problem for row in rows) else rows[0].training or "-"
        cells = [_format_tasks([row for row in rows if row.probe == probe]) for probe in probes]
        table.add_row(escape_unprintable(name), escape_unprintable(status), *cells)
    print_table(table)
    if any(summary.partial for summary in summaries):
        print_wrapped(f"{PARTIAL_SYMBOL} Partial results only.")
    for summary in summaries:
        if summary.problem:
            print_wrapped(summary.problem)


def _format_tasks(summaries: Sequence[RunSummary]) -> str:
    is_partial: dict[str, bool] = {}
    for summary in summaries:
        name = f"{summary.task}{TILT_SUFFIX if summary.tilt else ''}"
        is_partial[name] = is_partial.get(name, True) and bool(summary.partial)
    labels = [
        escape_unprintable(name) + (PARTIAL_SYMBOL if is_partial[name] else "") for name in sorted(is_partial)
    ]
    return "\n".join(map(" ".join, batched(labels, _TASKS_PER_LINE, strict=False))) or "-"
