"""The options of `report compare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from ..core.config import OUTPUT_GROUP, Config, Flag
from ..core.errors import InputError
from ..core.metrics import RankMetric
from ..core.options import DEFAULT_RUNS_DIRECTORY, RunsOption

ReportFormat = Literal["markdown", "latex", "html", "csv"]
PlotFormat = Literal["pdf", "svg", "png"]
LamaProtocolName = Literal["lama", "paper"]

MAX_CASES = 1000
MAX_RUNS = 500
MAX_PAIRED_RUNS = 30

_LAMA_GROUP = "LAMA"
_FORMAT_BY_SUFFIX: dict[str, ReportFormat] = {".tex": "latex", ".html": "html", ".htm": "html", ".csv": "csv"}
_UNSUPPORTED_SUFFIXES = (".pdf", ".png", ".svg", ".docx", ".xlsx")


@dataclass(frozen=True, kw_only=True)
class ReportConfig(Config):
    """How a report compares its runs."""

    runs: RunsOption = DEFAULT_RUNS_DIRECTORY
    intervals: Annotated[bool, Flag("Show each score's 95% confidence interval.")] = False
    pairs: Annotated[bool, Flag("Compare every run with every other.")] = False
    published: Annotated[bool, Flag("Add the paper's published rows.")] = False
    controls: Annotated[bool, Flag("Add tilted results, and uu19 beside vu or vw.")] = True
    pool: Annotated[bool, Flag("Pool uu-s1, uu-s2 and so on as seeds of uu.")] = True
    by: Annotated[
        str | Sequence[str] | None,
        Flag("Break scores down by this column of the items. Repeat for several.", "COLUMN"),
    ] = None
    protocol: Annotated[LamaProtocolName | None, Flag("Show only this protocol.", group=_LAMA_GROUP)] = None
    measure: Annotated[RankMetric, Flag("LAMA's metric.", group=_LAMA_GROUP)] = "mrr"
    cases: Annotated[
        int, Flag("Table 3's facts per direction.", "N", group=_LAMA_GROUP), Interval(ge=1, le=MAX_CASES)
    ] = 5
    relevance: Annotated[
        str | Path | None,
        Flag("The relevance table for --table informativeness. Default: a run's.", "FILE", group=_LAMA_GROUP),
    ] = None

    def validate(self) -> None:
        super().validate()
        if self.published and self.measure != "mrr":
            raise InputError(f"The paper publishes MRR, so --published cannot take --measure {self.measure}.")

    @property
    def breakdown_columns(self) -> list[str]:
        return [self.by] if isinstance(self.by, str) else list(self.by or [])

    @property
    def runs_directory(self) -> Path:
        return Path(self.runs).expanduser()


@dataclass(frozen=True, kw_only=True)
class ReportOutputConfig(Config):
    """Where `report compare` writes."""

    help_group = OUTPUT_GROUP

    format: Annotated[ReportFormat | None, Flag("Default: by the suffix of --out, else markdown.")] = None
    out: Annotated[Path | None, Flag("Write to a file instead of standard output.", "FILE")] = None
    plots: Annotated[Path | None, Flag("Save the plots in this directory.", "DIR")] = None
    plot_format: Annotated[PlotFormat | None, Flag("Default: pdf.")] = None

    def validate(self) -> None:
        super().validate()
        if self.plot_format and not self.plots:
            raise InputError("--plot-format requires --plots DIR.")


def infer_format(path: Path | None) -> ReportFormat:
    """Return the format for a file's suffix. It is Markdown for an unknown suffix, and without a file."""
    suffix = path.suffix.lower() if path else ""
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"A report cannot be a {suffix} file. Choose .md, .tex, .html or .csv.")
    return _FORMAT_BY_SUFFIX.get(suffix, "markdown")
