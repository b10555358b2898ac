"""Reuse of stored results and models, with concurrent and interrupted commands."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from factlab.core.errors import InputError
from factlab.core.training.directory import TrainingDirectory
from factlab.probes.finetune import probe_glue, probe_squad, runner
from factlab.probes.finetune.probe import FinetuneProbe
from factlab.probes.model_handle import ModelHandle
from support.builders import build_tiny_model, save_model


@pytest.fixture
def run_glue(probe, bert_directory):
    arguments = ["glue", "rte", "--data=sample", "--epochs=1", "--precision=fp32", "--name=one", "--json"]
    return lambda *options, model=bert_directory: probe(*arguments, "--model", model, *options)


@pytest.fixture
def call_after(monkeypatch):
    """Return a function that schedules `callback` for the next return from `target.name`."""

    def schedule_callback(target, name, callback):
        function = getattr(target, name)

        def call_once(*args, **kwargs):
            return_value = function(*args, **kwargs)
            monkeypatch.setattr(target, name, function)
            callback()
            return return_value

        monkeypatch.setattr(target, name, call_once)

    return schedule_callback


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_result_key_depends_on_config_and_tokenizer():
    directory = save_model(Path("model"), *build_tiny_model())
    keys = set()
    for file_stem, changes in [
        ("config", {}),
        ("config", {"classifier_dropout": 0.5}),
        ("tokenizer_config", {"model_max_length": 40}),
    ]:
        path = directory / f"{file_stem}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        keys.add(probe_glue("rte", directory, data="sample", runs="runs", steps=1).key)
    assert len(keys) == 3


@pytest.mark.slow
def test_new_threshold_rescores_without_training(monkeypatch, bert_directory):
    options = {"data": "sample", "runs": "runs", "steps": 2}
    original = probe_squad("v2", bert_directory, **options)
    monkeypatch.delattr("factlab.probes.finetune.training.train")
    rescored = probe_squad("v2", bert_directory, threshold=-99, stride=21, **options)
    assert set(rescored.items["prediction"]) == {""}
    assert rescored.provenance["departures"] == {"steps": 2, "threshold": -99}
    assert rescored.items["span"].equals(original.items["span"])
    assert set(json.loads(Path(rescored.provenance["predictions"]).read_text()).values()) == {""}
    assert len(list(Path("runs/tiny-bert/results").glob("*.json"))) == 2


@pytest.mark.slow
def test_kept_model_is_evaluated_again_without_training(monkeypatch, bert_directory):
    options = {"data": "sample", "runs": "runs", "steps": 2}
    result = probe_glue("rte", bert_directory, keep_model=True, **options)
    monkeypatch.delattr("factlab.probes.finetune.training.train")
    Path(f"runs/tiny-bert/results/{result.key}.parquet").unlink()
    assert probe_glue("rte", bert_directory, **options).scores == result.scores
    assert probe_glue("rte", bert_directory, limit=5, train_limit=24, **options).scores["rte"]["n"] == 5
    assert Path(result.provenance["kept_model"]).is_dir()


@pytest.mark.slow
def test_kept_model_loads_in_transformers_with_same_logits(bert_directory):
    options = {"data": "sample", "precision": "fp32", "runs": "runs"}
    assert probe_glue("mnli", bert_directory, **options).provenance["kept_model"] is None
    result = probe_glue("mnli", bert_directory, keep_model=True, **options)
    directory = result.provenance["kept_model"]
    model = AutoModelForSequenceClassification.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    for row in result.items[::5].itertuples():
        logits = model(**tokenizer(*row.texts, truncation=True, max_length=64, return_tensors="pt")).logits[0]
        assert torch.allclose(logits, torch.tensor(row.logits), atol=1e-4)
        assert model.config.id2label[int(logits.argmax())] == row.prediction
    assert probe_glue("mnli", directory, eval_only=True, **options).scores == result.scores
    in_memory_result = probe_glue("mnli", model, tokenizer, eval_only=True, name="in-memory", **options)
    assert in_memory_result.scores == result.scores
    assert probe_glue("mnli", bert_directory, **options).created == result.created
    assert "fine-tuned on glue mnli" in Path(directory, "README.md").read_text()


@pytest.mark.parametrize(
    ("target", "name"), [(FinetuneProbe, "prepare_model"), (runner, "find_stored_result")]
)
def test_run_claimed_by_another_model_after_validation_is_rejected(run_glue, call_after, target, name):
    other_directory = save_model(Path("other"), *build_tiny_model(seed=1))
    call_after(target, name, lambda: run_glue(model=other_directory))
    cli_result = run_glue()
    assert (cli_result.exit_code, cli_result.stdout) == (2, "")
    assert "belongs to another model" in cli_result.stderr
    assert "trained already" in run_glue(model=other_directory).stderr


def test_interrupt_during_evaluation_repeats_no_training(monkeypatch, bert_directory, roberta_directory):
    options = {"data": "sample", "device": "cpu", "precision": "fp32", "progress": False, "runs": "runs"}
    with monkeypatch.context() as patch:
        patch.setattr("factlab.probes.finetune.formats.head.HeadPredictor", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            probe_glue("rte", bert_directory, **options)
    with pytest.raises(InputError, match="belongs to another model"):
        probe_glue("cola", roberta_directory, name="tiny-bert", **options)
    monkeypatch.setattr("factlab.probes.finetune.training.train", raise_interrupt)
    assert probe_glue("rte", bert_directory, **options).provenance["training"]["steps"] == 3
    assert not Path("runs/tiny-bert/finetuned").exists()


def test_model_left_by_interrupt_after_saving_is_removed(run_glue, call_after):
    call_after(ModelHandle, "save", raise_interrupt)
    run_glue()
    assert list(Path("runs/one/finetuned").glob("*/model"))
    assert "trained already" in run_glue().stderr
    assert not Path("runs/one/finetuned").exists()


@pytest.mark.slow
def test_interrupted_keep_model_survives_command_without_it(run_glue, call_after):
    run_glue()
    call_after(runner, "finetune_model", raise_interrupt)
    run_glue("--keep-model")
    run_glue()
    assert Path(json.loads(run_glue("--keep-model").stdout)["provenance"]["kept_model"]).is_dir()


def test_run_locked_by_trainer_rejects_other_model(probe, bert_directory):
    command = ["lama", "--model", bert_directory, "--data=sample", "--relations=P19", "--name=vw"]
    with TrainingDirectory(Path("runs/vw")).lock():
        assert "belongs to another model" in probe(*command).stderr
    assert probe(*command).exit_code == 0
