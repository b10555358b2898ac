import inspect

import pytest

from factlab.core.errors import InputError
from factlab.reports import build_report, compare
from factlab.reports.document import DocumentSection, ReportCell, ReportTable
from factlab.reports.results import StoredResult
from factlab.reports.sections import registry
from factlab.reports.sections.base import ReportSection
from factlab.reports.tables import build_number_cell


class TimingSection(ReportSection):
    table_names = ("timing",)

    def build(self, context):
        rows = []
        for group in context.groups:
            seconds = sum(result.timing["seconds"] for result in group.get_results(StoredResult))
            rows.append([ReportCell(group.label), build_number_cell(seconds, 60, ".1f")])
        table = ReportTable(headers=["Model", "Minutes"], rows=rows)
        yield DocumentSection(name="timing", title="Probing time", tables=[table])


@pytest.fixture
def _register_timing_section():
    registry.SECTIONS.append(TimingSection())
    yield
    registry.SECTIONS.pop()


@pytest.mark.usefixtures("_register_timing_section")
def test_registered_section_is_built_and_selectable(make_run, report):
    make_run("a")
    assert "timing" in registry.list_table_names()
    assert [section.name for section in build_report("a").sections] == ["1-paper", "4-paper", "timing"]
    assert report("compare", "a", "--table", "timing").stdout.startswith(
        "## Probing time\n\n| Model | Minutes |"
    )
    assert "Probing time" in compare("a", tables="timing", format="latex")
    assert "Probing time" not in compare("a", tables=1)


def test_unknown_table_is_refused(make_run):
    make_run("a")
    with pytest.raises(InputError, match=r"--table takes 1, 2, .*further.*, not 'timing'"):
        build_report("a", tables="1,timing")


@pytest.mark.parametrize(
    ("tables", "expected"), [("1,4,cost", ["1-paper", "cost", "4-paper"]), ("4,cost", ["4-paper", "cost"])]
)
def test_summary_section_follows_scores(make_run, tables, expected):
    make_run("a", training_settings={})
    assert [section.name for section in build_report("a", tables=tables).sections] == expected


def test_public_functions_have_explicit_parameters():
    parameters = inspect.signature(build_report).parameters
    assert next(iter(parameters)) == "names"
    assert {"tables", "runs", "measure", "pool"} < parameters.keys()
    assert inspect.signature(compare).parameters.keys() - parameters.keys() == {"format"}
