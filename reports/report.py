"""A finished report: as text in four formats, as plots and as DataFrames."""

import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import get_args

lazy import pandas as pd
lazy from matplotlib.figure import Figure
lazy from pandas import DataFrame

from ..core.errors import InputError
from ..core.io.atomic import atomic_write
from ..core.logs import get_logger
from ..core.models.layout import LOG_FILE
from ..core.training.log import read_log
from .config import PlotFormat, ReportFormat, infer_format
from .document import DocumentSection
from .formats.inline import strip_markup
from .run_groups import RunGroups
from .scores import DIFFERENCE_TABLES, Score
from .sections.cost import CostSummary
from .sections.lama.cases import CaseStudy
from .sections.size import SizeSummary
lazy from .figures import encode_figure
lazy from .formats.csv import render_csv
lazy from .formats.html import render_html
lazy from .formats.latex import render_latex
lazy from .formats.markdown import render_markdown
lazy from .plots import create_plots

logger = get_logger(__name__)

# How a report starts in CSV, HTML, LaTeX and Markdown, as any release writes it.
_REPORT_START = re.compile(
    rb"table,probe,protocol,key,name,measure,run,"
    rb"|<!doctype html>\n(.*\n){4}<title>Comparison of "
    rb"|\\documentclass\{article\}\n(.*\n){5}\\begin\{document\}\n\\raggedright\n+\\section\*"
    rb"|## (About the runs\n\n- |Table \d: .*\n\n- \*\*Not shown|"
    rb".*\n\n(### .*\n\n)?\| (Model|Relation|Weight|Exposure|Input) +\|)"
)
# A line that is not a heading, a table row or a note. An unedited Markdown report has none.
_PROSE_LINE = re.compile(rb"^(?!###? |\||- |$)", re.MULTILINE)
_MAX_CHECKED_BYTES = 2**24
_OPTIONAL_FLOAT_COLUMNS = ["sd", "difference", "low", "high", "p", "p_holm", "value_low", "value_high"]


class Report:
    def __init__(self, groups: RunGroups, sections: Sequence[DocumentSection]) -> None:
        self.names = [group.name for group in groups]
        self.title = f"Comparison of {', '.join(self.names)}"
        self.sections = list(sections)
        if groups.notes:
            self.sections.insert(0, DocumentSection(name="runs", title="About the runs", notes=groups.notes))
        self._groups = groups

    @property
    def warnings(self) -> list[str]:
        """The notes that have bold text, without their markup."""
        notes = (note for section in self.sections for note in section.notes if "**" in note)
        return list(map(strip_markup, dict.fromkeys(notes)))

    @cached_property
    def scores(self) -> DataFrame:
        """A row for each table, benchmark and run, with its difference from the first run."""
        # A score may be in two sections: AutoPrompt's are in Table 1 of both protocols.
        scores = dict.fromkeys(score for section in self.sections for score in section.scores)
        dtypes = dict.fromkeys(_OPTIONAL_FLOAT_COLUMNS, float) | {"n": "Int64", "seeds": "Int64"}
        return _build_frame(Score, scores).astype(dtypes)

    @cached_property
    def cases(self) -> DataFrame:
        """Table 3, with a row for each fact and run."""
        return self._collect_data_rows(CaseStudy).astype({"rank": "Int64"})

    @cached_property
    def costs(self) -> DataFrame:
        """A row for each run that factlab trained."""
        dtypes = {"mask_rate": float, "seconds": float, "parameters": "Int64"}
        return self._collect_data_rows(CostSummary).astype(dtypes)

    @cached_property
    def sizes(self) -> DataFrame:
        """A row for each run, if the models differ in size."""
        return self._collect_data_rows(SizeSummary).astype({"score": float, "items_per_second": float})

    @cached_property
    def curves(self) -> DataFrame:
        """The training logs of the runs that factlab trained."""
        logs = []
        for group in self._groups.untilted:
            for run in group.runs:
                if not (run.directory / LOG_FILE).is_file():
                    continue
                try:
                    log = read_log(run.directory).reset_index()
                except InputError as error:
                    logger.warning(f"{run.name} has no training curve. {error}")
                else:
                    logs.append(log.assign(run=group.name, folder=run.name))
        leading_columns = ["run", "folder", "step", "loss", "held_out_loss"]
        curves = pd.concat(logs, ignore_index=True) if logs else pd.DataFrame(columns=leading_columns)
        return curves[[*leading_columns, *curves.columns.difference(leading_columns, sort=False)]]

    def table(self, name: str | int, protocol: str | None = None) -> DataFrame:
        """Return one table's scores, with a row for each benchmark and a column for each run."""
        scores = self.scores[self.scores["table"] == str(name)]
        if protocol:
            scores = scores[scores["protocol"].isna() | (scores["protocol"] == protocol)]
        is_ambiguous = scores.duplicated(["probe", "key", "name", "run"]).any()
        if scores.empty or name in DIFFERENCE_TABLES or is_ambiguous:
            names = [section.name.replace("-", " with ") for section in self.sections if section.tables]
            raise InputError(
                f"Specify one table of scores, with its protocol. The report has {', '.join(names)}."
            )
        return scores.pivot_table("value", ["probe", "key", "name"], "run", sort=False)

    def plots(self) -> dict[str, Figure]:
        """Return the plots by name."""
        return create_plots(self.names, self.sections, self.scores, self.sizes, self.curves)

    def save_plots(self, folder: str | Path, format: PlotFormat = "pdf") -> list[Path]:
        """Save each plot as NAME.FORMAT in the directory `folder`, and return the paths."""
        if format not in get_args(PlotFormat):
            raise InputError(f"A plot's format is one of {', '.join(get_args(PlotFormat))}, not {format!r}.")
        paths = []
        for name, figure in self.plots().items():
            path = Path(folder).expanduser() / f"{name}.{format}"
            with atomic_write(path) as temporary:
                temporary.write_bytes(encode_figure(figure, format))
            paths.append(path)
        return paths

    def render(self, format: ReportFormat = "markdown") -> str:
        match format:
            case "markdown":
                return render_markdown(self.sections)
            case "latex":
                return render_latex(self.sections)
            case "html":
                return render_html(self.title, self.sections, self.plots())
            case "csv":
                return render_csv(self.scores, self.sizes, self.costs, self.cases)
        raise InputError(f"The format is one of {', '.join(get_args(ReportFormat))}, not {format!r}.")

    def save(self, path: str | Path, format: ReportFormat | None = None) -> None:
        """Write the report, by default in the format of the suffix. Only a report is overwritten."""
        path = Path(path).expanduser()
        text = self.render(format or infer_format(path))
        _check_replaceable(path)
        with atomic_write(path) as temporary:
            temporary.write_text(text, encoding="utf-8", newline="")

    def show(self) -> None:
        """Print the Markdown. In a terminal, wide tables are split to fit."""
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        print(render_markdown(self.sections, width), end="")

    def __str__(self) -> str:
        return self.render()

    _repr_markdown_ = __str__

    def _collect_data_rows(self, row_class: type) -> DataFrame:
        rows = (row for section in self.sections for row in section.data_rows if isinstance(row, row_class))
        return _build_frame(row_class, rows)


def _build_frame(row_class: type, rows: Iterable[object]) -> DataFrame:
    return pd.DataFrame(list(map(vars, rows)), columns=[field.name for field in fields(row_class)])


def _check_replaceable(path: Path) -> None:
    """Refuse to overwrite a file that is not a report, such as the user's table of facts."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        content = file.read(_MAX_CHECKED_BYTES).replace(b"\r\n", b"\n")
    is_edited = content.startswith(b"## ") and (_PROSE_LINE.search(content) or b"\n\n- " not in content)
    if content and (is_edited or not _REPORT_START.match(content)):
        raise InputError(f"{path} exists and is not a report, so it is not replaced. Choose another name.")
