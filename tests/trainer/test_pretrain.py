"""What `pretrain run` computes and saves."""

import copy
import json
import shutil
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForMaskedLM, AutoTokenizer

from factlab.core.backends.trainable import EncoderTrainingBackend
from factlab.core.corpus import Corpus
from factlab.probes.lama import probe_lama
from factlab.relevance import build_relevance, load_relevance
from factlab.trainer import PretrainConfig
from factlab.trainer import pretrain as pretrain_function
from factlab.trainer.masking.masker import Masker
from support.builders import (
    OPTIMIZED_FAMILIES,
    build_tiny_model,
    build_tokenizer,
    generate_documents,
    needs_gpu,
    save_model,
)


class RecordedBatch(NamedTuple):
    original_ids: np.ndarray
    input_ids: np.ndarray
    is_selected: np.ndarray
    lengths: np.ndarray


@pytest.fixture
def masked_batches(monkeypatch):
    """Record every batch that is masked."""
    batches, corrupt = [], Masker.corrupt

    def record_batch(masker, rows, *arguments):
        input_ids, is_selected = corrupt(masker, rows, *arguments)
        batches.append(RecordedBatch(rows.values, input_ids, is_selected, rows.lengths))
        return input_ids, is_selected

    monkeypatch.setattr(Masker, "corrupt", record_batch)
    return batches


@pytest.fixture
def training_batches(monkeypatch, masked_batches):
    """Record the batch of each training step, without those of the self-check and the held-out loss."""
    batches, forward = [], EncoderTrainingBackend.__call__

    def record_forward(backend, input_ids, *arguments, training):
        batch = next(batch for batch in masked_batches[::-1] if np.shares_memory(batch.input_ids, input_ids))
        if training and not (batches and batches[-1] is batch):
            batches.append(batch)
        return forward(backend, input_ids, *arguments, training=training)

    monkeypatch.setattr(EncoderTrainingBackend, "__call__", record_forward)
    return batches


def assert_weights_close(actual, expected, max_rms_error=5e-6):
    names = actual.keys() & expected.keys()
    assert len(names) > 20
    for name in names:
        rms_error = (actual[name] - expected[name]).square().mean().sqrt()
        # A key's bias has no effect, so its gradient is noise, which Adam scales up.
        assert rms_error <= max_rms_error or name.endswith("key.bias"), name


def compute_target_logits(model, batch):
    rows = torch.tensor(batch.input_ids).split(batch.lengths.tolist())
    return torch.cat([model(row[None]).logits[0] for row in rows])[batch.is_selected]


@pytest.mark.parametrize("arm", ["uu", "vw"])
def test_pretrain_matches_reference_loop(train, table, training_batches, weights, arm):
    run = train(arm, relevance=table, dropout=0, precision="fp32", warmup=2, weight_decay=0.5, log_every=1)
    model, _ = build_tiny_model()
    token_weights = torch.tensor(
        table.tokens["weight"].to_numpy() if arm == "vw" else [1.0] * len(table.tokens)
    )
    optimizer = torch.optim.AdamW(
        [
            {"params": [weight for weight in model.parameters() if weight.ndim == 2], "weight_decay": 0.5},
            {"params": [weight for weight in model.parameters() if weight.ndim != 2], "weight_decay": 0},
        ]
    )
    expected_losses = []
    for batch, rate_factor in zip(training_batches, [0.5, 1, 1, 0.75, 0.5, 0.25], strict=True):
        targets = torch.tensor(batch.original_ids[batch.is_selected])
        token_losses = F.cross_entropy(compute_target_logits(model, batch), targets, reduction="none")
        loss = (token_weights[targets] * token_losses).sum() / token_weights[targets].sum()
        expected_losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * rate_factor
        optimizer.step()
    assert run.log["loss"].dropna().tolist() == pytest.approx(expected_losses, rel=1e-5)
    assert_weights_close(weights(arm), model.state_dict())


@pytest.mark.usefixtures("hub")
def test_pretrain_from_bert_starts_at_bert_loss(shared, masked_batches):
    model_id = "google-bert/bert-base-cased"
    texts = list(islice(Corpus(shared / "data/wikipedia/leads"), 20))
    run = pretrain_function(
        "uu", texts, start_from=model_id, steps=1, batch_size=4, held_out=8, dropout=0, progress=False
    )
    model, expected_losses = AutoModelForMaskedLM.from_pretrained(model_id), []
    for batch in masked_batches[0], masked_batches[-1]:  # the held-out batch, and the only step
        with torch.no_grad():
            logits = compute_target_logits(model, batch)
        targets = torch.tensor(batch.original_ids[batch.is_selected])
        expected_losses.append(F.cross_entropy(logits, targets).item())
    assert [run.log["held_out_loss"][0], run.log["loss"][1]] == pytest.approx(expected_losses, abs=0.01)
    assert expected_losses[0] < 3


@pytest.mark.slow
def test_arms_differ_only_in_mask_rate_and_loss_weight(train, table, training_batches, weights):
    arms = ["uu", "uw", "vu", "vw", "uu19"]
    options = {"start_from": None, "size": "tiny", "relevance": table, "batch_size": 60}
    options["tokenizer"] = build_tokenizer("cased")
    runs, original_ids, input_ids = {}, {}, {}
    for arm in arms:
        runs[arm] = train(arm, **options)
        original_ids[arm] = np.concatenate([batch.original_ids for batch in training_batches])
        input_ids[arm] = np.concatenate([batch.input_ids for batch in training_batches])
        training_batches.clear()
    assert all((original_ids[arm] == original_ids["uu"]).all() for arm in arms)
    assert (input_ids["uu"] == input_ids["uw"]).all()
    assert (input_ids["vu"] == input_ids["vw"]).all()
    assert len({run.log["held_out_loss"][0] for run in runs.values()}) == 1
    assert len({tuple(run.log["learning_rate"].dropna()) for run in runs.values()}) == 1
    assert len({weights(arm)["cls.predictions.bias"].numpy().tobytes() for arm in arms}) == 5
    rates = table.tokens["rate"].to_numpy()[original_ids["uu"]]
    mean_rate = rates[rates > 0].mean()
    assert f"a rate of {mean_rate:.4f}" in runs["uu19"].state.metadata["treatment"]
    actual_rates = [run.summary["mask_rate"] for run in runs.values()]
    assert actual_rates == pytest.approx([0.15, 0.15, mean_rate, mean_rate, mean_rate], abs=0.015)
    other_seed_run = train(seed=1, **options)
    assert other_seed_run.folder.name == "uu-s1"
    assert other_seed_run.log["held_out_loss"][0] != runs["uu"].log["held_out_loss"][0]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "ernie"])
def test_gradient_accumulation_does_not_change_result(train, weights, tmp_path, family):
    model_directory = save_model(tmp_path / family, *build_tiny_model(family))
    options = {"start_from": model_directory, "dropout": 0, "precision": "fp32"}
    runs = [train("vw", accumulate=count, name=str(count), **options) for count in (1, 3, 50)]
    for run in runs[1:]:
        assert run.summary["loss"] == pytest.approx(runs[0].summary["loss"], rel=1e-5)
        assert_weights_close(weights(run.folder.name), weights("1"))


@pytest.mark.slow
@pytest.mark.parametrize("family", [*OPTIMIZED_FAMILIES, "ernie", "convbert"])
def test_model_family_learns_and_reloads(train, tmp_path, family):
    model_directory = save_model(tmp_path / family, *build_tiny_model(family))
    run = train("vw", start_from=model_directory, steps=12, learning_rate=1e-2, held_out=20, save_every=5)
    assert run.summary["held_out_loss"] < run.log["held_out_loss"][0] - 0.5
    reloaded_run = train(start_from="vw", steps=0, held_out=20)
    assert reloaded_run.summary["held_out_loss"] == pytest.approx(run.summary["held_out_loss"], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer_type", ["cased", "byte-level", "sentencepiece"])
def test_run_command_trains_from_scratch(pretrain, probe, corpus, tokenizer_type):
    tokenizer = build_tokenizer(tokenizer_type)
    tokenizer.save_pretrained("tokenizer")
    flags = ["--corpus", corpus, "--tokenizer", "tokenizer", "--size", "tiny", "--steps", 4, "--length", 24]
    summary = json.loads(pretrain("run", "vw", *flags, "--json").stdout)
    assert summary["steps"] == 4
    assert all(summary[key] > 0 for key in ("loss", "mask_rate", "tokens_per_second"))

    model, loading_info = AutoModelForMaskedLM.from_pretrained("runs/vw/model", output_loading_info=True)
    assert not any(loading_info.values())
    assert (model.config.num_hidden_layers, model.config.hidden_size) == (2, 128)
    saved_tokenizer, text = AutoTokenizer.from_pretrained("runs/vw/model"), "Paris is in France, naïvely."
    assert saved_tokenizer.model_max_length == 24
    assert saved_tokenizer(text)["input_ids"] == tokenizer(text)["input_ids"]
    model_card = Path("runs/vw/model/README.md").read_text(encoding="utf-8")
    assert "`vw`" in model_card
    assert "(corpus.txt)" in model_card
    assert not list(Path("runs/vw").glob("checkpoint*"))

    assert json.loads(probe("lama", "--model", "vw", "--data", "sample", "--json").stdout)["run"] == "vw"
    assert json.loads(pretrain("run", "vw", *flags, "--json").stdout) == summary
    assert "Held-out loss" in pretrain("run", "vw", *flags).stdout


def test_model_card_escapes_names_and_omits_paths(train, corpus, tmp_path):
    corpus_path = shutil.copy(corpus, tmp_path / "<img src=x>*.txt")
    run = train(text=corpus_path, name="[a](b)", steps=1)
    model_card = (run.model_folder / "README.md").read_text(encoding="utf-8")
    assert r"\<img src=x\>\*.txt" in model_card
    assert r"# \[a\](b)" in model_card
    for path in run.model_folder.iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path.name


@pytest.mark.slow
@pytest.mark.parametrize("cut", ["first", "whole"])
def test_relevance_table_is_built_from_training_sequences(train, cut):
    tokenizer, length = build_tokenizer("cased"), 12
    texts = [text.replace("Parisxq", "the") for text in generate_documents(1, 150, 30)]
    train("vw", texts, cut=cut, length=length, held_out=0, steps=1)
    training_texts = []
    for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]:
        tokens = tokenizer.convert_ids_to_tokens(ids[: length - 2] if cut == "first" else ids)
        training_texts.append(" ".join(tokens).replace(" ##", "").replace("[UNK]", "漢"))
    expected = build_relevance(training_texts, tokenizer, progress=False)
    assert load_relevance("runs/vw/relevance-used.parquet").tokens.equals(expected.tokens)
    train("vw", texts, cut=cut, length=length, held_out=30, steps=1, name="less")
    assert load_relevance("runs/less/relevance-used.parquet").corpus["tokens"] < expected.corpus["tokens"]


def test_base_recipe_is_that_of_the_paper():
    recipe = PretrainConfig().resolve_recipe("base")
    assert (recipe.batch_size, recipe.learning_rate, recipe.epochs) == (128, 5e-5, 10)
    assert (recipe.length, recipe.cut) == (128, "first")


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["uu", "vw", "uu19"])
def test_pretrain_handles_tiny_corpus_and_steps_without_targets(train, arm):
    run = train(arm, ["Paris", "Rome"], steps=None, epochs=20, log_every=1)
    assert run.summary["steps"] == 20
    assert 0 < run.log["loss"].count() < 20
    assert run.summary["held_out_loss"] is None


def test_pretrain_does_not_modify_model_in_memory_or_rng_state(train):
    model, tokenizer = build_tiny_model()
    initial_weights, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        train(start_from=model, tokenizer=tokenizer)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert_weights_close(model.state_dict(), initial_weights, max_rms_error=0)
    assert tokenizer.model_max_length > 10**6


@pytest.mark.slow
def test_lama_evaluation_and_tensorboard_do_not_change_result(train, weights):
    run = train(lama_every=4, data="sample", tensorboard=True, log_every=2, eval_every=3)
    train(name="unmonitored")
    assert_weights_close(weights("uu"), weights("unmonitored"), max_rms_error=0)
    scores = run.log["lama.scores.TREx.mrr"].dropna()
    assert scores.index.tolist() == [0, 4, 6]
    result = probe_lama("uu", runs="runs", protocol="paper", data="sample", device="cpu")
    assert scores[6] == result.scores["TREx"]["mrr"]
    events = EventAccumulator("runs/uu/tensorboard").Reload()
    assert [event.step for event in events.Scalars("held_out_loss")] == [0, 3, 6]
    expected_losses = run.log["loss"].dropna().tolist()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(expected_losses)


@needs_gpu
def test_gpu_run_matches_cpu_run(train):
    options = {"dropout": 0, "held_out": 20, "save_every": 4, "lama_every": 6, "data": "sample"}
    cpu_summary = train("vw", precision="fp32", **options).summary
    for precision, tolerance in [("fp32", 1e-4), ("auto", 1e-2)]:
        gpu_summary = train("vw", device="cuda", precision=precision, name=precision, **options).summary
        for key in ("loss", "held_out_loss"):
            assert gpu_summary[key] == pytest.approx(cpu_summary[key], rel=tolerance)


@pytest.mark.slow
def test_report_notes_settings_that_differ_besides_the_arm(train, probe, report):
    train("uu")
    train("vw")
    train("uw", steps=np.int64(3), learning_rate=np.float64(0.002))
    probe("lama", "--model=uu", "--model=vw", "--model=uw", "--data=sample")
    assert "differ in" not in report("compare", "uu", "vw").stdout
    assert "steps (uu 6, uw 3); learning-rate (uu 0.001, uw 0.002)." in report("compare", "uu", "uw").stdout
