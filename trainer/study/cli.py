"""The command `pretrain study`."""

import os
import sys
from typing import Annotated, NoReturn

import typer
lazy from torch import cuda

from ...core.config import OUTPUT_GROUP, Flag
from ...core.distributed import is_rank_zero, is_under_torchrun
from ...core.logs import get_logger
from ...core.terminal import create_console, create_table
from .api import Study
from .config import StudyArguments
from .settings import StudySettings
from .stages import StageKind

logger = get_logger(__name__)

_STAGE_LABELS: dict[StageKind, str] = {
    "slice": "Sample the documents",
    "tokenizer": "Train the tokenizer",
    "relevance": "Build the relevance table",
    "pretrain": "Train the arms",
    "lama": "Probe LAMA",
    "exposure": "Count exposure",
    "autoprompt": "Search with AutoPrompt",
    "glue": "Fine-tune on GLUE",
    "squad": "Fine-tune on SQuAD",
}
_SIGINT_EXIT_CODE = 130


def run_study(
    arguments: StudyArguments,
    plan_only: Annotated[bool, Flag("Print the plan and stop.", name="--plan", group=OUTPUT_GROUP)] = False,
) -> None:
    """Train and evaluate the arms and controls, and print the report. Run the same command again to resume.

    Example: pretrain study --preset smoke
    """
    study = Study(**vars(arguments))
    process_count = _count_processes(study.settings)
    if process_count > 1 and not (plan_only or is_under_torchrun()):
        _relaunch_under_torchrun(process_count)
    if is_rank_zero():
        _print_plan(study, process_count, to_stderr=not plan_only)
    if plan_only:
        return
    try:
        report = study.run()
    except KeyboardInterrupt as error:
        logger.info("Interrupted. Run the same command again to resume.")
        raise typer.Exit(_SIGINT_EXIT_CODE) from error
    if report:
        report.show()
        logger.info(f"The report is in {study.settings.runs_directory / 'report.html'}. To print it again:")
        logger.info(study.report_command)


def _count_processes(settings: StudySettings) -> int:
    """Return the number of ranks: one for each GPU, except for the smoke preset, whose models are tiny."""
    if is_under_torchrun():
        return int(os.environ["WORLD_SIZE"])
    if settings.preset == "smoke" or settings.device_config.device not in ("auto", "cuda"):
        return 1
    return max(1, cuda.device_count())


def _relaunch_under_torchrun(process_count: int) -> NoReturn:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={process_count}"]
    os.execv(sys.executable, [sys.executable, *launcher, "-m", "factlab.trainer", *sys.argv[1:]])


def _print_plan(study: Study, process_count: int, *, to_stderr: bool) -> None:
    plan = study.plan(process_count)
    groups = [(label, plan[plan["stage"] == kind]) for kind, label in _STAGE_LABELS.items()]
    table = create_table("Stage")
    for header in ("Count", "Done", "Time remaining"):
        table.add_column(header, justify="right")
    for label, rows in [*groups, ("Total", plan)]:
        if len(rows):
            table.add_row(
                label, str(len(rows)), str(rows["done"].sum()), _format_duration(rows["seconds"].sum())
            )

    console = create_console(stderr=to_stderr)
    for line in study.describe_runs():
        console.print(line, soft_wrap=True)
    console.print(table, soft_wrap=False)
    console.print("The times are estimates, and can be off by a factor of two.", soft_wrap=True)


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("hours", 3_600)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds else "-"
