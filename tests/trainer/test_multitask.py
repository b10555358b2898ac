"""Several tasks in one run, and the documented training strategies."""

import json
import re
import shlex
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from factlab.core.errors import FactlabError, InputError
from factlab.probes import finetune
from factlab.probes.finetune import probe_finetuned, probe_glue
from factlab.probes.lama import probe_lama
from factlab.reports import build_report
from factlab.trainer import multitask
from factlab.trainer.config import RECIPES
from support.builders import (
    build_tiny_decoder,
    build_tiny_model,
    build_tokenizer,
    disable_dropout,
    generate_sentences,
    save_model,
)

QUIET = {"progress": False, "device": "cpu"}
DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
SAMPLE_DIRECTORY = Path(finetune.__file__).with_name("sample")


def generate_labeled_sentences(count):
    """Return pairs of a sentence and a label, which its first word determines."""
    return [
        (f"{['Paris', 'Rome'][index % 2]} {text}", index % 2)
        for index, text in enumerate(generate_sentences(0, count, 2))
    ]


@pytest.fixture
def glue():
    """Write SST-2 with 160 rows, and CoLA with 16 rows and the opposite labels."""
    lines_by_task = {
        "SST-2": [
            "sentence\tlabel",
            *(f"{text}\t{label}" for text, label in generate_labeled_sentences(160)),
        ],
        "CoLA": [f"x\t{1 - label}\t\t{text}" for text, label in generate_labeled_sentences(16)],
    }
    for task, lines in lines_by_task.items():
        Path("glue", task).mkdir(parents=True)
        for split in ("train", "dev"):
            Path("glue", task, f"{split}.tsv").write_text("\n".join(lines))
    return "glue"


@pytest.mark.slow
@pytest.mark.parametrize(("sampling", "ratio"), [("proportional", 10), ("smoothed", 10**0.7), ("equal", 1)])
def test_sampling_sets_step_fractions(glue, bert_directory, sampling, ratio):
    run = multitask(
        "sst2,cola", start_from=bert_directory, data=glue, sampling=sampling, batch_size=2, steps=44, **QUIET
    )
    assert run.summary["step_shares"]["sst2"] == pytest.approx(ratio / (1 + ratio), abs=0.5 / 44)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "modernbert", "t5"])
def test_multitask_learns_contradictory_tasks(glue, family):
    model, tokenizer = build_tiny_decoder("t5") if family == "t5" else build_tiny_model(family)
    save_model(Path("start"), disable_dropout(type(model)(model.config)), tokenizer)
    options = {"batch_size": 8, "steps": 200, "learning_rate": 5e-3, "dropout": 0, "precision": "fp32"}
    run = multitask(
        ["sst2", "cola"], start_from="start", data=glue, name="both", sampling="equal", **options | QUIET
    )
    results = probe_finetuned(["sst2", "cola"], ["both"], eval_only=True, data=glue, runs="runs", **QUIET)
    assert [result.scores[result.task]["accuracy"] for result in results] == pytest.approx([1, 1], abs=0.1)
    head_directories = sorted(run.model_folder.glob("head-*"))
    assert [path.name for path in head_directories] == ([] if family == "t5" else ["head-cola", "head-sst2"])
    for directory in head_directories:
        assert all("layer" not in name for name in load_file(directory / "model.safetensors"))
    assert probe_lama("both", data="sample", limit=1, runs="runs", **QUIET).run == "both"
    assert "As trained on several tasks" in build_report(["both"]).render()


@pytest.mark.slow
def test_tasks_use_batch_size_of_run(glue, monkeypatch):
    monkeypatch.setitem(RECIPES, "mini", replace(RECIPES["mini"], batch_size=80))
    run = multitask("sst2", build_tokenizer("cased"), data=glue, steps=1, **QUIET)
    assert run.state.progress.counts["examples"] == run.summary["settings"]["batch_size"] == 80


def test_task_heads_share_source_pooler(glue):
    model, tokenizer = build_tiny_model(head="ForPreTraining")
    model_directory = save_model(Path("source"), model, tokenizer)
    run = multitask("sst2,cola", start_from=model_directory, data=glue, steps=0, **QUIET)
    for task in ("sst2", "cola"):
        head_weights = load_file(run.model_folder / f"head-{task}/model.safetensors")
        assert torch.equal(head_weights["bert.pooler.dense.weight"], model.bert.pooler.dense.weight)


def test_left_out_task_is_never_read(glue, bert_directory, monkeypatch):
    opened_paths, original_open = [], Path.open

    def record_open(path, *args, **kwargs):
        opened_paths.append(path)
        return original_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", record_open)
    run = multitask("sst2,cola", leave_out="cola", start_from=bert_directory, data=glue, steps=2, **QUIET)
    assert {path.parent.name for path in opened_paths if path.suffix == ".tsv"} == {"SST-2"}
    assert (run.folder.name, run.summary["step_shares"]) == ("multitask-without-cola", {"sst2": 1})
    with pytest.raises(FactlabError, match="no trained head"):
        probe_glue("cola", run.folder.name, eval_only=True, data=glue, runs="runs", **QUIET)


@pytest.mark.slow
def test_mixture_of_corpus_and_tasks_resumes_exactly(glue, bert_directory, corpus, after_update):
    after_update(5, lambda _: signal.raise_signal(signal.SIGTERM))
    options = QUIET | {"start_from": bert_directory, "corpus": corpus, "arm": "vw", "data": glue}
    options |= {"steps": 12, "length": 32, "sampling": "equal"}
    with pytest.raises(SystemExit):
        multitask("sst2,cola", **options)
    resumed_run = multitask("cola,sst2", **options)
    uninterrupted_run = multitask("cola,sst2", name="uninterrupted", **options)
    assert uninterrupted_run.summary["step_shares"] == {"cola": 0.25, "corpus": 0.5, "sst2": 0.25}
    for subdirectory in ("", "head-cola", "head-sst2"):
        actual = load_file(resumed_run.model_folder / subdirectory / "model.safetensors")
        expected = load_file(uninterrupted_run.model_folder / subdirectory / "model.safetensors")
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"leave_out": "rte"}, "not among the tasks"),
        ({"leave_out": "sst2"}, "leaves no task"),
        ({"smoothing": 0.3}, "--sampling smoothed"),
        ({"arm": "vw"}, "are for a --corpus"),
        ({"corpus": ["a"], "corpus_share": 1}, "below 1"),
    ],
)
def test_multitask_rejects_invalid_options(bert_directory, options, message):
    with pytest.raises(InputError, match=message):
        multitask("sst2", start_from=bert_directory, data="sample", **QUIET | options)


@pytest.mark.slow
def test_documented_strategies_run(pretrain, probe, report):
    manual = "".join(path.read_text(encoding="utf-8") for path in DOCS_DIRECTORY.glob("*.md"))
    (script,) = re.findall(r"```sh\n(# 1\. Pretrain.*?)```", manual, re.DOTALL)
    Path("texts.txt").write_text("\n".join(generate_sentences(0)))
    build_tokenizer("cased").save_pretrained("tokenizer")
    shutil.copytree(SAMPLE_DIRECTORY, "data")
    commands = {"pretrain": pretrain, "probe": probe, "report": report}
    for program, *words in filter(None, (shlex.split(line, comments=True) for line in script.splitlines())):
        if program == "pretrain":
            words += ["--size=tiny", "--steps=4", "--length=48", "--batch-size=4"]
        if program == "probe" and "--eval-only" not in words:
            words.append("--steps=1")
        if words[0] in ("multitask", "glue"):
            words.append("--data=data")
        result = commands[program](*words)
        assert result.exit_code == 0, result.stderr
    glue_table = result.stdout.partition("Table 2")[2].partition("Differences")[0]
    assert len(re.findall(r"^\| [\w-]+ +\|.*\d\.\d{3}", glue_table, re.MULTILINE)) == 5
    state = json.loads(Path("runs/leave-one-out/model/training.json").read_text())
    assert "rte" not in state["settings"]["mix"]
