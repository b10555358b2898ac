"""The text-to-text format against transformers' own loss and generation."""

import numpy as np
import pytest
import torch

from factlab.core.errors import ModelError
from factlab.probes.finetune import FinetuneConfig, probe_glue, probe_squad
from factlab.probes.finetune.formats.base import TokenizationConfig
from factlab.probes.finetune.formats.registry import select_format
from factlab.probes.finetune.formats.text_to_text import restore_spacing
from factlab.probes.finetune.tasks.registry import create_task
from support.builders import build_tiny_decoder

MAX_LENGTH = 2000  # so that nothing is truncated
OPTIONS = {"data": "sample", "progress": False, "device": "cpu", "precision": "fp32"}
EVALUATION_OPTIONS = OPTIONS | {"eval_only": True, "length": MAX_LENGTH}


def build_t5():
    model, tokenizer = build_tiny_decoder("t5", dropout_rate=0.0, max_position_embeddings=None)
    tokenizer.model_max_length = MAX_LENGTH
    return model, tokenizer


def compute_log_likelihood(model, tokenizer, text, target):
    input_ids = tokenizer(text, return_tensors="pt")["input_ids"]
    labels = tokenizer(target, return_tensors="pt")["input_ids"]
    return -model(input_ids, labels=labels).loss.item() * labels.shape[1]


def test_glue_logits_are_label_log_likelihoods():
    model, tokenizer = build_t5()
    items = probe_glue("mnli", model, tokenizer, limit=3, **EVALUATION_OPTIONS).items
    for (premise, hypothesis), logits in zip(items["texts"], items["logits"], strict=True):
        text = f"mnli hypothesis: {hypothesis} premise: {premise}"
        labels = ("entailment", "neutral", "contradiction")
        expected = [compute_log_likelihood(model, tokenizer, text, label) for label in labels]
        assert logits == pytest.approx(expected, rel=1e-4)


def test_stsb_prediction_is_most_likely_bin():
    model, tokenizer = build_t5()
    items = probe_glue("stsb", model, tokenizer, limit=1, **EVALUATION_OPTIONS).items
    text = "stsb sentence1: {} sentence2: {}".format(*items["texts"][0])
    bins = np.arange(26) / 5
    expected = max(bins, key=lambda value: compute_log_likelihood(model, tokenizer, text, f"{value:.1f}"))
    assert items["prediction"][0] == expected


@pytest.mark.parametrize("task_name", ["rte", "v2"])
def test_loss_matches_transformers(task_name):
    model, tokenizer = build_t5()
    task = create_task(task_name, FinetuneConfig(data="sample"))
    examples, batch_indices = task.splits.train[:4], np.arange(4)
    if task_name == "rte":
        texts = ["rte sentence1: {} sentence2: {}".format(*example.texts) for example in examples]
        targets = [task.output_names[example.label] for example in examples]
    else:
        texts = [f"question: {example.question} context: {example.context}" for example in examples]
        targets = [example.answers[0] if example.answers else "unanswerable" for example in examples]
    labels = tokenizer(targets, padding=True, return_tensors="pt")["input_ids"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    expected = model(**inputs, labels=labels.where(labels > 0, -100)).loss

    task_format = select_format(task, model.config)
    features = task_format.build_training_features(TokenizationConfig(tokenizer, MAX_LENGTH, False))
    backend = task_format.create_backend(model, tokenizer, "fp32")
    micro_batches = [batch_indices[:1], batch_indices[1:]]
    actual = sum(
        task_format.compute_loss(backend, features, indices, batch_indices) for indices in micro_batches
    )
    torch.testing.assert_close(actual, expected)


def test_squad_generation_is_greedy():
    model, tokenizer = build_t5()
    model.generation_config.update(num_beams=3, repetition_penalty=9.0)
    result = probe_squad("v1", model, tokenizer, limit=3, **EVALUATION_OPTIONS)
    example = create_task("v1", FinetuneConfig(data="sample", limit=3)).splits.dev["v1"][2]
    inputs = tokenizer(f"question: {example.question} context: {example.context}", return_tensors="pt")
    (ids,) = model.generate(inputs["input_ids"], max_new_tokens=48, num_beams=1, repetition_penalty=1.0)
    assert result.items["prediction"][2] == tokenizer.decode(ids, skip_special_tokens=True).strip()
    assert probe_squad("v2", model, tokenizer, steps=1, limit=2, **OPTIONS).settings["form"] == "text"


@pytest.mark.parametrize(
    ("text", "expected"), [("$ 1, 000", "$1,000"), ("rome", "rome"), ("Paris", "Paris"), ("", "")]
)
def test_restore_spacing_uses_context(text, expected):
    assert restore_spacing(text, "It cost $1,000 in Rome.") == expected


def test_as_text_rejects_masked_model(bert_directory):
    with pytest.raises(ModelError, match="for text-to-text models"):
        probe_glue("rte", bert_directory, as_text=True, **OPTIONS)
