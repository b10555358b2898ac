"""Probing a model while transformers' Trainer trains it."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from factlab.core.errors import InputError, ModelError
from factlab.probes.choice import probe_facts
from factlab.probes.lama import probe_lama
from factlab.trainer import MaskingCollator, ProbeCallback
from support.builders import build_tiny_model

LAMA_OPTIONS = {"data": "sample", "relations": "P19,Squad", "precision": "fp32"}


class StopAtStepThree(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3


def build_trainer(corpus, *callbacks, family="bert", **arguments):
    model, tokenizer = build_tiny_model(family)
    texts = corpus.read_text(encoding="utf-8").splitlines()[:8]
    defaults = {"max_steps": 5, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True, "save_steps": 2}
    return Trainer(
        model,
        TrainingArguments("out", **defaults | arguments),
        train_dataset=[tokenizer(text, truncation=True, max_length=32) for text in texts],
        data_collator=MaskingCollator(tokenizer),
        processing_class=tokenizer,
        callbacks=list(callbacks),
    )


@pytest.mark.slow
def test_callback_scores_each_interval_without_changing_training(corpus):
    callback = ProbeCallback(probe_lama, every=2, runs="runs", name="mine", **LAMA_OPTIONS)
    trainer = build_trainer(corpus, callback)
    trainer.train()
    baseline = build_trainer(corpus)
    baseline.train()
    assert all(map(torch.equal, trainer.model.parameters(), baseline.model.parameters(), strict=True))
    assert list(callback.results) == [0, 2, 4, 5]
    assert Path("runs/mine-step-4/results").is_dir()

    expected = probe_lama("out/checkpoint-2", progress=False, **LAMA_OPTIONS).scores["TREx"]
    row = callback.scores.query("step == 2 and key == 'TREx' and measure == 'mrr'").iloc[0]
    assert [row["value"], row["low"], row["high"]] == [expected["mrr"], *expected["ci95"]["mrr"]]

    figure = callback.plot("p@10")
    assert [line.get_xdata().tolist() for line in figure.axes[0].lines] == [[0, 2, 4, 5]] * 2
    assert figure._repr_png_()[0].startswith(b"\x89PNG")
    with pytest.raises(InputError, match="one of mrr, p@1, p@10"):
        callback.plot("accuracy")


@pytest.mark.slow
def test_callback_restores_earlier_scores_on_resume(corpus):
    Path("facts.csv").write_text("subject,object\nItaly,Rome\nFrance,Paris\n")

    def train_with_callbacks(checkpoint=None):
        callbacks = [
            ProbeCallback(probe_lama, every=2, **LAMA_OPTIONS),
            ProbeCallback(probe_facts, "facts.csv", templates="[X] has [Y] .", every=1),
        ]
        build_trainer(corpus, *callbacks).train(resume_from_checkpoint=checkpoint)
        return [callback.scores for callback in callbacks]

    for expected, actual in zip(
        train_with_callbacks(), train_with_callbacks("out/checkpoint-2"), strict=True
    ):
        pd.testing.assert_frame_equal(actual.query("step <= 2"), expected.query("step <= 2"))
        assert actual["step"].tolist() == expected["step"].tolist()


@pytest.mark.slow
def test_callback_scores_the_step_of_an_early_stop(corpus):
    callback = ProbeCallback(probe_lama, every=2, **LAMA_OPTIONS)
    build_trainer(corpus, StopAtStepThree(), callback).train()
    assert list(callback.results) == [0, 2, 3]


@pytest.mark.parametrize("family", ["bert", "mpnet"])
@pytest.mark.slow
def test_callback_ignores_mixed_precision_of_trainer(corpus, family):
    callback = ProbeCallback(probe_lama, every=2, **LAMA_OPTIONS)
    trainer = build_trainer(
        corpus, callback, family=family, bf16=True, max_steps=2, activation_checkpointing=family == "bert"
    )
    trainer.train()
    actual = callback.results[2]
    expected = probe_lama("out/checkpoint-2", progress=False, **LAMA_OPTIONS)
    assert actual.items["probability"].tolist() == pytest.approx(
        expected.items["probability"].tolist(), rel=1e-4
    )
    assert actual.provenance["path"] == expected.provenance["path"]
    assert "forward" in vars(trainer.model)


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_probe_unwraps_parallel_and_compiled_models(wrap):
    model, tokenizer = build_tiny_model()
    wrapped_model = wrap(model)
    expected = probe_lama(model, tokenizer, progress=False, **LAMA_OPTIONS)
    actual = probe_lama(wrapped_model, tokenizer, progress=False, **LAMA_OPTIONS)
    assert actual.scores == expected.scores
    assert actual.provenance["fingerprint"] == expected.provenance["fingerprint"]


def test_probe_rejects_sharded_model():
    model, tokenizer = build_tiny_model()
    next(model.parameters()).ds_id = 0
    with pytest.raises(ModelError, match="shard"):
        probe_lama(model, tokenizer, **LAMA_OPTIONS)
