from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pandas as pd
import pytest

from factlab.core.errors import InputError
from factlab.core.records import Result
from factlab.probes.choice import probe_facts
from factlab.reports import build_report, compare
from factlab.reports.sections.ranking.selection import parse_command
from support.reports import write_facts

TEMPLATES = ["[X] is in [Y] .", "[Y] has [X] ."]


@pytest.mark.slow
def test_each_template_and_file_has_labeled_table(bert_directory, roberta_directory):
    experiments = [
        ("a/facts.csv", 5, TEMPLATES[0]),
        ("a/facts.csv", 5, TEMPLATES[1]),
        ("b/facts.csv", 7, TEMPLATES[0]),
    ]
    expected = {}
    for file, count, template in experiments:
        for model in (bert_directory, roberta_directory):
            options = {"templates": template, "scoring": "masks", "runs": "runs"}
            result = probe_facts(write_facts(file, count), model, **options)
            probe_facts(file, model, limit=2, **options)
            title = f"Facts of facts.csv (data {file}, template {template})"
            expected[title, model.name] = result.scores["facts"]["mrr"]
    report = build_report(["tiny-bert", "tiny-roberta"])
    scores = report.scores.query("measure == 'mrr'")
    assert scores.set_index(["title", "run"])["value"].to_dict() == pytest.approx(expected)
    assert scores["difference"].count() == 3
    assert [section.title for section in report.sections if section.has_score_plot] == list(
        scores["title"].unique()
    )


@pytest.mark.parametrize("margin", [0, 2])
def test_merged_relation_cell_applies_to_each_row(bert_directory, margin):
    book = openpyxl.Workbook()
    rows = [["relation", "subject", "object"], ["one", "a", "Paris"], ["", "b", "Rome"]]
    for row in [*[[]] * margin, *rows, ["two", "c", "Oslo"], ["", "d", "Rome"], ["", "e", "Paris"]]:
        book.active.append([None] * margin + row)
    for top, bottom in [(2, 3), (4, 6)]:
        book.active.merge_cells(None, top + margin, 1 + margin, bottom + margin, 1 + margin)
    book.save("facts.xlsx")
    scores = probe_facts("facts.xlsx", bert_directory, templates=TEMPLATES[0]).scores
    assert {key: entry["n"] for key, entry in scores.items()} == {"facts": 5, "facts/one": 2, "facts/two": 3}


def write_new_benchmark_result(run, correct):
    """Write the result of a ranking benchmark that reports/ has no code for."""
    relations = ["Trivia/art"] * 4 + ["Trivia/sport"] * 2
    items = {
        "relation": relations,
        "row": range(6),
        "prompt": list("abcdef"),
        "hit": correct,
        "margin": [-3.0, 7] * 3,
    }
    return Result(
        probe="trivia",
        task="trivia",
        run=run,
        partial=[],
        settings={"relations": dict.fromkeys(relations, "hash"), "scoring": "masks", "precision": "fp32"},
        provenance={
            "model": run,
            "in_memory": False,
            "fingerprint": run,
            "title": "Trivia night",
            "data": "official",
            "command": ["trivia"],
            "measures": {"hit": "Hit rate", "margin": "Margin"},
            "compared": ["hit", "margin"],
            "mean_over": "relations",
        },
        timing={"seconds": 1.0, "items": 6},
        scores={"Trivia": {"n": 6}},
        items=pd.DataFrame(items),
    ).write(Path("runs", run, "results"))


def test_unknown_ranking_probe_gets_table_from_its_record(report):
    write_new_benchmark_result("a", [1.0, 0, 0, 0, 1, 0])
    write_new_benchmark_result("b", [1.0, 1, 1, 0, 1, 1])
    comparison = build_report(["a", "b"], tables="trivia")
    assert [section.title for section in comparison.sections] == [
        "Trivia night",
        "Trivia night, by relation (Hit rate)",
    ]
    scores = comparison.scores.query("table == 'trivia'")
    assert scores["name"].tolist() == ["Hit rate", "Hit rate", "Margin", "Margin"]
    assert scores["value"].tolist() == pytest.approx([0.375, 0.875, 2, 2])
    assert (scores["value_low"] < scores["value"]).all()
    assert (scores["value"] < scores["value_high"]).all()
    assert compare(["a", "b"]) == compare(["a", "b"], tables="further") == str(comparison)
    assert "trivia" in report("list").stdout
    with pytest.raises(InputError, match=r"--table takes .*trivia, not 'trivial'"):
        compare(["a", "b"], tables="trivial")


def test_non_numeric_metric_column_is_named():
    write_new_benchmark_result("a", ["yes"] * 6)
    with pytest.raises(InputError, match=r"trivia-trivia-\w+\.parquet .*'hit'"):
        compare("a")


def test_parse_command_handles_boolean_flags():
    command = ["capitals", "--strict", "--limit", "3", "--template", "-- [X] [Y]", "--shuffle"]
    options = parse_command(SimpleNamespace(provenance={"data": "official", "command": command}))
    assert options == {
        "--data": ["official"],
        "--strict": ["on"],
        "--limit": ["3"],
        "--template": ["-- [X] [Y]"],
        "--shuffle": ["on"],
    }
