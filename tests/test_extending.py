"""Adds the files and registry lines of docs/extending.md to the package, and runs what they define."""

import ast
import json
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
from typer.testing import CliRunner

from factlab.probes import cli, registry
from factlab.probes.lama import probe_lama
from factlab.reports import build_report
from factlab.reports.sections import registry as section_registry
from factlab.trainer.objectives.mlm import MaskedLM

PAGE = Path(__file__).parents[1] / "docs/extending.md"


def read_block(path):
    (source,) = re.findall(rf"```python\n# {path}\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    return source


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """Makes a documented file importable at its path within `factlab`."""
    module_names = []

    def add(path):
        module_name = "factlab." + path.removesuffix(".py").replace("/", ".")
        package = import_module(module_name.rpartition(".")[0])
        (tmp_path / Path(path).name).write_text(read_block(path), encoding="utf-8")
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        module_names.append(module_name)

    yield add
    for module_name in module_names:
        sys.modules.pop(module_name, None)


def read_registry_entry(path):
    (entry,) = ast.literal_eval(f"{{{read_block(path)}}}").items()
    return entry


def test_ranking_benchmark_gets_command_and_report_table(
    add_module, monkeypatch, bert_directory, roberta_directory
):
    add_module("probes/choice/capitals.py")
    monkeypatch.setitem(registry.COMMANDS, *read_registry_entry("probes/registry.py"))
    app, models = cli.build_app(), [f"--model={bert_directory}", f"--model={roberta_directory}"]

    output = CliRunner().invoke(app, ["capitals", *models, "--json"], catch_exceptions=False).stdout
    records = list(map(json.loads, output.splitlines()))
    assert [record["scores"]["Capitals"]["n"] for record in records] == [3, 3]

    report = build_report(["tiny-bert", "tiny-roberta"])
    rows = report.scores.query("key == 'Capitals' and measure == 'mrr'")
    assert rows["value"].tolist() == pytest.approx(
        [record["scores"]["Capitals"]["mrr"] for record in records]
    )
    assert "## Capitals" in str(report)
    assert "Unknown relation" in CliRunner().invoke(app, ["capitals", *models, "--relations=asia"]).stderr


def test_report_section_gets_table_option(add_module, bert_directory, report):
    add_module("reports/sections/timing.py")
    section = import_module("factlab.reports.sections.timing").TimingSection()
    probe_lama(bert_directory, data="sample", relations="P19", runs="runs")
    section_registry.SECTIONS.append(section)
    try:
        output = report("compare", "tiny-bert", "--table=timing").stdout
    finally:
        section_registry.SECTIONS.remove(section)
    assert re.match(r"## Probing time\n\n\| Model +\| Minutes \|", output)


def test_probe_saves_one_result_for_each_precision(add_module, monkeypatch, bert_directory):
    add_module("probes/likelihood.py")
    monkeypatch.setitem(registry.COMMANDS, "likelihood", "factlab.probes.likelihood:LikelihoodProbe")
    for precision in ("fp32", "bf16"):
        arguments = ["likelihood", f"--model={bert_directory}", f"--precision={precision}"]
        assert (
            CliRunner()
            .invoke(cli.build_app(), arguments, catch_exceptions=False)
            .stdout.startswith("tiny-bert: -")
        )
    records = [json.loads(path.read_bytes()) for path in Path("runs/tiny-bert/results").glob("*.json")]
    assert sorted(record["settings"]["precision"] for record in records) == ["bf16", "fp32"]


def test_objective_with_removed_method_is_refused():
    with pytest.raises(TypeError, match="Override build_batch"):

        class MaskOnly(MaskedLM):
            def batch(self, text, rng):
                return None
