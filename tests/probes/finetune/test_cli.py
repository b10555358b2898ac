"""The commands `probe glue` and `probe squad`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from factlab.core.records import load_result
from factlab.probes.finetune import score_squad_predictions
from factlab.probes.finetune.splits import SAMPLE_DIRECTORY
from factlab.trainer import pretrain
from support.builders import build_tiny_model, generate_documents, save_model

SAMPLE = ["--data", "sample"]


def save_classifier(*class_names):
    """Save a classifier as `classifier` that predicts its first class for every text."""
    model, tokenizer = build_tiny_model(
        head="ForSequenceClassification", id2label=dict(enumerate(class_names))
    )
    model.classifier.bias.data[0] = 100
    return save_model(Path("classifier"), model, tokenizer)


@pytest.mark.parametrize(
    ("task", "class_names", "extra_arguments", "prediction"),
    [
        ("mnli", ["CONTRADICTION", "neutral", "entailment"], [], "contradiction"),
        ("wnli", ["entailment", "not entailment"], [], "entailment"),
        ("rte", ["not-entailment", "entailment"], [], "not_entailment"),
        ("sst2", ["POS", "NEG"], [], "positive"),
        ("sst2", ["0", "1"], ["--labels", "positive, negative"], "positive"),
    ],
)
def test_eval_only_matches_labels_by_name(probe, task, class_names, extra_arguments, prediction):
    directory = save_classifier(*class_names)
    cli_result = probe("glue", task, "--model", directory, *SAMPLE, "--eval-only", *extra_arguments, "--json")
    assert cli_result.exit_code == 0, cli_result.stderr
    entry = json.loads(cli_result.stdout)["scores"][task]
    items = load_result(next(Path().glob("runs/*/results/*.json"))).items
    assert set(items["prediction"]) == {prediction}
    assert entry["constant"]
    assert entry["accuracy"] == 1 / len(class_names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("glue sst2 --model BERT --eval-only", "no trained head for glue"),
        ("squad v1 --model classifier --eval-only", "no trained head for squad"),
        ("glue mnli --model classifier --eval-only", "has 2 outputs (negative, positive), and mnli needs 3"),
        ("glue rte --model classifier --eval-only", "--labels entailment,not_entailment"),
        ("glue sst2 --model classifier --eval-only --labels positive,negative", "contradicts"),
        ("glue sst2 --model classifier --eval-only --labels good,bad", "--labels takes negative, positive"),
        ("glue all --model classifier --eval-only", "one task"),
        ("glue sst2 --model classifier --eval-only --epochs 2", "Omit --epochs"),
        ("glue sst2 --model classifier --eval-only --seed 1", "Omit --seed"),
        ("glue sts --model BERT", "Did you mean stsb"),
        ("glue rte --model BERT --length 31", "--length must be at least 32"),
        ("glue rte --model BERT --seed -1", "--seed must be at least 0"),
        ("squad v1 --model BERT --stride 40", "a window here has 64 tokens"),
        ("squad v1 --model BERT --threshold 1", "is for v2"),
        ("squad v2 --model BERT --threshold nan", "--threshold must be a finite number"),
        ("squad v1", "--model or --predictions"),
        ("squad v1 --predictions x.json --epochs 1", "runs no model"),
        ("squad v1 --predictions x.json --seed 0", "runs no model"),
    ],
)
def test_invalid_arguments_exit_2_without_output(probe, bert_directory, arguments, message):
    save_classifier("negative", "positive")
    cli_result = probe(*arguments.replace("BERT", str(bert_directory)).split(), *SAMPLE)
    assert (cli_result.exit_code, cli_result.stdout) == (2, "")
    assert message in cli_result.stderr
    assert not Path("runs").exists()


@pytest.mark.slow
def test_squad_uses_max_length_of_pretrained_run(probe):
    tokenizer = build_tiny_model()[1]
    pretrain("uu", generate_documents(0), tokenizer, size="tiny", steps=2, length=48, progress=False)
    cli_result = probe("squad", "v2", "--model", "uu", *SAMPLE, "--steps", 2)
    assert "The model takes 48 tokens, not the 384 requested" in cli_result.stdout
    result = load_result(next(Path("runs/uu/results").glob("*.json")))
    assert result.scores["v2"]["stride"] == 16
    assert result.items["windows"].min() > 1
    assert "of an epoch" in result.partial[-1]


def test_missing_predictions_score_zero(probe):
    paragraphs = json.loads((SAMPLE_DIRECTORY / "dev-v1.1.json").read_text())["data"][0]["paragraphs"]
    predictions = {entry["id"]: entry["answers"][0]["text"] for entry in paragraphs[0]["qas"]} | {
        "other": "x"
    }
    entry = score_squad_predictions("v1", predictions, data="sample").scores["v1"]
    assert (entry["exact_match"], entry["missing"], entry["unused"]) == (pytest.approx(1 / 3), 6, 1)
    Path("answers.json").write_text(json.dumps(predictions))
    arguments = ["--predictions", "answers.json", *SAMPLE]
    assert "6 questions have no prediction" in probe("squad", "v1", *arguments).stdout
    assert "for other data" in probe("squad", "v2", *arguments).stderr


@pytest.mark.slow
def test_invalid_data_is_rejected_before_torch_import():
    Path("dev.tsv").write_text("sentence\tlabel\nfine\t7\n")
    script = (
        "import atexit, sys; heavy = {'torch', 'datasets', 'evaluate'};"
        "atexit.register(lambda: print(sys.modules.keys() & heavy));"
        "from factlab.probes.cli import app; app('glue sst2 --model x --eval-only --data dev.tsv'.split())"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "set()\n")
