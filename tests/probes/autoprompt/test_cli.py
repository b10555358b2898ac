import json
import shlex
from pathlib import Path

import pytest

from factlab.probes.autoprompt import load_prompt
from factlab.probes.autoprompt.search import TriggerSearch
from support.builders import write_json_lines

QUICK_FLAGS = ["--iterations=3", "--candidates=5", "--batches=1"]
CUSTOM_FLAGS = ["--data=rows.jsonl", "--template={text} [T] [T] [P] ."]


@pytest.mark.parametrize(("task", "class_count"), [("sst2", 2), ("nli2", 2), ("nli3", 3)])
@pytest.mark.slow
def test_builtin_task_prints_scores_and_baselines(probe, bert_directory, task, class_count):
    arguments = ["autoprompt", task, "--model", bert_directory, "--data=sample", *QUICK_FLAGS]
    record = json.loads(probe(*arguments, "--json").stdout)
    entry = record["scores"][task]
    assert len(record["provenance"]["classes"]) == class_count
    assert entry["ci95"]["accuracy"][0] <= entry["accuracy"] <= entry["ci95"]["accuracy"][1]
    assert task == "sst2" or entry["majority"]["accuracy"] == pytest.approx(1 / class_count)
    assert record["partial"] == ["the model-written sample"]
    output = probe(*arguments, "--seed=0", "--seed=1").stdout
    assert all(text in output for text in ("Majority", "over 2 seeds", "Partial"))


@pytest.mark.usefixtures("rows")
def test_out_saves_prompt_of_repeated_seed(probe, bert_directory):
    flags = [*CUSTOM_FLAGS, *QUICK_FLAGS, "--seed=1", "--seed=1", "--out=prompt.json", "--json"]
    record = json.loads(probe("autoprompt", "custom", "--model", bert_directory, *flags).stdout)
    assert load_prompt("prompt.json").to_dict() == record["provenance"]["prompt"]


@pytest.mark.slow
def test_report_shows_comparable_results_and_rerun_command(probe, report, bert_directory, roberta_directory):
    def compare_runs():
        return report("compare", "tiny-bert", "tiny-roberta").stdout.replace("**", "")

    bert_flags = ["--model", bert_directory, "--data=sample"]
    both_flags = [*bert_flags, "--model", roberta_directory]
    lines = probe("autoprompt", "sst2", *both_flags, *QUICK_FLAGS, "--seed=0", "--seed=1", "--json").stdout
    first, second = (json.loads(line)["scores"]["sst2"]["accuracy"] for line in lines.splitlines()[:2])
    expected_cell = f"{(first + second) / 2:.3f} ± {abs(first - second) / 2**0.5:.3f}†"
    assert expected_cell in compare_runs()

    probe("lama", *both_flags)
    for model, batches in [(bert_directory, 1), (roberta_directory, 2)]:
        probe("autoprompt", "nli2", "--model", model, "--data=sample", "--iterations=1", "--batches", batches)
    # Longer searches with another template, or from a saved prompt, must not replace the cell.
    probe(
        "autoprompt", "sst2", *both_flags, "--template={sentence} [T] [P]", "--iterations=9", "--candidates=2"
    )
    prompt_path = next(Path("runs/tiny-bert/results").glob("autoprompt-sst2*.json"))
    probe("autoprompt", "sst2", *bert_flags, "--prompt", prompt_path, "--iterations=20", "--candidates=2")
    output = compare_runs()
    header, _, row = ([cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()[2:5])
    assert header[4:] == ["T-REx", "SST-2", "NLI (3 way)", "NLI (2 way)"]
    assert row[5:] == [expected_cell, "-", "-"]

    note_end = output.partition("differ in batches (tiny-bert 1, tiny-roberta 2). To compare them: `probe ")[
        2
    ]
    assert probe(*shlex.split(note_end.partition("`")[0])).exit_code == 0
    assert "is not shown" not in compare_runs()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--template={text} [T]"], "exactly one [P]"),
        (["--template={text} [P]"], "no trigger"),
        (["--template={txet} [T] [P]"], "no column 'txet'"),
        (["--template={text} {Label} [T] [P]"], "holds the answers"),
        (["--template=[CLS] {text} [T] [P]"], "[CLS]"),
        (["--label-words=short=Parisxq", "--label-words=long=Rome"], "'Parisxq' of short is not one token"),
        (["--label-words=short=Rome", "--label-words=long=Rome"], "both"),
        (["--label-words=short=Rome"], "'long' has no label words"),
        (["--label-words=medium=Rome"], "'medium' has label words but no training examples"),
        (["--label-words=Rome"], "does not name one class"),
        (["--triggers=Paris"], "1 tokens"),
        (["--test=new-label.jsonl"], "line 1: no training row has the label 'huge'"),
        (["--test=no-label.jsonl"], "line 2: the row has no label"),
        (["--data=new-label.jsonl"], "too few"),
        (
            ["--data=rare-label.jsonl", "--dev=rows.jsonl", "--test=rows.jsonl"],
            "no other training row has the label 'unsure'",
        ),
        (["--label-column=gold label", "--template={text} {Gold_label} [T] [P]"], "holds the answers"),
        (["--template={text} [t] [T] [P]"], "stray [t]"),
        (["--relations=P19"], "is for facts"),
        (["--candidates=0"], "--candidates"),
        (["--seed=-1"], "--seed"),
        (["--out=rows.jsonl"], "not replaced"),
        (["--out=prompt.json", "--seed=0", "--seed=1"], "one model and one seed"),
        (["--manual-template={other} [P]"], "only the columns text"),
    ],
)
def test_invalid_input_exits_2_before_search(probe, rows, bert_directory, monkeypatch, flags, message):
    monkeypatch.setattr(TriggerSearch, "run", lambda *_: pytest.fail("the search started"))
    write_json_lines(Path("rare-label.jsonl"), [*rows, {"text": "a", "label": "unsure"}])
    write_json_lines(Path("new-label.jsonl"), [{"text": "a", "label": "huge"}])
    write_json_lines(Path("no-label.jsonl"), [{"text": "a", "label": "long"}, {"text": "b", "label": None}])
    result = probe("autoprompt", "custom", "--model", bert_directory, *CUSTOM_FLAGS, *flags)
    assert result.exit_code == 2
    assert message in result.stderr
