"""The command `report`."""

from pathlib import Path

from ..core.cli import create_app, print_json
from ..core.commands import add_command
from ..core.logs import get_logger
from ..core.options import DEFAULT_RUNS_DIRECTORY, JsonOption, RunsOption
from .api import ReportArguments
from .config import ReportOutputConfig, infer_format
from .listing import print_run_summaries, summarize_runs

logger = get_logger(__name__)


def run_compare(arguments: ReportArguments, output: ReportOutputConfig) -> None:
    """Print the tables that these runs have results for, with a confidence interval for each difference.

    Example: report compare uu uw vu vw --out report.html
    """
    report_format = output.format or infer_format(output.out)
    report = arguments.build_report()
    if output.out:
        report.save(output.out, report_format)
    elif report_format == "markdown":
        report.show()
    else:
        print(report.render(report_format), end="")
    if report_format == "csv":  # CSV cannot contain notes
        for warning in report.warnings:
            logger.warning(warning)
    if output.plots:
        paths = report.save_plots(output.plots, output.plot_format or "pdf")
        logger.info(f"Saved {', '.join(map(str, paths))}" if paths else "These results have no plots.")


def run_list(runs: RunsOption = DEFAULT_RUNS_DIRECTORY, as_json: JsonOption = False) -> None:
    """Show the runs, and the results that each has.

    Example: report list --runs runs-smoke
    """
    summaries = summarize_runs(Path(runs).expanduser())
    if as_json:
        for summary in summaries:
            print_json(summary._asdict())
    else:
        print_run_summaries(summaries)


app = create_app("Make tables and plots from saved results.")
add_command(app, "compare", run_compare)
add_command(app, "list", run_list)
