"""Sweeps over checkpoints, and checkpoints that change during one."""

import gc
import shutil
import weakref
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest

from factlab.core.backends.checks.prediction import PredictionCheck
from factlab.core.errors import ModelError
from factlab.core.models import source
from factlab.core.models.files import ModelFiles
from factlab.core.tokenization import encoding
from factlab.probes.choice.custom_facts import CustomFactsConfig, CustomFactsProbe
from factlab.probes.config import MultiModelArguments
from factlab.probes.lama import probe as lama_probe
from factlab.probes.lama import probe_lama, probe_lama_together
from factlab.probes.runner import run_probe
from support.builders import build_tiny_decoder, build_tiny_model, save_model

OPTIONS = {"data": "sample", "limit": 3, "precision": "fp32", "device": "cpu", "progress": False}


@pytest.fixture
def checkpoints():
    models = {step: build_tiny_model(seed=step) for step in (5, 10, 20)}
    return [
        save_model(Path(f"vw/checkpoint-{step}"), model.bfloat16(), tokenizer)
        for step, (model, tokenizer) in models.items()
    ]


def sweep_facts(models):
    answers = ["Paris", "Rome", "New Delhi", "Oslo", "Bern"]
    facts = [{"subject": subject, "object": answer} for subject, answer in zip("ABCDE", answers, strict=True)]
    config = CustomFactsConfig(facts, templates="[X] has [Y].", device="cpu", progress=False)
    return list(run_probe(CustomFactsProbe(config), MultiModelArguments(models)))


def record_calls(monkeypatch, owner, name):
    mock = Mock(wraps=getattr(owner, name))
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: mock(*args, **kwargs))
    return mock


def run_before_call(monkeypatch, owner, name, action):
    function = getattr(owner, name)

    def run_action_first(*args, **kwargs):
        action()
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, run_action_first)


@pytest.mark.slow
def test_sweep_prepares_once_and_matches_single_probes(monkeypatch, checkpoints):
    tokenizer_loads = record_calls(monkeypatch, ModelFiles, "load_tokenizer")
    fingerprints = record_calls(monkeypatch, source, "compute_fingerprint")
    encodings = record_calls(monkeypatch, lama_probe, "encode_relation")
    checks = record_calls(monkeypatch, PredictionCheck, "compare_outputs")
    results = probe_lama_together(["vw/checkpoint-*"], **OPTIONS)
    assert (tokenizer_loads.call_count, fingerprints.call_count) == (1, 3)
    assert encodings.call_count == len(results[0].settings["relations"])
    assert [len(call.args[2]) for call in checks.call_args_list] == [16, 4, 4]  # compared positions
    for result, directory in zip(results, checkpoints, strict=True):
        expected = probe_lama(directory, **OPTIONS)
        assert (result.run, result.settings) == (expected.run, expected.settings)
        assert result.items.equals(expected.items)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_ranking_sweep_tokenizes_statements_once(monkeypatch, family):
    model, tokenizer = build_tiny_model() if family == "bert" else build_tiny_decoder(family)
    for name in ("step-1", "step-2"):
        save_model(Path(name), model, tokenizer)
    encodings = record_calls(monkeypatch, encoding, "_encode_texts")
    first, second = sweep_facts(["step-*"])
    assert [len(call.args[1]) for call in encodings.call_args_list].count(25) == 1
    assert first.items.equals(second.items)


def test_sweep_does_not_share_a_different_tokenizer(checkpoints):
    path = checkpoints[1] / "tokenizer_config.json"
    path.write_text(path.read_text().replace("{", '{"truncation_side": "left",', 1))
    cache = {}
    first, second, third = (
        source.ModelSource.find(path, None).load_tokenizer(None, cache) for path in checkpoints
    )
    assert first is third
    assert (first.truncation_side, second.truncation_side) == ("right", "left")


@pytest.mark.slow
@pytest.mark.parametrize("run_sweep", [partial(probe_lama_together, **OPTIONS), sweep_facts])
def test_sweep_frees_each_model_before_loading_the_next(monkeypatch, checkpoints, run_sweep):
    load_model, references = source.ModelSource.load_model, []

    def load_and_track(self):
        assert [reference() for reference in references] == [None] * len(references)
        model = load_model(self)
        references.append(weakref.ref(model.get_input_embeddings().weight.untyped_storage()))
        return model

    monkeypatch.setattr(source.ModelSource, "load_model", load_and_track)
    gc.disable()  # a reference cycle would keep the weights until the collector happens to run
    try:
        assert len(run_sweep(checkpoints)) == 3
    finally:
        gc.enable()


def test_checkpoint_replaced_after_validation_is_rejected(monkeypatch, checkpoints):
    paths = [directory / "model.safetensors" for directory in checkpoints]
    run_before_call(monkeypatch, lama_probe.LamaProbe, "filter_data", lambda: shutil.copy2(*paths[:2]))
    with pytest.raises(ModelError, match="checkpoint-10 was modified after validation"):
        probe_lama_together(checkpoints, **OPTIONS)


def test_mapped_file_overwritten_during_evaluation_saves_nothing(monkeypatch, checkpoints):
    paths = [directory / "model.safetensors" for directory in checkpoints]
    run_before_call(monkeypatch, lama_probe, "aggregate_scores", lambda: shutil.copy(*paths[:2]))
    with pytest.raises(ModelError, match="overwritten during the evaluation"):
        probe_lama(checkpoints[1], runs="runs", **OPTIONS)
    assert [path for path in Path("runs").rglob("*") if path.is_file()] == []


def test_mapped_file_deleted_during_evaluation_keeps_its_scores(monkeypatch, checkpoints):
    expected = probe_lama(checkpoints[0], **OPTIONS)
    run_before_call(monkeypatch, lama_probe.LamaProbe, "filter_data", lambda: shutil.rmtree("vw"))
    assert probe_lama(checkpoints[0], runs="runs", **OPTIONS).items.equals(expected.items)
