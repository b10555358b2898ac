"""Fine-tuning results in Table 2 of `report compare`."""

import json
import shlex
from pathlib import Path

import pytest

from factlab.probes.finetune import probe_glue
from factlab.probes.finetune.tasks.glue_specs import GLUE

pytestmark = pytest.mark.slow


def parse_records(cli_result):
    assert cli_result.exit_code == 0, cli_result.stderr
    return [json.loads(line) for line in cli_result.stdout.splitlines()]


def parse_table_row(markdown, run_name):
    """Return the cells of a run's row by their headers."""
    header, *rows = (
        [cell.strip().replace("**", "") for cell in line.split("|")[1:-1]]
        for line in markdown.splitlines()
        if line.startswith("|")
    )
    return dict(zip(header, next(row for row in rows if row[0] == run_name), strict=True))


def test_table_has_every_task_and_none_is_trained_twice(probe, report, bert_directory):
    arguments = ["--model", bert_directory, "--data", "sample"]
    (first_record,) = parse_records(probe("glue", "SST-2", *arguments, "--epochs", 3, "--json"))
    cli_result = probe("glue", "all", *arguments, "--json")
    records = {record["task"]: record for record in parse_records(cli_result)}
    assert list(records) == list(GLUE)
    assert records["sst2"] == first_record
    assert cli_result.stderr.count("Fine-tuning") == 8
    for version in ("v1", "v2"):
        (records[version],) = parse_records(probe("squad", version, *arguments, "--json"))
    assert probe("lama", *arguments).exit_code == 0  # the masked model has the same fingerprint
    assert {path.name for path in Path("runs/tiny-bert").glob("[!.]*")} == {"results", "predictions"}
    row = parse_table_row(report("compare", "tiny-bert").stdout.partition("## Table 2")[2], "tiny-bert")
    for header, task, key, metric in [
        ("SQuAD v2", "v2", "v2", "f1"),
        ("CoLA", "cola", "cola", "matthews"),
        ("MNLI-mm", "mnli", "mnli-mm", "accuracy"),
        ("STS-B", "stsb", "stsb", "pearson"),
        ("MRPC", "mrpc", "mrpc", "accuracy"),
    ]:
        assert row[header] == f"{records[task]['scores'][key][metric]:.3f}†"
    assert "-" not in row.values()


def test_table_shows_seed_deviation_and_recipe_differences(probe, report, bert_directory, roberta_directory):
    def run_glue(task, directory, *options):
        return probe("glue", task, "--model", directory, "--data", "sample", *options)

    assert (
        "over 2 seeds, standard deviation" in run_glue("stsb", bert_directory, "--seed=0", "--seed=1").stdout
    )
    run_glue("stsb", bert_directory, "--steps=1", "--batch-size=2")  # newer, but under one epoch
    run_glue("stsb", roberta_directory, "--epochs=2")
    run_glue("rte", bert_directory)
    run_glue("rte", roberta_directory, "--limit=5")
    markdown = report("compare", "tiny-bert", "tiny-roberta").stdout
    assert "±" in parse_table_row(markdown, "tiny-bert")["STS-B"]
    assert "epochs (tiny-bert 3.0, tiny-roberta 2.0)" in markdown
    assert parse_table_row(markdown, "tiny-roberta")["RTE"] == "-"
    assert parse_table_row(markdown, "tiny-bert")["RTE"].endswith("†")
    note = markdown.partition("tiny-roberta was scored on other rows. To compare it: `probe ")[2]
    assert probe(*shlex.split(note.partition("`")[0])).exit_code == 0
    markdown = report("compare", "tiny-bert", "tiny-roberta").stdout
    assert parse_table_row(markdown, "tiny-roberta")["RTE"] != "-"


def test_table_prefers_full_result_with_default_recipe(report, bert_directory, roberta_directory):
    def compute_cell(directory, **options):
        result = probe_glue("stsb", directory, data="sample", runs="runs", **options)
        return f"{result.scores['stsb']['pearson']:.3f}†"

    expected = [compute_cell(bert_directory), compute_cell(roberta_directory, epochs=2)]
    assert compute_cell(bert_directory, learning_rate=0.1) != expected[0]
    assert [compute_cell(bert_directory, limit=4), compute_cell(roberta_directory, limit=4)] != expected
    markdown = report("compare", "tiny-bert", "tiny-roberta").stdout
    assert [parse_table_row(markdown, name)["STS-B"] for name in ("tiny-bert", "tiny-roberta")] == expected
    assert "**Not the paper's recipe:** epochs 2.0." in report("compare", "tiny-roberta").stdout
    compute_cell(bert_directory, name="trial", limit=4)
    assert "**tiny-bert has a fuller result,**" in report("compare", "tiny-bert", "trial").stdout
