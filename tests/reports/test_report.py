from pathlib import Path

import pytest

from factlab.core.errors import InputError
from factlab.reports import build_report


@pytest.mark.parametrize(
    "name", ["report.md", "report.tex", pytest.param("report.html", marks=pytest.mark.slow), "report.csv"]
)
def test_save_overwrites_only_reports(report, make_run, name):
    for run in "ab":
        make_run(run)
    for tables in ("1", "3", "4", "1"):
        assert report("compare", "a", "b", "--table", tables, "--out", name).exit_code == 0
    for content in (
        "subject,object\na,b\n",
        "## Notes\n\n| a | b |\n",
        "## Results\n\n| Model | P@1 |\n|---|---|\n\n- A note\n\nMy conclusion.\n",
        "\\documentclass{article}\n",
        "<!doctype html>\n",
    ):
        Path(name).write_text(content)
        with pytest.raises(InputError, match="is not a report"):
            build_report("a").save(name)
        assert Path(name).read_text() == content
