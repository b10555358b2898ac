"""The Python functions of `report compare` and `report list`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

lazy import pandas as pd
lazy from pandas import DataFrame

from ..core.config import Flag, expand_arguments
from ..core.options import DEFAULT_RUNS_DIRECTORY
from ..core.system import pause_garbage_collection
from .builder import ReportBuilder
from .config import ReportConfig, ReportFormat
from .listing import RunSummary, summarize_runs
from .report import Report
from .sections.registry import list_table_names

_TABLES_HELP = f"Show only these tables: {', '.join(list_table_names())}, or a ranking probe's name."


@dataclass(frozen=True)
class ReportArguments(ReportConfig):
    """The runs and the tables of a report, with its options."""

    names: Annotated[
        Sequence[str] | str, Flag("The runs. The first is the baseline.", "RUN...", positional=True)
    ]
    _: KW_ONLY
    tables: Annotated[Sequence[str | int] | str | int | None, Flag(_TABLES_HELP, "NAMES", name="--table")] = (
        None
    )

    @property
    def run_names(self) -> list[str]:
        return [self.names] if isinstance(self.names, str) else list(map(str, self.names))

    @property
    def table_names(self) -> set[str] | None:
        """None selects every table that the runs have results for."""
        values = [self.tables] if isinstance(self.tables, str | int) else self.tables or []
        return {name.strip().lower() for value in values for name in str(value).split(",")} or None

    def build_report(self) -> Report:
        with pause_garbage_collection():  # it would traverse every record many times, and free nothing
            return ReportBuilder(self.run_names, self, self.table_names).build()


@dataclass(frozen=True, kw_only=True)
class CompareArguments(ReportArguments):
    format: ReportFormat = "markdown"


@expand_arguments(ReportArguments)
def build_report(arguments: ReportArguments) -> Report:
    """Return the comparison of the named runs' saved results."""
    return arguments.build_report()


@expand_arguments(CompareArguments)
def compare(arguments: CompareArguments) -> str:
    """Return the comparison of the named runs' saved results, as text in `format`."""
    return arguments.build_report().render(arguments.format)


def list_runs(runs: str | Path = DEFAULT_RUNS_DIRECTORY) -> DataFrame:
    """Return a row for each result, and one for each run without results."""
    return pd.DataFrame(summarize_runs(Path(runs).expanduser()), columns=RunSummary._fields)
